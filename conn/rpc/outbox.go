package rpc

import (
	"bytes"
	"errors"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// maxPooledFrame keeps a rare huge frame from being held for small ones.
const maxPooledFrame = 8 << 20

// frame is room to encode in.
type frame struct{ bytes []byte }

var frames = sync.Pool{New: func() any { return new(frame) }}

func newFrame() *frame { return frames.Get().(*frame) }

func (f *frame) free() {
	if cap(f.bytes) <= maxPooledFrame {
		f.bytes = f.bytes[:0]
		frames.Put(f)
	}
}

// outbox keeps, in order, what must be sent although the backlog is full. That is
// a frame or two for each call in flight, which bounds it. Its owner locks it.
type outbox struct {
	conn *conn.Conn
	held fifo.Queue[conn.Op]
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
	o.held.Push(op)
	return nil
}

// flush posts what the connection takes; one that has ended refuses all. It
// returns the reports of the refused, to be run without the lock.
func (o *outbox) flush() (reports []func()) {
	for o.held.Len() > 0 {
		err := o.conn.Post(*o.held.Front())
		if errors.Is(err, conn.ErrBacklogFull) {
			return reports
		}
		if done := o.held.Pop().Done; err != nil && done != nil {
			reports = append(reports, func() { done(err) })
		}
	}
	o.held.Trim()
	return reports
}
