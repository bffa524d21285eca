package connect

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// race is one round of a dial: an attempt for each address on each provider, started
// in turn as in RFC 8305, until one is established or all have failed. The
// connection's state is that of the attempt that has come furthest.
//
// The connection holds one link at any time and closes the one that it is left with.
// The race closes the others.
type race struct {
	dialer *Dialer
	names
	schedule

	attempts []*attempt
	// shown is the attempt whose link the connection holds, if any.
	shown    *attempt
	failures []failure
	// connecting means that a raw attempt has a queue pair. A raw listener could not
	// tell two requests from two peers, so only one is out at a time.
	connecting bool
	// id is in every hello, once there can be more than one.
	id   trace.SpanContext
	span trace.Span

	over bool
	// outcome is set if the race was lost.
	outcome *failure
}

func (r *race) start() {
	r.plan()
	r.lookUpTargets()
	r.advance()
}

// advance starts the attempts that are due, and ends a race that has none left.
func (r *race) advance() {
	for !r.over {
		tr := r.dueTrack()
		if tr == nil {
			break
		}
		r.launch(tr, tr.next(r.dialer.broken()))
	}
	if !r.over && r.exhausted() {
		r.lose(r.mostTelling())
	}
}

func (r *race) exhausted() bool { return len(r.attempts)+r.queued()+r.pending == 0 }

// hasRival reports whether an attempt is not, or may not stay, the only one.
func (r *race) hasRival() bool { return len(r.attempts)+r.queued()+r.pending > 1 }

func (r *race) launch(tr *track, remote netip.AddrPort) {
	a := &attempt{Owner: r.dialer.owner, race: r, track: tr, remote: remote, state: fsm.ResolvingAddr}
	a.link = r.dialer.newLink(a)
	a.link.provider, a.link.target, a.link.Host = tr.provider, remote, r.known[remote]
	r.attempts, tr.running = append(r.attempts, a), tr.running+1
	if r.shown == nil {
		r.show(a)
	}
	r.started(tr)
	a.start()
}

// show gives the connection an attempt's link, or for nil an empty one.
func (r *race) show(a *attempt) {
	d := r.dialer
	r.shown = a
	if a == nil {
		d.owner.Use(d.newLink(d.owner))
		return
	}
	d.Remote = a.remote
	d.owner.Use(a.link)
}

// routed connects an attempt that has its route, or parks it.
func (r *race) routed(a *attempt) {
	a.parked = r.connecting
	if a.parked {
		a.deadline.Stop()
		return
	}
	r.connecting = r.dialer.cfg.Raw != nil
	a.connect(r.pauseForSetUp(a.track))
}

// connectParked gives the next raw attempt its turn, the preferred provider's first.
func (r *race) connectParked() {
	r.connecting = false
	var next *attempt
	for _, a := range r.attempts {
		if a.parked && (next == nil || a.track.provider.Index < next.track.provider.Index) {
			next = a
		}
	}
	if next != nil {
		next.deadline.Reset(r.dialer.cfg.HandshakeTimeout)
		r.routed(next)
	}
	r.advance()
}

// identify reports whether a hello must say that it is one of several.
func (r *race) identify() bool {
	if r.span != nil || !r.hasRival() {
		return r.span != nil
	}
	d := r.dialer
	parent := d.owner.SpanContext()
	_, r.span = d.network.engine.Tracer().Start(trace.ContextWithSpanContext(context.Background(), parent), "rdma.race",
		trace.WithTimestamp(d.network.loop.Now()))
	r.id = r.span.SpanContext()
	if r.id.SpanID() == parent.SpanID() || !r.id.HasSpanID() {
		// Without an SDK no span has an id of its own.
		var id trace.SpanID
		binary.BigEndian.PutUint64(id[:], rand.Uint64()|1)
		r.id = parent.WithSpanID(id)
	}
	return true
}

func (r *race) won(a *attempt) {
	a.link.Fallback = r.noteWinner(a)
	r.show(a)
	r.end(nil)
	if a.link.NeedsSecuring() {
		r.dialer.report(fsm.Securing, a.link.DeviceName(), r.dialer.progress.Cause)
	} else {
		r.dialer.report(fsm.Established, a.link.DeviceName(), r.dialer.progress.Cause)
	}
	r.dialer.owner.Fire(fsm.Establish, nil)
}

