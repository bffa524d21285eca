package connect

import (
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// CMEvent implements device.Owner. An event can lead to one of the application's
// callbacks, which must not run inside the provider's, since it may never return.
func (l *Link) CMEvent(ev verbs.Event) {
	l.network.loop.Schedule(loop.Poll, func() {
		if !l.closed {
			l.handle(ev)
		}
	})
}

func (l *Link) handle(ev verbs.Event) {
	switch ev.Kind {
	case verbs.EventAddrResolved:
		l.resolved(fsm.ResolvingAddr, fsm.AddrResolved)
	case verbs.EventRouteResolved:
		l.resolved(fsm.ResolvingRoute, fsm.RouteResolved)
	case verbs.EventAddrError, verbs.EventRouteError:
		if l.resolveFailed != nil && (l.in(fsm.ResolvingAddr) || l.in(fsm.ResolvingRoute)) {
			l.resolveFailed(ev.Err())
		}
	case verbs.EventEstablished:
		l.established(ev)
	case verbs.EventRejected:
		switch {
		case l.in(fsm.Connecting):
			l.owner.Fire(fsm.Reject, l.rejection(ev))
		case l.in(fsm.ResolvingAddr):
			// A listener has no room for an offer to pair.
			l.fail(l.rejection(ev))
		case l.in(fsm.Accepting):
			l.owner.Fire(fsm.Reject, ev.Err())
		default:
			l.Failed(ev.Err())
		}
	case verbs.EventDisconnected:
		l.disconnected(ev)
	case verbs.EventDeviceRemoval:
		l.Failed(&verbs.DeviceError{Device: l.DeviceName(), Event: verbs.DeviceRemoved})
	case verbs.EventAddrChange:
		l.Failed(&verbs.DeviceError{Device: l.DeviceName(), Event: verbs.AddressChanged})
	case verbs.EventConnectError, verbs.EventUnreachable:
		l.Failed(ev.Err())
	default:
	}
}

func (l *Link) resolved(in fsm.State, event fsm.Event) {
	if l.in(in) {
		l.noteRoute()
		l.owner.Fire(event, nil)
	}
}

func (l *Link) established(ev verbs.Event) {
	// The event means nothing before our half of the handshake has gone out.
	if !l.handshakeSent || l.closing {
		return
	}
	l.mustDisconnect = true
	if l.in(fsm.Connecting) {
		terms := wire.Terms{Data: ev.PrivateData}
		if l.cfg.Raw == nil {
			var err error
			terms, err = l.parseWelcome(ev.PrivateData)
			if err != nil {
				l.fail(err)
				return
			}
		}
		l.Limits.ReadDepth, l.ResponderDepth = min(l.Limits.ReadDepth, ev.InitiatorDepth), min(l.ResponderDepth, ev.ResponderResources)
		l.agree(terms)
	}
	committed := !l.racing || l.QP.Arrived()
	if l.in(fsm.Connecting) || l.in(fsm.Accepting) && committed {
		l.noteRoute()
		l.owner.Fire(fsm.Establish, nil)
	}
}

func (l *Link) parseWelcome(data []byte) (wire.Terms, error) {
	terms, err := wire.ParseWelcome(data)
	switch {
	case err != nil:
		err = fmt.Errorf("%w; for a peer that is another RDMA program, set Config.Raw", cause.Protocol(err))
	case terms.Version != l.offered:
		err = cause.Protocol(fmt.Errorf("the listener answered version %d of the protocol with version %d; upgrade it", l.offered, terms.Version))
	case terms.TLS != l.cfg.TLS:
		err = fmt.Errorf("%w: the listener has accepted without agreeing on its use", cause.ErrTLS)
	}
	return terms, err
}

func (l *Link) disconnected(ev verbs.Event) {
	switch {
	case l.closing || l.abandoned:
	case !l.opened:
		l.mustDisconnect = l.handshakeSent
		l.fail(ev.Err())
	default:
		// Frames that came before the disconnect may still be in the CQ.
		l.QP.Stop()
		l.QP.Poll()
		if !l.abandoned {
			l.owner.Disconnected(ev.Cause)
		}
	}
}

// rejection decodes EventRejected on a dial.
func (l *Link) rejection(ev verbs.Event) error {
	refusal := wire.Refusal{Reason: string(ev.PrivateData)}
	byPeer := ev.Status == verbs.RejectByPeer || ev.Status == -int(syscall.ECONNRESET)
	if l.cfg.Raw == nil || !byPeer {
		// The kernel rejects in the peer's name too, for a listener that is going away.
		var err error
		refusal, err = wire.ParseRefusal(ev.PrivateData)
		if err != nil {
			return ev.Err()
		}
	}
	l.refusal = &refusal
	return l.owner.Rejection(refusal)
}
