package faulttest

import (
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type id struct {
	verbs.ID
	// self is what the user holds: the id, with the inner one's optional methods.
	self    verbs.ID
	stack   *Stack
	service verbs.Service
	order   int
	qp      *qp
	// listener is set on a request until it has been reported.
	listener *id
	// withheld is a success that was reported as a failure. The wrapped ID has moved
	// on, so it answers the repeated call.
	withheld *verbs.Event
	closed   bool
	// afterCall finishes a Close that overtook a slow call.
	calling   bool
	afterCall func()
}

func (i *id) wrapper() *id { return i }

func (i *id) withOptionalMethods() verbs.ID {
	early, isEarly := i.ID.(verbs.EarlyReceiver)
	if !isEarly {
		return i
	}
	return &struct {
		*id
		verbs.EarlyReceiver
	}{i, early}
}

func (s *Stack) wrapID(inner verbs.ID, service verbs.Service) *id {
	s.made++
	i := &id{ID: inner, stack: s, service: service, order: s.made}
	i.self = i.withOptionalMethods()
	s.ids[inner] = i
	s.provider.count(&s.provider.live.IDs, 1)
	return i
}

func (i *id) try(name string, call func() error) error {
	err := i.stack.setUp(name, i.self)
	if err != nil {
		return err
	}
	return call()
}

func (i *id) Bind(addr netip.AddrPort) error {
	return i.try("Bind", func() error { return i.ID.Bind(addr) })
}

func (i *id) Listen(backlog int, result func(error)) {
	i.trySlowly("Listen", func(result func(error)) { i.ID.Listen(backlog, result) }, result)
}

// trySlowly is try for a call that can sleep, and that Close may overtake.
func (i *id) trySlowly(name string, call procedure, result func(error)) {
	var checked procedure = func(result func(error)) {
		err := errClosedMeanwhile
		if !i.closed {
			err = i.stack.setUp(name, i.self)
		}
		if err != nil {
			result(err)
			return
		}
		call(result)
	}
	slowlyOn(i, checked.call, func(_ struct{}, err error) { result(err) })
}

func (i *id) ResolveAddr(src netip.Addr, dst netip.AddrPort) error {
	return i.resolve("ResolveAddr", verbs.EventAddrResolved, func() error { return i.ID.ResolveAddr(src, dst) })
}

func (i *id) ResolveRoute() error {
	return i.resolve("ResolveRoute", verbs.EventRouteResolved, i.ID.ResolveRoute)
}

func (i *id) resolve(name string, success verbs.EventKind, call func() error) error {
	return i.try(name, func() error {
		if i.withheld == nil || i.withheld.Kind != success {
			return call()
		}
		ev := *i.withheld
		ev.ID, i.withheld = i.ID, nil
		i.stack.host.Defer(func() { interceptor{i.stack}.CMEvent(ev) })
		return nil
	})
}

func (i *id) Path() verbs.Path {
	path := i.ID.Path()
	path.Device = i.stack.wrapDevice(path.Device)
	return path
}

func (i *id) Connect(params verbs.ConnParams) error {
	return i.try("Connect", func() error { return i.ID.Connect(params) })
}

func (i *id) Accept(params verbs.ConnParams) error {
	return i.try("Accept", func() error { return i.ID.Accept(params) })
}

func (i *id) Reject(privateData []byte) error {
	return i.try("Reject", func() error { return i.ID.Reject(privateData) })
}

func (i *id) Disconnect() error { return i.try("Disconnect", i.ID.Disconnect) }

func (i *id) Join(group netip.Addr) error {
	return i.try("Join", func() error { return i.ID.Join(group) })
}

func (i *id) Detach() (verbs.Ticket, error) {
	err := i.stack.setUp("Detach", i.self)
	if err != nil {
		return nil, err
	}
	ticket, err := i.ID.Detach()
	if err == nil {
		i.retire()
	}
	return ticket, i.stack.provider.countClose(&i.stack.provider.live.IDs, err)
}

// announce tells the script of a call that cannot be made to fail.
func (i *id) announce(name string) {
	call := i.stack.script().Call
	if call != nil {
		_ = call(i.stack, name, i.self)
	}
}

func (i *id) Close(done func()) {
	i.announce("Close")
	i.close(done)
}

func (i *id) close(done func()) {
	i.retire()
	if i.qp != nil {
		i.qp.retire()
	}
	finish := func() {
		if i.qp != nil {
			i.qp.destroyed()
		}
		i.stack.provider.count(&i.stack.provider.live.IDs, -1)
		done()
	}
	i.ID.Close(func() {
		if i.calling {
			i.afterCall = finish
		} else {
			finish()
		}
	})
}

// retire ends the ID's events, and the requests to it that are unreported.
func (i *id) retire() {
	s := i.stack
	i.closed = true
	delete(s.ids, i.ID)
	s.events.open(func(it *item[*id, event]) bool {
		return it.owner != nil && (it.owner == i || it.owner.listener == i)
	})
	var orphans []*id
	for n := range s.events.ready.Len() {
		subject := s.events.ready.At(n).subject
		if subject != nil && subject.listener == i {
			orphans = append(orphans, subject)
		}
	}
	for _, request := range orphans {
		s.discard(request)
	}
}
