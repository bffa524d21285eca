package connect

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/cenkalti/backoff/v4"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// attempt takes one link to one address on one provider. It stands in for the link's
// owner until the race is decided, and has the states and deadlines of a dial.
type attempt struct {
	Owner
	race   *race
	track  *track
	link   *Link
	remote netip.AddrPort

	state    fsm.State
	deadline verbs.Timer
	// step is the current step of resolution, which retry repeats after delays.
	step   func() error
	retry  verbs.Timer
	delays backoff.BackOff
	// parked marks a raw attempt that has its route and waits for its turn.
	parked bool
}

// failure is how an attempt or a lookup ended.
type failure struct {
	event fsm.Event
	err   error
	// The rest says where. A lookup has only its state.
	state   fsm.State
	remote  netip.AddrPort
	track   *track
	device  string
	refusal *wire.Refusal
}

func (a *attempt) State() fsm.State { return a.state }
func (a *attempt) Lost(cause error) { a.Fire(fsm.Fail, cause) }

func (a *attempt) SpanContext() trace.SpanContext {
	if a.link.racing {
		return a.race.id
	}
	return a.Owner.SpanContext()
}

// Fire gets the events of the link, which raises each only in a state that takes it.
func (a *attempt) Fire(event fsm.Event, cause error) {
	l := a.link
	switch {
	case a.state == fsm.Flushing:
	case event == fsm.AddrResolved:
		if a.enter(fsm.ResolvingRoute, event) {
			a.resolve(l.id.ResolveRoute)
		}
	case event == fsm.RouteResolved:
		if a.enter(fsm.Connecting, event) {
			a.race.routed(a)
		}
	case event == fsm.Establish:
		a.race.won(a)
	default:
		a.race.failed(a, failure{event, cause, a.state, a.remote, a.track, l.DeviceName(), l.refusal})
	}
}

// enter moves the connection too, if this attempt is the first to come so far. It
// reports whether the attempt goes on.
func (a *attempt) enter(state fsm.State, event fsm.Event) bool {
	d, from := a.race.dialer, a.state
	a.state, a.link.resolveErr, a.link.resolveFailed = state, nil, nil
	a.stopTimers()
	a.deadline.Reset(d.cfg.HandshakeTimeout)
	if d.owner.State() == from {
		a.race.show(a)
		d.owner.Fire(event, nil)
	}
	return a.state == state && d.owner.Stopped() == nil
}

func (a *attempt) stopTimers() {
	a.deadline.Stop()
	if a.retry != nil {
		a.retry.Stop()
	}
}

func (a *attempt) start() {
	d := a.race.dialer
	a.deadline = d.network.loop.NewTimer(func() { a.Fire(fsm.Timeout, a.link.HandshakeTimeout()) })
	a.deadline.Reset(d.cfg.HandshakeTimeout)
	var (
		source netip.Addr
		err    error
	)
	pick := func() { source, err = d.source.For(a.remote.Addr()) }
	proceed := func() {
		switch {
		case a.state != fsm.ResolvingAddr:
		case err != nil:
			a.Lost(SourceError{err})
		default:
			a.resolveFrom(source)
		}
	}
	if d.source.Interface != "" {
		d.network.loop.Offload(verbs.LaneLookup, pick, proceed)
		return
	}
	pick()
	proceed()
}

func (a *attempt) resolveFrom(source netip.Addr) {
	l := a.link
	var err error
	l.id, err = l.provider.NewID(verbs.Reliable, l)
	if err == nil {
		err = l.id.SetOptions(l.cfg.Options)
	}
	if err != nil {
		a.Lost(err)
		return
	}
	a.resolve(func() error { return l.id.ResolveAddr(source, a.remote) })
}

// resolve runs a step of resolution.
func (a *attempt) resolve(step func() error) {
	a.step, a.delays, a.link.resolveFailed = step, nil, a.resolveFailed
	a.takeStep()
}

func (a *attempt) takeStep() {
	err := a.step()
	if err != nil {
		a.resolveFailed(err)
	}
}

// resolveFailed repeats the step if the failure may pass and there is no other way.
func (a *attempt) resolveFailed(err error) {
	d := a.race.dialer
	if errors.Is(err, syscall.ENODEV) {
		err = fmt.Errorf("no RDMA device reaches %v: %w", a.remote.Addr(), err)
	}
	if !d.mayPass(err) || a.track.provider.Paired || a.race.hasRival() || len(a.race.failures) > 0 || a.race.releases(a, err) {
		a.Lost(err)
		return
	}
	if a.retry == nil {
		a.retry = d.network.loop.NewTimer(a.takeStep)
	}
	if a.delays == nil {
		a.delays = ResolutionDelays()
	}
	a.link.resolveErr = err
	d.report(a.state, a.link.DeviceName(), err)
	a.retry.Reset(a.delays.NextBackOff())
}

// connect sends the hello, and then calls sent.
func (a *attempt) connect(sent func()) {
	l := a.link
	l.prepare(func() error {
		l.Ticket = a.race.dialer.nextHello()
		l.racing = l.Ticket != nil || (l.cfg.Raw == nil && a.race.identify())
		params := l.params(l.cfg.ReadDepth, l.cfg.ReadDepth)
		params.PrivateData = l.offer(l.cfg.PrivateData)
		sent()
		return l.id.Connect(params)
	})
}
