package datagram

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Resolve asks the endpoint at addr, which is HOST:PORT, for its Peer. It fails
// within Config.Timeout, with an error that wraps syscall.ECONNREFUSED if the
// host says that nothing is there. In a callback, use [Endpoint.ResolveFunc].
func (e *Endpoint) Resolve(ctx context.Context, addr string) (Peer, error) {
	ctxErr := ctx.Err()
	if ctxErr != nil {
		return Peer{}, fmt.Errorf("resolve %s: %w", addr, ctxErr)
	}
	result := newOutcome[Peer]()
	r, err := e.resolve(addr, result.set)
	if err != nil {
		return Peer{}, err
	}
	awaitErr := e.host.loop.Await(ctx, result.known)
	if awaitErr != nil {
		e.host.loop.Post(func() { r.finish(Peer{}, awaitErr) })
		return Peer{}, fmt.Errorf("resolve %s: %w", r.target, awaitErr)
	}
	return result.value, result.err
}

// ResolveFunc is Resolve without the wait. Unless it returns an error, done gets
// the result on the loop.
func (e *Endpoint) ResolveFunc(addr string, done func(Peer, error)) error {
	if done == nil {
		return fmt.Errorf("resolve %s: %w", addr, errNoCallback)
	}
	_, err := e.resolve(addr, done)
	return err
}

// resolution is one call of Resolve. It races the host's addresses, as a dial does.
type resolution struct {
	endpoint *Endpoint
	target   address.Target
	done     func(Peer, error)
	finished bool
	// race is set on a reactor with two providers.
	race *resolveRace

	cancelLookup   func()
	untried        []netip.Addr
	queries        []*query
	deadline, next verbs.Timer
	// failure is that of the first address, and lastTimeout that of a repeated step.
	failure, lastTimeout error
}

// query asks one address.
type query struct {
	*resolution
	id     verbs.ID
	step   func() error
	delays backoff.BackOff
	again  verbs.Timer
}

func (e *Endpoint) resolve(addr string, done func(Peer, error)) (*resolution, error) {
	target, err := address.ParseRemote(addr)
	if err != nil {
		return nil, fmt.Errorf("resolve: %w", err)
	}
	if target.IP.IsMulticast() {
		return nil, fmt.Errorf("resolve: %w %q: it is a group; use Join", ErrAddress, addr)
	}
	r := &resolution{endpoint: e, target: target, done: done, cancelLookup: func() {}}
	r.deadline, r.next = e.host.loop.NewTimer(r.expire), e.host.loop.NewTimer(func() { r.tryNext(nil) })
	e.mu.Lock()
	defer e.mu.Unlock()
	err = e.refusalLocked()
	if err == nil && e.resolving == maxResolves {
		err = fmt.Errorf("%w: the limit is %d", ErrTooMany, maxResolves)
	}
	if err != nil {
		return nil, fmt.Errorf("resolve %s: %w", target, err)
	}
	e.resolving++
	e.host.loop.Post(r.start)
	return r, nil
}

func (r *resolution) start() {
	e := r.endpoint
	err := e.refusal()
	if err != nil || r.finished {
		r.finish(Peer{}, err)
		return
	}
	e.resolutions = append(e.resolutions, r)
	r.deadline.Reset(e.cfg.Timeout)
	if e.provider().Index > 0 {
		r.startRace()
	} else {
		r.lookUp()
	}
}

func (r *resolution) lookUp() {
	e := r.endpoint
	r.cancelLookup = e.host.lookUp(&e.cfg, r.target, func(addrs []netip.Addr, err error) {
		if r.finished {
			return
		}
		local := e.addr.Addr()
		r.untried = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return addr.Is4() != local.Is4() })
		if err == nil && len(r.untried) == 0 {
			err = fmt.Errorf("%w: the host has no address of the same IP version as the endpoint's, %v", ErrAddress, local)
		}
		r.tryNext(err)
	})
}

// tryNext asks the next address, after another's failure or delay.
func (r *resolution) tryNext(failure error) {
	r.failure = cmp.Or(r.failure, failure)
	switch {
	case len(r.untried) > 0:
		r.next.Reset(connect.AttemptDelay)
		to := netip.AddrPortFrom(r.untried[0], r.target.Port)
		r.untried = r.untried[1:]
		r.ask(to)
	case len(r.queries) > 0:
	case r.race != nil && r.race.rdmaSide != nil:
		r.race.ownFailure = r.failure
	default:
		r.finish(Peer{}, r.failure)
	}
}

func (r *resolution) ask(to netip.AddrPort) {
	e, q := r.endpoint, &query{resolution: r, delays: connect.ResolutionDelays()}
	q.again, r.queries = e.host.loop.NewTimer(func() { q.take(q.step) }), append(r.queries, q)
	var err error
	q.id, err = e.newID(q)
	if err != nil {
		q.fail(err)
		return
	}
	q.take(func() error { return q.id.ResolveAddr(e.addr.Addr(), to) })
}

func (q *query) fail(err error) {
	q.close()
	q.tryNext(err)
}

func (q *query) take(step func() error) {
	q.step = step
	err := step()
	if err != nil {
		q.fail(err)
	}
}

// CMEvent implements device.Owner.
func (q *query) CMEvent(ev verbs.Event) {
	switch ev.Kind {
	case verbs.EventAddrResolved:
		q.take(q.id.ResolveRoute)
	case verbs.EventRouteResolved:
		q.take(func() error { return q.id.Connect(verbs.ConnParams{}) })
	case verbs.EventEstablished:
		q.finish(Peer{route: ev.Peer}, nil)
	case verbs.EventAddrError, verbs.EventRouteError:
		err := ev.Err()
		if len(q.untried) == 0 && errors.Is(err, syscall.ETIMEDOUT) {
			q.lastTimeout = err
			q.again.Reset(q.delays.NextBackOff())
		} else {
			q.fail(err)
		}
	case verbs.EventUnreachable:
		if ev.Status > 0 {
			// On InfiniBand and RoCE a positive status is the host's own answer.
			ev.Cause = syscall.ECONNREFUSED
		}
		q.fail(ev.Err())
	case verbs.EventRejected, verbs.EventConnectError, verbs.EventDeviceRemoval, verbs.EventAddrChange:
		q.fail(ev.Err())
	default:
	}
}

func (r *resolution) expire() {
	err := timedOut(r.endpoint.cfg.Timeout)
	last := cmp.Or(r.lastTimeout, r.failure)
	if last != nil {
		err = fmt.Errorf("%w: %w", err, last)
	}
	r.finish(Peer{}, err)
}

func (q *query) close() {
	q.again.Stop()
	q.queries = slices.DeleteFunc(q.queries, func(other *query) bool { return other == q })
	if q.id != nil {
		q.endpoint.host.Hub().CloseID(q.id, nil)
	}
}

func (r *resolution) finish(peer Peer, err error) {
	if r.finished {
		return
	}
	r.finished = true
	r.deadline.Stop()
	r.cancelLookup()
	if r.race != nil {
		r.race.end(peer, err)
	}
	r.next.Stop()
	for len(r.queries) > 0 {
		r.queries[0].close()
	}
	e := r.endpoint
	e.resolutions = slices.DeleteFunc(e.resolutions, func(other *resolution) bool { return other == r })
	e.mu.Lock()
	e.resolving--
	e.mu.Unlock()
	if err != nil {
		err = fmt.Errorf("resolve %s: %w", r.target, err)
	}
	e.call(func() { r.done(peer, err) })
}
