package faulttest

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Stack is one loop's use of a Provider. Its methods are for that loop.
type Stack struct {
	provider *Provider
	inner    verbs.Stack
	host     verbs.Host
	sink     verbs.Sink
	random   *rand.Rand
	events   *delayQueue[*id, event]

	// The wrappers, by what they wrap.
	devices []*device
	cqs     []*cq
	ids     map[verbs.ID]*id
	qps     map[verbs.QP]*qp
	srqs    map[verbs.SRQ]*srq
	// numbers holds those that ReuseNumbers has given out.
	numbers map[uint32]bool
	made    int
	// requests and bindings are scratch space for PostSend.
	requests []verbs.SendRequest
	bindings []verbs.Binding

	// discarding counts the requests that are being closed unreported, which
	// afterDiscards waits for.
	discarding    int
	afterDiscards func()
	closed        bool
}

func newStack(p *Provider, host verbs.Host, sink verbs.Sink, random *rand.Rand) *Stack {
	s := &Stack{
		provider: p, host: host, sink: sink, random: random,
		ids: map[verbs.ID]*id{}, qps: map[verbs.QP]*qp{}, srqs: map[verbs.SRQ]*srq{}, numbers: map[uint32]bool{},
	}
	s.events = newDelayQueue[*id, event](host, s.deliverSoon)
	return s
}

// IDs lists the IDs that the stack's user has open, from the oldest on.
func (s *Stack) IDs() []verbs.ID {
	var all []verbs.ID
	for _, i := range slices.SortedFunc(maps.Values(s.ids), func(a, b *id) int { return cmp.Compare(a.order, b.order) }) {
		if i.listener == nil {
			all = append(all, i.self)
		}
	}
	return all
}

// QP returns the queue pair of an ID, or nil.
func (s *Stack) QP(of verbs.ID) verbs.QP {
	q := unwrap[id](of).qp
	if q != nil {
		return q.self
	}
	return nil
}

// SRQs lists the open shared receive queues, in no order.
func (s *Stack) SRQs() (all []verbs.SRQ) {
	for _, q := range s.srqs {
		all = append(all, q)
	}
	return all
}

// ReleaseEvents lets go of every event that is waiting.
func (s *Stack) ReleaseEvents() { s.events.openAll() }

// ReleaseCompletions lets go of every completion that is waiting.
func (s *Stack) ReleaseCompletions() {
	for _, c := range s.cqs {
		c.queue.openAll()
	}
}

// Devices implements [verbs.Stack].
func (s *Stack) Devices(result func([]verbs.DeviceInfo, error)) { slowly(s, s.listDevices, result) }

func (s *Stack) listDevices(result func([]verbs.DeviceInfo, error)) {
	s.inner.Devices(func(all []verbs.DeviceInfo, err error) {
		all = slices.Clone(all)
		for i := range all {
			all[i] = s.describe(all[i])
		}
		result(all, err)
	})
}

func (s *Stack) describe(info verbs.DeviceInfo) verbs.DeviceInfo {
	profile := s.provider.profile
	if profile != nil {
		profile.restrict(&info)
	}
	change := s.script().Describe
	if change != nil {
		info.Ports = slices.Clone(info.Ports)
		change(&info)
	}
	return info
}

// NewID implements [verbs.Stack].
func (s *Stack) NewID(service verbs.Service) (verbs.ID, error) {
	err := s.setUp("NewID", nil)
	if err != nil {
		return nil, err
	}
	inner, err := s.inner.NewID(service)
	if err != nil {
		return nil, err
	}
	return s.wrapID(inner, service).self, nil
}

// Adopt implements [verbs.Stack].
func (s *Stack) Adopt(ticket verbs.Ticket) (verbs.ID, error) {
	err := s.setUp("Adopt", nil)
	if err != nil {
		ticket.Discard()
		return nil, err
	}
	inner, err := s.inner.Adopt(ticket)
	if err != nil {
		return nil, err
	}
	return s.wrapID(inner, verbs.Reliable).self, nil
}

// Close implements [verbs.Stack].
func (s *Stack) Close(done func()) {
	s.closed = true
	s.events.timer.Stop()
	s.afterDiscards = func() {
		s.inner.Close(func() {
			s.provider.forget(s)
			done()
		})
	}
	s.closeIfDiscarded()
}

func (s *Stack) closeIfDiscarded() {
	finish := s.afterDiscards
	if finish != nil && s.discarding == 0 {
		s.afterDiscards = nil
		finish()
	}
}

// discard closes a request that the stack's user has not been told of.
func (s *Stack) discard(request *id) {
	if request.closed || request.listener == nil {
		return
	}
	s.discarding++
	request.close(func() {
		s.discarding--
		s.closeIfDiscarded()
	})
}
