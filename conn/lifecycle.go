package conn

import (
	"errors"
	"net"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// open is the action of Established.
func (c *Conn) open(step tracing.Step) {
	l := c.link
	// A reconnection starts a trace of its own, but the close belongs to this one.
	c.trace.Follow(c.trace.Context())
	c.trace.End(step, nil)
	c.mu.Lock()
	if c.closing || c.abort != nil {
		// Dial may have returned an error already, so this must not look open.
		c.abortLocked(ErrAborted)
		c.unlockAndWake()
		return
	}
	c.info, c.refusal, c.err = l.describe(), nil, nil
	c.packRoom, c.openLink = l.packRoom, l
	if c.dialer != nil {
		c.dialer.everOpened = true
	}
	c.mu.Unlock()
	c.cause, l.opened, l.sending = nil, true, true
	l.start()
	l.work.Schedule()
	if c.dialer != nil {
		c.call(c.cfg.OnOpen)
		c.dialer.connected()
	} else {
		c.request.connected()
		c.call(c.cfg.OnOpen)
	}
}

// flush is the action of Flushing.
func (c *Conn) flush(step tracing.Step) {
	c.cause = step.Cause
	l := c.link
	if c.dialer != nil && (l == nil || !l.opened) {
		c.dialer.failed(step)
	}
	if l == nil {
		c.fire(fsm.Release, nil)
		return
	}
	l.sending = false
	l.discarding = l.discarding || step.Event == fsm.Cancel || errors.Is(step.Cause, ErrProtocol)
	c.mu.Lock()
	if c.refusal == nil {
		c.refuse(c.refusalAfter(c.outcome()))
	}
	c.mu.Unlock()
	// The caller may be in the middle of a completion or a message.
	c.home.loop.Schedule(loop.Poll, l.tearDown)
}

// outcome is the error of the latest link, as the application sees it.
func (c *Conn) outcome() error {
	if c.cause == nil {
		return nil
	}
	return &ClosedError{Cause: c.cause}
}

func (c *Conn) refusalAfter(outcome error) error {
	switch {
	case c.dialer != nil && c.cfg.Reconnect:
		return ErrNotConnected
	case outcome != nil:
		return outcome
	}
	return ErrClosed
}

// released is called when the link has returned everything.
func (c *Conn) released() {
	if c.dialer != nil && c.dialer.retries(c.link.opened) {
		c.fire(fsm.Wait, nil)
	} else {
		c.fire(fsm.Release, nil)
	}
}

// retire forgets the link, and reports its end if it was open.
func (c *Conn) retire(step tracing.Step) {
	l := c.link
	if c.link = nil; l == nil || !l.opened {
		return
	}
	outcome := c.outcome()
	c.mu.Lock()
	c.err, c.openLink = outcome, nil
	c.mu.Unlock()
	c.trace.End(step, c.cause)
	c.home.Metrics().Closed(classOf(c.cause))
	if c.cause != nil && !errors.Is(c.cause, ErrAborted) && !errors.Is(c.cause, net.ErrClosed) {
		c.home.loop.Logger().Warn("connection failed", "remote", step.Remote, "error", c.cause)
	}
	if c.dialer != nil {
		c.dialer.lost(step.To == fsm.Backoff)
	}
	if c.cfg.OnClose != nil {
		c.call(func(c *Conn) { c.cfg.OnClose(c, outcome) })
	}
}

// finish is the action of Closed.
func (c *Conn) finish(step tracing.Step) {
	c.mu.Lock()
	if c.refusal == ErrNotConnected { //nolint:errorlint // A failure that wraps it must stay.
		c.refuse(ErrClosed)
	}
	c.mu.Unlock()
	if c.dialer != nil {
		c.dialer.finish(step)
	} else {
		c.trace.End(step, c.cause)
		c.request.finish()
	}
	close(c.done)
	c.home.loop.Yield()
	if c.place != nil {
		c.home.Leave(c.place)
	}
}

// member is a connection as its reactor sees it.
type member struct{ *Conn }

func (m member) Evict() { m.abortWith(loop.ErrClosed) }

// join registers the connection with its reactor, or dooms it if that is ending.
func (c *Conn) join() {
	c.entered = c.home.loop.Now()
	if c.place = c.home.Join(member{c}); c.place == nil {
		c.abortWith(loop.ErrClosed)
	}
}
