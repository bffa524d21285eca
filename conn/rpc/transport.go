package rpc

import (
	"bytes"
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// transport is a multiplexer on a connection, and is the same at both ends. Its methods
// need mu, unless they say otherwise.
type transport struct {
	host host
	conn *conn.Conn
	// mu is the lock of the client or the serverConn.
	mu  *sync.Mutex
	mux mux.Mux
	// keyed means that one-sided operations can be used.
	keyed bool

	// held keeps, in order, what had to be sent although the backlog was full.
	held fifo.Queue[conn.Op]
	// holding, if not nil, is told when held stops being empty, and when it is again.
	holding func(bool)
	// broken is why the connection takes nothing more. Its OnClose follows.
	broken error

	polling  atomic.Bool
	pollFunc func()
}

// defaultLendFrom is the ReadThreshold of a connection that sets none.
const defaultLendFrom = 64 << 10

// init calls polled, with the lock, whenever the multiplexer has been polled.
func (t *transport) init(c *conn.Conn, mu *sync.Mutex, budget *mux.Budget, cfg *conn.Config, polled func()) {
	info := c.Info()
	t.host, t.conn, t.mu, t.keyed = hostOf(c.Reactor()), c, mu, info.TLS == nil && !info.Resumable
	lendFrom := 0
	if t.keyed && info.Capabilities.Windows {
		lendFrom = max(0, cmp.Or(cfg.ReadThreshold, defaultLendFrom))
	}
	t.pollFunc = func() {
		t.polling.Store(false)
		t.mu.Lock()
		defer t.mu.Unlock()
		t.flush()
		t.mux.Poll()
		polled()
	}
	t.mux.Init(mux.Config{Conn: t, Budget: budget, MaxFrame: info.MaxMessageSize, LendFrom: lendFrom})
}

// Send implements mux.Conn.
func (t *transport) Send(frame []byte) {
	if t.held.Len() == 0 {
		err := t.conn.Send(frame)
		if err == nil {
			return
		}
	}
	err := t.post(conn.Op{Kind: conn.OpSend, Header: frame})
	t.broken = cmp.Or(t.broken, err)
}

// Full implements mux.Conn.
func (t *transport) Full() bool { return t.held.Len() > 0 }

// Wake implements mux.Conn, and needs no lock.
func (t *transport) Wake() {
	if !t.polling.Swap(true) {
		t.host.Loop().Post(t.pollFunc)
	}
}

// epoch lets time.Since serve as a clock, at half the cost of time.Now.
var epoch = time.Now()

// Now implements mux.Conn.
func (*transport) Now() time.Duration { return time.Since(epoch) }

// post may keep op.Local. Unless it returns an error, op.Done is called.
func (t *transport) post(op conn.Op) error {
	if t.held.Len() == 0 {
		err := t.conn.Post(op)
		if !errors.Is(err, conn.ErrBacklogFull) {
			return err
		}
	}
	op.Header = bytes.Clone(op.Header)
	t.held.Push(op)
	if t.held.Len() == 1 && t.holding != nil {
		t.holding(true)
	}
	return nil
}

// flush gives the connection what was held back. One that has ended refuses it all.
func (t *transport) flush() {
	for steps := 0; t.held.Len() > 0; steps++ {
		if steps == stepSize {
			t.Wake()
			return
		}
		err := t.conn.Post(*t.held.Front())
		if errors.Is(err, conn.ErrBacklogFull) {
			return
		}
		done := t.held.Pop().Done
		if err != nil && done != nil {
			t.host.later(func() { done(err) })
		}
		if t.held.Len() == 0 && t.holding != nil {
			t.holding(false)
		}
	}
	t.held.Trim()
}

// sendCopy sends a message whose bytes the caller does not keep, and reports whether it
// has all left.
func (t *transport) sendCopy(c *mux.Call, kind wire.Kind, body []byte) bool {
	msg := mux.Message{Kind: kind, Body: body}
	if t.mux.TrySend(c, &msg) {
		return true
	}
	msg.Own()
	return t.mux.Send(c, &msg)
}
