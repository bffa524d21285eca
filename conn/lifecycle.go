package conn

import (
	"cmp"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// join registers the connection with its reactor, or aborts it if that is ending.
func (c *Conn) join() {
	c.history.Entered = c.shared.loop.Now()
	c.element = c.shared.Join(owner{c})
	if c.element == nil {
		c.abortWith(loop.ErrClosed)
	}
}

func (c *Conn) startEndpoint() {
	e := endpoint.New(&c.cfg.endpoint, owner{c}, &c.backlog, &c.counters)
	onMessage := c.cfg.OnMessage
	if onMessage == nil {
		onMessage = dropMessage
	}
	e.OnMessage = func(message []byte) { onMessage(c, Message{message, e}) }
	e.SetState(c.current.State())
	c.cause, c.endpoint = nil, e
	c.link.HandOver(e.Start)
}

// describeLinkLocked fills in the part of Info that a new link changes.
func (c *Conn) describeLinkLocked() {
	l, d, i := c.link, c.link.Limits.Device, &c.info
	i.Local, i.Remote, i.Port, i.MTU, i.Provider, i.Fallback = l.Route.Local, l.Route.Remote, l.Route.Port, l.Route.MTU, l.Provider(), l.Fallback
	i.Pairing = l.Route.Pairing
	i.Device, i.Transport, i.Capabilities, i.ReadDepth = d.Name, d.Transport, d.Capabilities, l.Limits.ReadDepth
	caps := &i.Capabilities
	if i.Resumable || i.TLS != nil {
		caps.Windows, caps.SendInvalidate, caps.Atomics, i.ReadDepth = false, false, false, 0
	}
}

// open is the action of Established.
func (c *Conn) open(step tracing.Step) {
	if c.endpoint == nil {
		c.startEndpoint()
	}
	// A reconnection starts a trace of its own, but the close belongs to this one.
	c.history.Follow(c.history.Context())
	c.history.End(step, nil)
	c.mu.Lock()
	stop := c.stoppedLocked()
	if stop != nil {
		// Dial may have returned an error already, so this must not look open.
		c.abortLocked(stop)
		c.unlockAndApply()
		return
	}
	e, resumable := c.endpoint, c.endpoint.Links() != nil
	c.info = Info{MaxMessageSize: e.Limits().MaxMessage, PeerData: c.link.Peer.Data, SharedMemory: e.SharesMemory(), Resumable: resumable, TLS: e.TLS()}
	c.describeLinkLocked()
	c.err, c.opened, c.everOpened = nil, true, true
	c.backlog.Open(e.Limits())
	c.mu.Unlock()
	e.Open()
	if resumable {
		c.resumption = newResumption(c)
	} else if c.cfg.Resume > 0 {
		c.shared.warnOnce("a connection will not resume, because its peer has not set Config.Resume", "remote", step.Remote)
	}
	if c.dial != nil {
		defer c.dial.connected()
	} else {
		c.shared.Metrics().Connected(c.history.Entered.Sub(c.request.Arrived))
		c.request.Connected()
	}
	if c.cfg.OnOpen != nil {
		c.guard(func() { c.cfg.OnOpen(c) })
	}
	e.Parts, _ = c.Value().(endpoint.PartReceiver)
}

// flush is the action of Flushing.
func (c *Conn) flush(step tracing.Step) {
	c.cause = step.Cause
	c.stopCloseWatch()
	switch {
	case c.opened:
		c.closeCutShort = c.cutsCloseShort(step.Cause)
		c.backlog.Refuse(c.refusalAfter(c.outcome()))
	case c.dial != nil:
		c.dial.Failed(step)
	case errors.Is(step.Cause, ErrTLS):
		c.request.NoteInvalid(step.Cause)
	}
	if c.endpoint != nil && (!c.opened || step.Event == fsm.Cancel || errors.Is(step.Cause, ErrProtocol)) {
		c.endpoint.Discard()
	}
	r := c.resumption
	if r == nil && c.holdsTicket() {
		// The listener may have opened its end, and must not wait for another link.
		r = newResumption(c)
	}
	if r != nil {
		c.resumption = nil
		r.end(step.Cause)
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
	if c.link == nil && c.endpoint == nil {
		c.fire(fsm.Release, nil)
		return
	}
	if c.endpoint != nil {
		c.endpoint.Stop()
	}
	if c.request != nil {
		c.request.SendRefusal(c.cause)
	}
	if c.link != nil {
		c.link.Close(c.destroyed)
	} else {
		_ = c.destroyed()
	}
}

// destroyed returns the error for the ops that are left.
func (c *Conn) destroyed() error {
	if c.endpoint != nil {
		// The peer's last frame may have been polled after its disconnect.
		c.endpoint.Destroyed()
		lost := errors.Is(c.cause, ErrPeerDisconnected) || errors.Is(c.cause, ErrOutage) || errors.Is(c.cause, ErrForgotten)
		if lost && c.cfg.Raw == nil && c.endpoint.EndedCleanly() {
			c.cause = nil
		}
	}
	c.failure = cmp.Or(c.outcome(), ErrClosed)
	c.job.Schedule()
	return c.failure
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
	if c.link != nil {
		c.link.Finish()
	}
	c.failure = nil
	if c.dial != nil && c.dial.Retries(c.opened, c.cause) {
		c.fire(fsm.Wait, nil)
	} else {
		c.fire(fsm.Release, nil)
	}
}

// retire forgets the link, and reports its end if it was open.
func (c *Conn) retire(step tracing.Step) {
	wasOpen := c.opened
	c.link, c.endpoint, c.opened = nil, nil, false
	if !wasOpen {
		return
	}
	outcome := c.outcome()
	c.mu.Lock()
	c.err = outcome
	c.mu.Unlock()
	c.history.End(step, c.cause)
	c.shared.Metrics().Closed(cause.Class(c.cause))
	if outcome != nil {
		c.reportEnd(outcome)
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
		c.shared.Leave(c.element)
	}()
	c.backlog.Refuse(ErrClosed)
	if c.dial != nil {
		c.dial.finish(step)
	} else {
		c.history.End(step, c.cause)
		c.request.Finish()
	}
}
