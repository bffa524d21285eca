package conn

import (
	"cmp"
	"errors"
	"fmt"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// owner is a connection as its parts and its reactor see it. It keeps their calls
// out of the public method set.
type owner struct{ c *Conn }

func (o owner) CallbackFailed(err error) { o.c.callbackFailed(err) }
func (o owner) Evict()                   { o.c.abortWith(loop.ErrClosed) }
func (o owner) Drain()                   { o.c.askToDrain() }
func (o owner) CloseUnasked()            { o.c.closeUnasked() }
func (o owner) AbortWith(cause error)    { o.c.abortWith(cause) }

func (o owner) State() fsm.State               { return o.c.current.State() }
func (o owner) Use(l *connect.Link)            { o.c.link = l }
func (o owner) SpanContext() trace.SpanContext { return o.c.history.Context() }

// Fire turns the end of a link's handshake into whatever follows it on this connection.
func (o owner) Fire(name fsm.Event, cause error) {
	c := o.c
	switch {
	case name != fsm.Establish || c.endpoint != nil:
	case c.resumes != nil:
		name = fsm.HandOver
	case c.link.NeedsSecuring():
		name = fsm.Secure
	}
	o.c.fire(name, cause)
}

func (o owner) PeerAborted() {
	c := o.c
	c.shared.loop.Post(func() {
		if c.resumption != nil && c.resumption.overdue() {
			c.fire(fsm.Timeout, c.resumption.failure())
		} else {
			c.fire(fsm.Fail, ErrPeerDisconnected)
		}
	})
}

func (o owner) Begin() *connect.Link {
	o.c.join()
	o.c.link = o.c.shared.network.NewLink(&o.c.cfg.connect, o, &cmp.Or(o.c.resumes, o.c).counters)
	return o.c.link
}

func (o owner) Stopped() error {
	o.c.mu.Lock()
	defer o.c.mu.Unlock()
	return o.c.stoppedLocked()
}

func (owner) Rejection(r wire.Refusal) error {
	rejected := &RejectedError{Reason: r.Reason, Final: r.Final}
	if r.Cause == wire.TLSMismatch {
		return fmt.Errorf("%w: %w", ErrTLS, rejected)
	}
	if r.Cause == wire.Closed {
		// What it has for a reason is a token.
		rejected.Reason = "the connection has closed"
	}
	return rejected
}

func (o owner) Scatter() (lists [][]endpoint.Slice) {
	o.c.guard(func() {
		for _, list := range o.c.cfg.Raw.Scatter(o.c) {
			lists = append(lists, appendSlices(nil, list))
		}
	})
	return lists
}

func (o owner) Writable() {
	if o.c.cfg.OnWritable != nil {
		o.c.cfg.OnWritable(o.c)
	}
}

func (o owner) PeerClosed(tell bool) (closesItself bool) {
	c := o.c
	if c.cfg.OnPeerClose == nil || !tell {
		return c.cfg.OnPeerClose != nil
	}
	c.cfg.OnPeerClose(c)
	// If it has called Close, the endpoint does that in this turn, and one write ends both directions.
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closedBy == byNobody || c.abort != nil
}

func (o owner) PeerDraining(tell bool) (closesItself bool) {
	closesItself = o.c.cfg.OnPeerDrain != nil
	if closesItself && tell && o.c.current.In(fsm.Established, fsm.Suspended) {
		o.c.cfg.OnPeerDrain(o.c)
	}
	return closesItself
}

func (o owner) PathChanged(sharedMemory bool) {
	o.c.history.RecordPath(o.c.shared.Engine, sharedMemory)
	o.c.mu.Lock()
	defer o.c.mu.Unlock()
	o.c.info.SharedMemory = sharedMemory
}

func (o owner) Lost(cause error) {
	c := o.c
	switch {
	case c.resumption != nil && c.resumption.lost(cause):
	case c.current.In(fsm.Disconnecting):
		// Both directions are acknowledged, so nothing can be lost any more.
		c.fire(fsm.Fail, nil)
	case !c.current.In(fsm.Flushing):
		c.fire(fsm.Fail, cause)
	case c.failure != nil:
	case errors.Is(c.cause, ErrPeerDisconnected) || (c.cause == nil && errors.Is(cause, verbs.ErrAccess)):
		// The disconnect overtook its reason.
		c.cause = cause
	}
}

func (o owner) Disconnected(why error) {
	cause := ErrPeerDisconnected
	if why != nil {
		cause = fmt.Errorf("%w: %w", ErrPeerDisconnected, why)
	}
	c := o.c
	switch {
	case c.current.In(fsm.Disconnecting):
		cause = nil
	case c.resumption != nil && c.resumption.lost(cause):
		return
	case c.endpoint.EndedCleanly() && (why == nil || c.cfg.Raw == nil):
		c.fire(fsm.Drain, nil)
		cause = nil
	default:
		cause = cmp.Or(c.endpoint.TLSError(), cause)
	}
	o.c.fire(fsm.Disconnect, cause)
}
