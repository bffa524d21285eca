package conn

import (
	"cmp"
	"errors"
	"net"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/session"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// join registers the connection with its reactor, or aborts it if that is ending.
func (c *Conn) join() {
	c.history.Entered = c.shared.loop.Now()
	if c.place = c.shared.Join(owner{c}); c.place == nil {
		c.abortWith(loop.ErrClosed)
	}
}

// open is the action of Established.
func (c *Conn) open(step tracing.Step) {
	l := c.link
	// A reconnection starts a trace of its own, but the close belongs to this one.
	c.history.Follow(c.history.Context())
	c.history.End(step, nil)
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
		PeerData: l.Peer.Data, Provider: l.Provider(), Fallback: l.Fallback,
	}
	c.err, c.everOpened = nil, true
	c.queue.Open(&l.Limits)
	c.mu.Unlock()
	c.cause, c.session = nil, session.New(c.shared.sessions, owner{c}, l, &c.queue)
	c.session.Start(&c.cfg.session, &c.received)
	if c.dial != nil {
		defer c.dial.connected()
	} else {
		c.shared.Metrics().Connected(c.history.Entered.Sub(c.request.Arrived))
		c.request.Connected()
	}
	if c.cfg.OnOpen != nil {
		c.guard(func() { c.cfg.OnOpen(c) })
	}
}

// flush is the action of Flushing.
func (c *Conn) flush(step tracing.Step) {
	c.cause = step.Cause
	if c.session == nil && c.dial != nil {
		c.dial.Failed(step)
	} else if c.session != nil {
		c.queue.Refuse(c.refusalAfter(c.outcome()))
		if step.Event == fsm.Cancel || errors.Is(step.Cause, ErrProtocol) {
			c.session.Discard()
		}
	}
	if c.link != nil {
		c.link.Stop()
	}
	// The caller may be in the middle of a completion or a message.
	// As a task, the rest never stands ahead of completions, however many connections end.
	c.shared.loop.Post(c.tearDown)
}

// tearDown destroys the queue pair. Only then is what it was using returned.
func (c *Conn) tearDown() {
	if c.link == nil {
		c.fire(fsm.Release, nil)
		return
	}
	if c.session != nil {
		c.session.Stop()
	}
	if c.request != nil {
		c.request.SendRefusal(c.cause)
	}
	c.link.Close(func() error {
		if c.session != nil {
			c.session.Destroyed()
			if c.cfg.Raw == nil && c.session.EndedCleanly() && errors.Is(c.cause, ErrPeerDisconnected) {
				// The peer's last frame was polled after its disconnect.
				c.cause = nil
			}
		}
		c.failure = cmp.Or(c.outcome(), ErrClosed)
		c.job.Schedule()
		return c.failure
	})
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
	c.link.Finish()
	if c.failure = nil; c.dial != nil && c.dial.Retries(c.session != nil, c.cause) {
		c.fire(fsm.Wait, nil)
	} else {
		c.fire(fsm.Release, nil)
	}
}

// retire forgets the link, and reports its end if it was open.
func (c *Conn) retire(step tracing.Step) {
	wasOpen := c.session != nil
	if c.link, c.session = nil, nil; !wasOpen {
		return
	}
	outcome := c.outcome()
	c.mu.Lock()
	c.err = outcome
	c.mu.Unlock()
	c.history.End(step, c.cause)
	c.shared.Metrics().Closed(cause.Class(c.cause))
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
		c.history.End(step, c.cause)
		c.request.Finish()
	}
}
