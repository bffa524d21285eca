package faulttest

import (
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// event is a CM event if it has a subject, and otherwise a device event.
type event struct {
	subject *id
	cm      verbs.Event
	device  verbs.DeviceEvent
}

// interceptor is the wrapped stack's sink.
type interceptor struct{ *Stack }

func (s interceptor) CMEvent(ev verbs.Event) {
	subject := s.ids[ev.ID]
	listener := s.ids[ev.Listener]
	if listener != nil {
		ev.Listener = listener.self
		if subject == nil {
			subject = s.wrapID(ev.ID, listener.service)
			subject.listener = listener
		}
	}
	if subject == nil {
		return
	}
	ev.ID = subject.self
	action := decide(s.Stack, s.script().Event, &ev, s.eventChances(ev.Kind == verbs.EventDeviceRemoval))
	request := ev.Kind == verbs.EventConnectRequest
	if request && (action == Fail || action == Drop) {
		s.discard(subject)
		return
	}
	if action == Fail {
		ev = subject.toFailure(ev)
	}
	it := item[*id, event]{event{subject: subject, cm: ev}, subject, allLanes, allLanes, s.gateFor(action)}
	if action == Reorder && !request {
		it.blocks = 0
	}
	s.enqueue(it, action)
}

func (s *Stack) eventChances(removal bool) Chances {
	chances := s.odds().Events
	if removal {
		// The kernel waits for ever for a process that has not been told of a removal.
		chances.Drop = 0
	}
	return chances
}

// toFailure turns an event that reports success into the one for failure.
func (i *id) toFailure(ev verbs.Event) verbs.Event {
	failure := verbs.Event{ID: ev.ID, Group: ev.Group, Status: -int(syscall.EIO), Cause: ErrInjected}
	switch ev.Kind {
	case verbs.EventAddrResolved:
		failure.Kind, i.withheld = verbs.EventAddrError, &ev
	case verbs.EventRouteResolved:
		failure.Kind, i.withheld = verbs.EventRouteError, &ev
	case verbs.EventEstablished:
		failure.Kind = verbs.EventConnectError
	case verbs.EventMulticastJoin:
		failure.Kind = verbs.EventMulticastError
	default:
		return ev
	}
	return failure
}

func (s interceptor) DeviceEvent(ev verbs.DeviceEvent) {
	outer := verbs.DeviceEvent{Kind: ev.Kind, Device: s.wrapDevice(ev.Device), Port: ev.Port}
	q := s.qps[ev.QP]
	if q != nil {
		outer.QP = q.self
	} else if ev.QP != nil {
		return
	}
	shared := s.srqs[ev.SRQ]
	if shared != nil {
		outer.SRQ = shared
	}
	for _, c := range s.cqs {
		if c.CQ == ev.CQ {
			outer.CQ = c
		}
	}
	chances := s.eventChances(ev.Kind == verbs.DeviceRemoved)
	chances.Fail = 0
	action := decide(s.Stack, s.script().DeviceEvent, &outer, chances)
	s.enqueue(item[*id, event]{value: event{device: outer}, gate: s.gateFor(action)}, action)
}

func (s *Stack) enqueue(it item[*id, event], action Action) {
	if action != Drop {
		s.events.push(it)
	}
	if action == Duplicate {
		s.events.push(it)
	}
	s.deliver()
}

// Inject raises a CM event on one of the stack's IDs, ahead of any that are held.
func (s *Stack) Inject(ev verbs.Event) { s.inject(event{subject: unwrap[id](ev.ID), cm: ev}) }

// Break fails the connection of an ID, without a word to its peer.
func (s *Stack) Break(of verbs.ID) {
	i := unwrap[id](of)
	_, paired := i.ID.(*pairedAsID)
	switch {
	case !paired:
		s.Inject(verbs.Event{Kind: verbs.EventAddrChange, ID: of})
	case i.qp != nil:
		// A paired ID has no events.
		s.InjectDevice(verbs.DeviceEvent{Kind: verbs.QPFatal, Device: i.Path().Device, QP: i.qp.self})
	}
}

// InjectDevice raises a device event: without a Device, on each that has a PD.
func (s *Stack) InjectDevice(ev verbs.DeviceEvent) {
	if ev.Device != nil {
		s.inject(event{device: ev})
		return
	}
	for _, d := range s.devices {
		ev.Device = d
		if d.pds > 0 {
			s.inject(event{device: ev})
		}
	}
}

func (s *Stack) inject(ev event) {
	s.provider.injected.Add(1)
	s.events.ready.Push(ev)
	s.deliverSoon()
}

// deliverSoon is for callers that may be inside a call on the provider.
func (s *Stack) deliverSoon() { s.host.Defer(s.deliver) }

func (s *Stack) deliver() {
	for s.events.ready.Len() > 0 && !s.closed {
		ev := s.events.ready.Pop()
		switch {
		case ev.subject == nil:
			if !concernsClosed(ev.device) {
				s.sink.DeviceEvent(ev.device)
			}
		case !ev.subject.closed:
			ev.subject.listener = nil
			s.sink.CMEvent(ev.cm)
		}
	}
}

func concernsClosed(ev verbs.DeviceEvent) bool {
	switch {
	case ev.QP != nil:
		return unwrap[qp](ev.QP).id.closed
	case ev.CQ != nil:
		return ev.CQ.(*cq).closed
	case ev.SRQ != nil:
		return ev.SRQ.(*srq).closed
	}
	return false
}
