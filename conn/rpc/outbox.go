package rpc

import (
	"bytes"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// outbox keeps, in order, what must be sent although the backlog is full. That is
// a frame or two for each call in flight. Its owner locks it.
type outbox struct {
	conn *conn.Conn
	held fifo.Queue[conn.Op]
	// holding, if not nil, is told when held stops being empty, and when it is again.
	holding func(bool)
	// emptied wakes the streams, which add nothing while held has anything.
	emptied event
}

func (o *outbox) send(message []byte) error {
	if o.held.Len() == 0 {
		if err := o.conn.Send(message); err == nil || !errors.Is(err, conn.ErrBacklogFull) {
			return err
		}
	}
	return o.post(conn.Op{Kind: conn.OpSend, Header: message})
}

// post may keep op.Local.
func (o *outbox) post(op conn.Op) error {
	if o.held.Len() == 0 {
		if err := o.conn.Post(op); !errors.Is(err, conn.ErrBacklogFull) {
			return err
		}
	}
	op.Header = bytes.Clone(op.Header)
	if o.held.Push(op); o.held.Len() == 1 && o.holding != nil {
		o.holding(true)
	}
	return nil
}

// postNext moves the oldest op to the connection, and reports false if there is
// none or no room. A connection that has ended refuses the op, whose Done is then
// returned with the error, to be called without the lock.
func (o *outbox) postNext() (moved bool, done func(error), err error) {
	if o.held.Len() == 0 {
		return false, nil, nil
	}
	if err = o.conn.Post(*o.held.Front()); errors.Is(err, conn.ErrBacklogFull) {
		return false, nil, nil
	}
	if op := o.held.Pop(); err != nil {
		done = op.Done
	}
	if o.held.Trim(); o.held.Len() == 0 {
		if o.emptied.fire(); o.holding != nil {
			o.holding(false)
		}
	}
	return true, done, err
}
