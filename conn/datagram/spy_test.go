//go:build linux

package datagram_test

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// spy wraps the provider under test, for one reactor. It fails the test if a
// handle is closed under a send or a QP while in a group. Use it on the loop.
type spy struct {
	verbs.Provider
	t      *testing.T
	host   verbs.Host
	sink   verbs.Sink
	ids    map[verbs.ID]*spyID
	device verbs.Device
	// sends holds what each QP has in flight, by its number.
	sends map[uint32][]verbs.SendRequest

	// alter may change an event, or swallow it by returning false.
	alter func(*verbs.Event) bool
	// bindErr fails every Bind.
	bindErr error
	// slow, if it returns true, takes over the making of a handle.
	slow func(peer verbs.Peer, finish func(error)) bool
}

func newSpy(t *testing.T) *spy {
	return &spy{Provider: testenv.Provider(), t: t, ids: map[verbs.ID]*spyID{}, sends: map[uint32][]verbs.SendRequest{}}
}

func (s *spy) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	s.host, s.sink = host, sink
	stack, err := s.Provider.Open(host, s)
	return spyStack{stack, s}, err
}

func (s *spy) CMEvent(ev verbs.Event) {
	if ev.Kind == verbs.EventConnectRequest {
		ev.Listener = s.ids[ev.Listener]
	} else {
		ev.ID = s.ids[ev.ID]
	}
	if s.alter == nil || s.alter(&ev) {
		s.sink.CMEvent(ev)
	}
}

func (s *spy) DeviceEvent(ev verbs.DeviceEvent) {
	ev.Device = spyDevice{ev.Device, s}
	s.sink.DeviceEvent(ev)
}

func (s *spy) portDown() {
	s.DeviceEvent(verbs.DeviceEvent{Kind: verbs.PortDown, Device: s.device, Port: 1})
}

func (s *spy) breakGroup(group netip.Addr) {
	for _, id := range s.ids {
		if id.groups[group] {
			s.sink.CMEvent(verbs.Event{Kind: verbs.EventMulticastError, ID: id, Group: group, Cause: errInjected})
		}
	}
}

type spyStack struct {
	verbs.Stack
	spy *spy
}

func (s spyStack) NewID(service verbs.Service) (verbs.ID, error) {
	id, err := s.Stack.NewID(service)
	if err != nil {
		return nil, err
	}
	s.spy.ids[id] = &spyID{ID: id, spy: s.spy, groups: map[netip.Addr]bool{}}
	return s.spy.ids[id], nil
}

type spyID struct {
	verbs.ID
	spy    *spy
	qp     verbs.QP
	groups map[netip.Addr]bool
}

func (id *spyID) Bind(addr netip.AddrPort) error {
	if id.spy.bindErr != nil {
		return id.spy.bindErr
	}
	return id.ID.Bind(addr)
}

func (id *spyID) Path() verbs.Path {
	path := id.ID.Path()
	if path.Device != nil {
		id.spy.device, path.Device = path.Device, spyDevice{path.Device, id.spy}
	}
	return path
}

func (id *spyID) CreateQP(pd verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	cfg.SendCQ, cfg.ReceiveCQ = cfg.SendCQ.(spyCQ).CQ, cfg.ReceiveCQ.(spyCQ).CQ
	id.ID.CreateQP(pd.(spyPD).PD, cfg, func(qp verbs.QP, err error) {
		id.qp = qp
		result(spyQP{qp, id.spy}, err)
	})
}

func (id *spyID) Join(group netip.Addr) error {
	err := id.ID.Join(group)
	if err == nil {
		id.groups[group] = true
	}
	return err
}

func (id *spyID) Leave(group netip.Addr) error {
	delete(id.groups, group)
	return id.ID.Leave(group)
}

func (id *spyID) Close(done func()) {
	if len(id.groups) > 0 {
		id.spy.t.Errorf("a QP is destroyed while in %v", id.groups)
	}
	var number uint32
	if id.qp != nil {
		number = id.qp.Number()
	}
	id.ID.Close(func() {
		delete(id.spy.sends, number)
		done()
	})
}

type spyDevice struct {
	verbs.Device
	spy *spy
}

func (d spyDevice) AllocPD(result func(verbs.PD, error)) {
	d.Device.AllocPD(func(pd verbs.PD, err error) { result(spyPD{pd, d.spy}, err) })
}

func (d spyDevice) CreateCQ(cfg verbs.CQConfig, result func(verbs.CQ, error)) {
	d.Device.CreateCQ(cfg, func(cq verbs.CQ, err error) { result(spyCQ{cq, d.spy}, err) })
}

type spyPD struct {
	verbs.PD
	spy *spy
}

func (p spyPD) CreateAddress(peer verbs.Peer, result func(verbs.Address, error)) {
	finish := func(err error) {
		if err != nil {
			result(nil, err)
			return
		}
		p.PD.CreateAddress(peer, func(address verbs.Address, err error) { result(&spyAddress{address, p.spy}, err) })
	}
	if p.spy.slow == nil || !p.spy.slow(peer, finish) {
		finish(nil)
	}
}

func (p spyPD) Close(result func(error)) {
	p.PD.Close(func(err error) {
		if err != nil {
			p.spy.t.Errorf("something outlives its PD: %v", err)
		}
		result(err)
	})
}

type spyAddress struct {
	verbs.Address
	spy *spy
}

func (a *spyAddress) Close() error {
	for _, sends := range a.spy.sends {
		if slices.ContainsFunc(sends, func(r verbs.SendRequest) bool { return r.To == a }) {
			a.spy.t.Error("an address handle is closed under a send")
		}
	}
	return a.Address.Close()
}

type spyQP struct {
	verbs.QP
	spy *spy
}

func (q spyQP) PostSend(batch []verbs.SendRequest) (int, error) {
	plain := slices.Clone(batch)
	for i := range plain {
		plain[i].To = plain[i].To.(*spyAddress).Address
	}
	n, err := q.QP.PostSend(plain)
	q.spy.sends[q.Number()] = append(q.spy.sends[q.Number()], batch[:n]...)
	return n, err
}

type spyCQ struct {
	verbs.CQ
	spy *spy
}

func (q spyCQ) Poll(batch []verbs.Completion) (int, error) {
	n, err := q.CQ.Poll(batch)
	for _, c := range batch[:n] {
		sends := q.spy.sends[c.QP]
		q.spy.sends[c.QP] = sends[slices.IndexFunc(sends, func(r verbs.SendRequest) bool { return r.ID == c.ID })+1:]
	}
	return n, err
}
