package datagram

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// link is one QP of an endpoint, with its IDs, from its creation to its loss.
// It lives on the loop.
type link struct {
	endpoint *Endpoint
	addr     netip.AddrPort
	// The kernel lets no listening ID join a group. So listener holds the port and
	// tells peers the QP's number, while id has the QP and the groups.
	listener, id verbs.ID
	path         verbs.Path
	device       *verbs.DeviceInfo
	admission    *device.Admission
	qp           *device.QP
	stopWatching func()

	inbox   inbox
	outbox  outbox
	handles handles
	// work posts the receives at first, and from then on sends.
	work loop.Job

	listening, ready, draining, ended bool
}

// bind starts a new link. After a nil error, linked or lost follows.
func (e *Endpoint) bind(addr netip.AddrPort) error {
	l := &link{endpoint: e, stopWatching: func() {}}
	l.work.Init(e.host.loop, loop.Flush, l.proceed)
	l.handles.init(l)
	e.links++
	err := l.bind(addr)
	if err != nil {
		l.tearDown()
		return err
	}
	e.link = l
	l.admission = e.host.Hub().Admit(l.id, device.Spec{Sizes: verbs.QPSizes{
		SendDepth: sendDepth, ReceiveDepth: e.cfg.ReceiveDepth, SendSegments: 1, ReceiveSegments: 2, Inline: inlineSize,
	}}, l, l.admitted)
	return nil
}

func (l *link) bind(addr netip.AddrPort) (err error) {
	l.listener, err = l.boundID(addr)
	if err != nil {
		return err
	}
	l.addr = netip.AddrPortFrom(addr.Addr(), l.listener.Path().Local.Port())
	l.id, err = l.boundID(netip.AddrPortFrom(addr.Addr(), 0))
	if err != nil {
		return err
	}
	l.path = l.id.Path()
	if l.path.Device == nil {
		return fmt.Errorf("%w: %v belongs to no one device", ErrAddress, addr.Addr())
	}
	l.device = l.endpoint.host.Hub().Describe(l.path.Device)
	if !l.device.Capabilities.Datagrams {
		return fmt.Errorf("%s has no datagrams: %w", l.device.Name, errors.ErrUnsupported)
	}
	return nil
}

// boundID may return an ID, which must be closed, with its error.
func (l *link) boundID(addr netip.AddrPort) (verbs.ID, error) {
	id, err := l.endpoint.newID(l)
	if err == nil {
		err = id.Bind(addr)
	}
	return id, err
}

// newID may return an ID, which must be closed, with its error.
func (e *Endpoint) newID(owner device.Owner) (verbs.ID, error) {
	id, err := e.provider().NewID(verbs.Datagram, owner)
	if err == nil {
		err = id.SetOptions(verbs.IDOptions{TypeOfService: cmp.Or(e.cfg.TypeOfService, e.host.Config().TypeOfService)})
	}
	return id, err
}

func (l *link) admitted(qp *device.QP, err error) {
	if err != nil {
		l.Failed(err)
		return
	}
	// A provider may learn the MTU only when it creates the QP.
	l.qp, l.path.MTU = qp, l.id.Path().MTU
	l.stopWatching = l.watchDrops()
	l.work.Schedule()
}

func (l *link) proceed() {
	switch {
	case l.ended:
	case l.ready:
		l.flush()
	case !l.listening:
		posted, err := l.setUpReceives()
		if err != nil {
			l.Failed(err)
		} else if posted {
			l.listening = true
			l.listener.Listen(requestBacklog, l.listened)
		}
	}
}

func (l *link) listened(err error) {
	switch {
	case l.ended:
	case err != nil:
		l.Failed(err)
	default:
		l.ready = true
		l.endpoint.openRDMASide(l, func() { l.endpoint.linked(l) })
	}
}

// CMEvent implements device.Owner.
func (l *link) CMEvent(ev verbs.Event) {
	switch ev.Kind {
	case verbs.EventConnectRequest:
		// This fails only if the peer has given up.
		_ = ev.ID.Accept(verbs.ConnParams{DatagramQP: l.qp.Number()})
		l.endpoint.host.Hub().CloseID(ev.ID, nil)
	case verbs.EventMulticastJoin, verbs.EventMulticastError:
		for _, m := range l.endpoint.memberships {
			if m.link == l && m.group == ev.Group {
				m.handle(ev)
				return
			}
		}
	case verbs.EventDeviceRemoval:
		l.Failed(&verbs.DeviceError{Device: l.device.Name, Event: verbs.DeviceRemoved})
	case verbs.EventAddrChange:
		l.Failed(&verbs.DeviceError{Device: l.device.Name, Event: verbs.AddressChanged})
	default:
	}
}

// Wake implements device.QPOwner.
func (l *link) Wake() { l.work.Schedule() }

// Failed implements device.QPOwner.
func (l *link) Failed(cause error) {
	if !l.ended {
		l.endpoint.lost(cause)
	}
}