func (r *race) failed(a *attempt, f failure) {
	r.failures = append(r.failures, f)
	r.passOn(a, f)
	if f.refusal != nil && (f.refusal.Cause == wire.Paused || f.refusal.Cause == wire.Closing) {
		// The listener says the same on every provider.
		r.skip(a.remote)
	}
	rejected := f.refusal != nil && f.refusal.ByApplication()
	if r.dialer.ticket != nil {
		rejected = r.dialer.judge(f)
	}
	if rejected || !r.hasRival() {
		r.show(a)
		if !rejected {
			f = r.mostTelling()
		}
		r.lose(f)
		return
	}
	r.attempts = slices.DeleteFunc(r.attempts, func(other *attempt) bool { return other == a })
	if r.shown == a && len(r.attempts) > 0 {
		r.show(r.attempts[0])
	} else if r.shown == a {
		r.show(nil)
	}
	r.ended(a.track)
	then := func() {}
	if a.link.cfg.Raw != nil {
		// The next attempt may post the same memory.
		then = r.connectParked
	}
	r.discard(a, then)
	// Starting the next one here would nest as deep as the list is long.
	r.dialer.network.loop.Schedule(loop.Poll, r.advance)
}

func (r *race) lose(f failure) {
	r.outcome = &f
	r.end(f.err)
	r.dialer.owner.Fire(f.event, f.err)
}

// end stops everything, and leaves the connection with the link that it holds.
func (r *race) end(err error) {
	if r.over {
		return
	}
	r.over = true
	r.stopLookups()
	r.stopSchedule()
	for _, a := range r.attempts {
		if a != r.shown {
			r.discard(a, func() {})
			continue
		}
		a.stopTimers()
		a.state, a.link.owner, a.link.resolveFailed = fsm.Flushing, r.dialer.owner, nil
	}
	r.attempts = nil
	r.endSpan(err)
}

// discard closes the link of an attempt that has lost, and then calls then.
func (r *race) discard(a *attempt, then func()) {
	a.state = fsm.Flushing
	a.stopTimers()
	a.link.Discard(then)
}

func (r *race) endSpan(err error) {
	if r.span == nil {
		return
	}
	now := trace.WithTimestamp(r.dialer.network.loop.Now())
	if r.span.IsRecording() {
		for _, f := range r.failures {
			r.span.AddEvent("attempt failed", now, trace.WithAttributes(attribute.String("rdma.cause", f.String())))
		}
		if err != nil {
			r.span.SetStatus(codes.Error, err.Error())
		}
	}
	r.span.End(now)
}

func (f failure) String() string {
	if !f.remote.IsValid() {
		return f.err.Error()
	}
	return fmt.Sprintf("%v by %s: %v", f.remote, f.track, f.err)
}

// namedFailures is how many other failures a dial's error lists.
const namedFailures = 4

// mostTelling returns the failure that decides whether the dial is retried: the one
// most worth waiting out, and among those the one that came furthest.
func (r *race) mostTelling() failure {
	rank := func(f failure) (n int) {
		if r.passedOn(f) {
			// The fallback has had its turn at the same port.
			return -1
		}
		for _, holds := range [...]bool{r.dialer.passes(f), f.refusal != nil, f.state == fsm.Connecting, f.remote.IsValid()} {
			n <<= 1
			if holds {
				n++
			}
		}
		return n
	}
	best := 0
	for i, f := range r.failures {
		if rank(f) > rank(r.failures[best]) {
			best = i
		}
	}
	f, others := r.failures[best], slices.Concat(r.failures[:best], r.failures[best+1:])
	if len(others) > 0 {
		f.err = &raceError{f, others[:min(len(others), namedFailures)], len(others)}
	}
	return f
}

// raceError is one failure, with the others in its text.
type raceError struct {
	chosen failure
	named  []failure
	others int
}

func (e *raceError) Unwrap() error { return e.chosen.err }

func (e *raceError) Error() string {
	text := e.chosen.String()
	for _, f := range e.named {
		text += "; also " + f.String()
	}
	unnamed := e.others - len(e.named)
	if unnamed > 0 {
		text += fmt.Sprintf("; and %d more", unnamed)
	}
	return text
}
