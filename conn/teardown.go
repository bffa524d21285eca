package conn

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
)

// tearDown stops the QP, destroys it, and only then returns what it was using.
func (l *link) tearDown() {
	c := l.conn
	l.stopWaiting()
	l.stopTicking()
	if l.id == nil {
		c.released()
		return
	}
	if c.request != nil {
		c.request.sendRefusal(l.id)
	}
	// If this fails the transport has gone already.
	_ = l.endTransport()
	if l.qp == nil {
		l.home.Hub().CloseID(l.id, c.released)
		return
	}
	l.qp.Quiesce(func() {
		// Soft-RoCE cannot destroy a QP that a window is bound through.
		l.closeApertures()
		l.qp.Close(l.destroyed)
	})
}

func (l *link) destroyed() {
	c := l.conn
	l.gone, l.ending = true, true
	if l.opened {
		l.deliver()
	}
	if errors.Is(c.cause, ErrPeerDisconnected) && c.cfg.Raw == nil && l.endedCleanly() {
		// The peer's last word was polled after its disconnect.
		c.cause = nil
	}
	failure := c.outcome()
	if failure == nil {
		failure = ErrClosed
	}
	for h, ok := l.slots.PopAny(); ok; h, ok = l.slots.PopAny() {
		l.finishHeld(h, failure)
	}
	l.release()
	l.endApertures(failure)
	l.dropBacklog(failure)
	c.holds.And(^(heldByBacklog | heldByRetention))
	c.released()
}

func (l *link) dropBacklog(failure error) {
	c := l.conn
	l.returnChunks()
	c.mu.Lock()
	items := c.items
	c.outbox = outbox{}
	c.mu.Unlock()
	drop := func(chunk *bulk.Buffer, o *op) {
		if chunk != nil {
			l.home.buffers.Put(chunk)
		} else if o != nil {
			l.unref(o, failure)
		}
	}
	drop(l.head.chunk, l.head.op)
	l.head = item{}
	for items.Len() > 0 {
		it := items.Pop()
		drop(it.chunk, it.op)
	}
}
