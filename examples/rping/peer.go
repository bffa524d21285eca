package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// pingLimit bounds one ping, because a raw connection has no heartbeats.
const pingLimit = time.Minute

var errSilent = fmt.Errorf("the peer did not answer within %v", pingLimit)

// peer turns a connection's callbacks into calls that wait.
type peer struct {
	*conn.Conn
	inbox chan [messageSize]byte
	// fault is how the peer broke the protocol. It is read once Done is closed.
	fault error
}

// rawConfig calls opened, on the loop, with each connection.
func rawConfig(opened func(*peer)) conn.Config {
	return conn.Config{
		Raw: &conn.RawConfig{ReceiveSize: 256, ReceiveDepth: 4},
		OnOpen: func(c *conn.Conn) {
			p := &peer{Conn: c, inbox: make(chan [messageSize]byte, 1)}
			c.SetValue(p)
			opened(p)
		},
		OnMessage: func(c *conn.Conn, m conn.Message) { c.Value().(*peer).deliver(m.Bytes()) },
	}
}

func (p *peer) deliver(m []byte) {
	switch {
	case len(m) != messageSize:
		p.fault = fmt.Errorf("the peer is not rping: it sent a message of %d bytes, not %d", len(m), messageSize)
	case len(p.inbox) > 0:
		p.fault = errors.New("the peer is not rping: it sent a message out of turn")
	default:
		p.inbox <- [messageSize]byte(m)
		p.Reactor().Yield()
		return
	}
	p.Abort()
}

func (p *peer) receive(ctx context.Context) (m [messageSize]byte, err error) {
	select {
	case m = <-p.inbox:
		return m, nil
	case <-ctx.Done():
		return m, context.Cause(ctx)
	case <-p.Done():
		select {
		case m = <-p.inbox:
			return m, nil
		default:
			return m, cmp.Or(p.Err(), conn.ErrPeerDisconnected)
		}
	}
}

// end closes the connection, at once if err ended the pings. It returns the best
// account of that error, when the device has let go.
func (p *peer) end(err error) error {
	if err != nil {
		p.Abort()
	} else {
		_ = p.Close()
	}
	<-p.Done()
	return cmp.Or(p.fault, err)
}
