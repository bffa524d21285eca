package conn

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// CMEvent implements device.Owner.
func (l *link) CMEvent(ev verbs.Event) {
	c := l.conn
	switch ev.Kind {
	case verbs.EventAddrResolved:
		l.resolved(fsm.ResolvingAddr, fsm.AddrResolved)
	case verbs.EventRouteResolved:
		l.resolved(fsm.ResolvingRoute, fsm.RouteResolved)
	case verbs.EventAddrError, verbs.EventRouteError:
		if l.resolveFailed != nil && c.current.In(fsm.ResolvingAddr, fsm.ResolvingRoute) {
			l.resolveFailed(ev.Err())
		}
	case verbs.EventEstablished:
		l.established(ev)
	case verbs.EventRejected:
		switch {
		case c.current.In(fsm.Connecting):
			c.fire(fsm.Reject, c.dialer.rejection(ev))
		case c.current.In(fsm.Accepting):
			c.fire(fsm.Reject, ev.Err())
		default:
			l.Failed(ev.Err())
		}
	case verbs.EventDisconnected:
		l.disconnected(ev)
	case verbs.EventDeviceRemoval:
		l.Failed(&verbs.DeviceError{Device: l.deviceName(), Event: verbs.DeviceRemoved})
	case verbs.EventAddrChange:
		l.Failed(&verbs.DeviceError{Device: l.deviceName(), Event: verbs.AddressChanged})
	case verbs.EventConnectError, verbs.EventUnreachable:
		l.Failed(ev.Err())
	default:
	}
}

func (l *link) resolved(in fsm.State, event fsm.Event) {
	if l.conn.current.In(in) {
		l.notePath()
		l.conn.fire(event, nil)
	}
}

func (l *link) established(ev verbs.Event) {
	c := l.conn
	// The event means nothing before our half of the handshake has gone out.
	if !l.shaken {
		return
	}
	l.mustDisconnect = true
	if c.current.In(fsm.Connecting) {
		terms := wire.Terms{Data: ev.PrivateData}
		if c.cfg.Raw == nil {
			var err error
			if terms, err = wire.ParseWelcome(ev.PrivateData); err != nil {
				c.fail(fmt.Errorf("%w; for a peer that is another RDMA program, set Config.Raw", protocolError(err)))
				return
			}
		}
		l.readDepth, l.responderDepth = min(l.readDepth, ev.InitiatorDepth), min(l.responderDepth, ev.ResponderResources)
		l.agree(terms)
	}
	if c.current.In(fsm.Connecting, fsm.Accepting) {
		l.notePath()
		c.fire(fsm.Establish, nil)
	}
}

func (l *link) disconnected(ev verbs.Event) {
	c := l.conn
	if !l.opened {
		l.mustDisconnect = l.shaken
		c.fail(ev.Err())
		return
	}
	// Messages that came before the disconnect may still be in the CQ.
	l.sending = false
	l.qp.Drain()
	var cause error
	switch {
	case c.current.In(fsm.Disconnecting):
	case l.endedCleanly() && (ev.Cause == nil || c.cfg.Raw == nil):
		c.fire(fsm.Drain, nil)
	case ev.Cause != nil:
		cause = fmt.Errorf("%w: %w", ErrPeerDisconnected, ev.Cause)
	default:
		cause = ErrPeerDisconnected
	}
	c.fire(fsm.Disconnect, cause)
}

// disconnect is the action of Disconnecting.
func (l *link) disconnect() {
	l.sending = false
	l.stopWaiting()
	if err := l.endTransport(); err != nil {
		l.Failed(err)
	}
}

// endTransport disconnects once. On InfiniBand that is also the answer which a
// peer's disconnect waits for.
func (l *link) endTransport() error {
	if !l.mustDisconnect {
		return nil
	}
	l.mustDisconnect = false
	return l.id.Disconnect()
}

// noteArrival covers for an EventEstablished that a message has overtaken.
func (l *link) noteArrival() {
	if early, ok := l.id.(verbs.EarlyReceiver); ok && l.conn.current.In(fsm.Accepting) {
		early.NoteEarlyReceive()
	}
}
