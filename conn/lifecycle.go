package conn

import (
	"errors"
	"net"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// join registers the connection with its reactor, or aborts it if that is ending.
func (c *Conn) join() {
	c.entered = c.shared.loop.Now()
	if c.place = c.shared.Join(owner{c}); c.place == nil {
		c.abortWith(loop.ErrClosed)
	}
}

// open is the action of Established.
func (c *Conn) open(step tracing.Step) {
	l := c.link
	// A reconnection starts a trace of its own, but the close belongs to this one.
	c.trace.Follow(c.trace.Context())
	c.trace.End(step, nil)
	c.mu.Lock()
	if c.stoppedLocked() != nil {
		// Dial may have returned an error already, so this must not look open.
		c.abortLocked(ErrAborted)
		c.unlockAndApply()
		return
	}
	d := l.Limits.Device
	c.info = Info{
		Local: l.Route.Local, Remote: l.Route.Remote, Device: d.Name, Port: l.Route.Port, Transport: d.Transport,
		Capabilities: d.Capabilities, MTU: l.Route.MTU, MaxMessageSize: l.Limits.MaxMessage, ReadDepth: l.Limits.ReadDepth,
		PeerData: l.Peer.Data,
	}
	c.err, c.everOpened = nil, true
	c.queue.Open(&l.Limits)
	c.mu.Unlock()
	c.cause = nil
	l.open()
	if c.dial != nil {
		defer c.dial.connected()
	} else {
		c.shared.Metrics().Connected(c.entered.Sub(c.request.Arrived))
		c.request.Connected()
	}
	if c.cfg.OnOpen != nil {
		c.guard(func() { c.cfg.OnOpen(c) })
	}
}

// flush is the action of Flushing.
func (c *Conn) flush(step tracing.Step) {
	c.cause = step.Cause
	l := c.link
	if c.dial != nil && (l == nil || l.session == nil) {
		c.dial.Failed(step)
	}
	// The caller may be in the middle of a completion or a message.
	if l == nil {
		c.shared.loop.Schedule(loop.Poll, func() { c.fire(fsm.Release, nil) })
		return
	}
	l.Stop()
	if step.Event == fsm.Cancel || errors.Is(step.Cause, ErrProtocol) {
		l.gate.Discard()
	}
	if l.session != nil {
		c.queue.Refuse(c.refusalAfter(c.outcome()))
	}
	c.shared.loop.Schedule(loop.Poll, l.tearDown)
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
	case c.dial != nil && c.cfg.Reconnect:
		return ErrNotConnected
	case outcome != nil:
		return outcome
	}
	return ErrClosed
}

// released is called when the link has returned everything.
func (c *Conn) released() {
	if c.dial != nil && c.dial.Retries(c.link.session != nil, classOf(c.cause)) {
		c.fire(fsm.Wait, nil)
	} else {
		c.fire(fsm.Release, nil)
	}
}

// retire forgets the link, and reports its end if it was open.
func (c *Conn) retire(step tracing.Step) {
	l := c.link
	if c.link = nil; l == nil || l.session == nil {
		return
	}
	outcome := c.outcome()
	c.mu.Lock()
	c.err = outcome
	c.mu.Unlock()
	c.trace.End(step, c.cause)
	c.shared.Metrics().Closed(classOf(c.cause))
	if c.cause != nil && !errors.Is(c.cause, ErrAborted) && !errors.Is(c.cause, net.ErrClosed) {
		c.shared.loop.Logger().Warn("connection failed", "remote", step.Remote, "error", c.cause)
		c.shared.NoteFailure(outcome)
	}
	if step.To == fsm.Backoff {
		c.dial.restart(step.Device)
	}
	if c.cfg.OnClose != nil {
		c.guard(func() { c.cfg.OnClose(c, outcome) })
	}
}

// finish is the action of Closed.
func (c *Conn) finish(step tracing.Step) {
	defer func() {
		close(c.done)
		c.shared.loop.Yield()
		if c.place != nil {
			c.shared.Leave(c.place)
		}
	}()
	c.queue.Refuse(ErrClosed)
	if c.dial != nil {
		c.dial.finish(step)
	} else {
		c.trace.End(step, c.cause)
		c.request.Finish()
	}
}
