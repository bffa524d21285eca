package datagram

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// membership keeps an endpoint in one group, by the table fsm.Membership. All but
// its route is for the loop alone.
type membership struct {
	endpoint *Endpoint
	group    netip.Addr
	// route is the way to the group while Joined. Endpoint.mu guards it.
	route verbs.Peer
	// done is nil once the first attempt has been reported.
	done func(Peer, error)

	current fsm.Current
	events  fifo.Queue[event]
	// link is the one that has been asked to join, and so must leave.
	link    *link
	timer   verbs.Timer
	delays  connect.Redial
	attempt int
	entered time.Time
	trace   tracing.Lifecycle
}

type event struct {
	name  fsm.Event
	cause error
}

func (m *membership) start() {
	e := m.endpoint
	m.entered, m.timer = e.host.loop.Now(), e.host.loop.NewTimer(m.timerFired)
	e.memberships = append(e.memberships, m)
	err := e.refusal()
	if err != nil {
		m.fire(fsm.Abandon, err)
		return
	}
	m.fire(fsm.Join, nil)
}

// fire runs an event through the table, and then the new state's action. Events
// that an action raises wait until it has returned.
func (m *membership) fire(name fsm.Event, cause error) {
	m.events.Push(event{name, cause})
	if m.events.Len() > 1 {
		return
	}
	for m.events.Len() > 0 {
		ev := *m.events.Front()
		t, moved := m.endpoint.host.machine.Fire(&m.current, ev.name)
		if moved {
			m.timer.Stop()
			m.record(t, ev.cause)
			m.enter(t.To, ev.cause)
		}
		m.events.Pop()
	}
}

// fail leaves a first attempt's failure to the caller of Join.
func (m *membership) fail(name fsm.Event, cause error) {
	if m.done != nil {
		name = fsm.Abandon
	}
	m.fire(name, cause)
}

// interrupt is for a link that is about to go.
func (m *membership) interrupt(name fsm.Event, cause, refusal error) {
	if m.done != nil {
		cause = refusal
	}
	m.fail(name, cause)
}

func (m *membership) handle(ev verbs.Event) {
	if ev.Kind == verbs.EventMulticastError {
		m.fail(fsm.Fail, ev.Err())
		return
	}
	m.setRoute(ev.Peer)
	m.fire(fsm.Attach, nil)
}

func (m *membership) timerFired() {
	if m.current.In(fsm.Backoff) {
		m.fire(fsm.Join, nil)
		return
	}
	m.fail(fsm.Timeout, timedOut(m.endpoint.cfg.Timeout))
}

func (m *membership) enter(state fsm.State, cause error) {
	e := m.endpoint
	switch state {
	case fsm.Joining:
		m.timer.Reset(e.cfg.Timeout)
		err := e.link.id.Join(m.group)
		if err != nil {
			m.fail(fsm.Fail, err)
		} else {
			m.link = e.link
		}
	case fsm.Joined:
		m.attempt = 0
		m.delays.Connected()
		m.report(Peer{route: verbs.Peer{IP: m.group}}, nil)
	case fsm.Backoff:
		m.detach()
		delay, ok := e.nextDelay(&m.delays)
		if ok {
			m.timer.Reset(delay)
		} else {
			m.fire(fsm.Abandon, cause)
		}
	case fsm.Suspended:
		m.detach()
	case fsm.Closed:
		m.detach()
		m.forget()
		m.report(Peer{}, fmt.Errorf("join %v: %w", m.group, cmp.Or(cause, ErrNotJoined)))
	default:
	}
	if e.cfg.OnMembership != nil {
		e.call(func() { e.cfg.OnMembership(e, Membership{m.group, state, cause}) })
	}
}

func (m *membership) report(peer Peer, err error) {
	done := m.done
	if done != nil {
		m.done = nil
		m.endpoint.call(func() { done(peer, err) })
	}
}

func (m *membership) setRoute(route verbs.Peer) {
	e := m.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	m.route = route
	e.backlog.wakeWaiters()
}

func (m *membership) detach() {
	l := m.link
	if l != nil {
		m.link = nil
		m.setRoute(verbs.Peer{})
		err := l.id.Leave(m.group)
		if err != nil {
			m.endpoint.host.loop.Logger().Warn("leave a multicast group", "group", m.group, "error", err)
		}
	}
}

func (m *membership) forget() {
	e := m.endpoint
	e.memberships = slices.DeleteFunc(e.memberships, func(other *membership) bool { return other == m })
	e.mu.Lock()
	defer e.mu.Unlock()
	e.live--
	if e.groups[m.group] == m {
		delete(e.groups, m.group)
		e.backlog.wakeWaiters()
	}
}

// record gives a transition its span. A phase ends in each state that can last.
func (m *membership) record(t fsm.Transition, cause error) {
	e := m.endpoint
	tracer, now := e.host.Tracer(), e.host.loop.Now()
	if t.To == fsm.Joining {
		m.attempt++
	}
	step := tracing.Step{
		Transition: t, Entered: m.entered, At: now, Cause: cause, Attempt: max(1, m.attempt),
		Local: e.addr, Remote: netip.AddrPortFrom(m.group, 0), Lasting: t.From == fsm.Joined || t.From == fsm.Suspended,
	}
	if e.link != nil {
		step.Device = e.link.device.Name
	}
	phase, began := "rdma.join", m.entered
	if step.Lasting {
		began = now
		if t.To == fsm.Suspended || t.To == fsm.Closed {
			phase = "rdma.leave"
		}
	}
	m.trace.Begin(tracer, phase, trace.SpanKindInternal, began)
	m.trace.Record(tracer, step)
	if t.From == fsm.Idle {
		m.trace.Follow(m.trace.Context())
	}
	if m.current.In(fsm.Joined, fsm.Suspended, fsm.Closed) {
		m.trace.End(step, cause)
	}
	m.entered = now
}
