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
	if err := ctx.Err(); err != nil {
		return Peer{}, fmt.Errorf("resolve %s: %w", addr, err)
	}
	result := newOutcome[Peer]()
	r, err := e.resolve(addr, result.set)
	if err != nil {
		return Peer{}, err
	}
	if err := e.host.loop.Await(ctx, result.known); err != nil {
		e.host.loop.Post(func() { r.finish(Peer{}, err) })
		return Peer{}, fmt.Errorf("resolve %s: %w", r.target, err)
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

// resolution is one call of Resolve. It tries the host's addresses in turn.
type resolution struct {
	endpoint *Endpoint
	target   address.Target
	done     func(Peer, error)
	finished bool
	// rivalry is set on a reactor with two providers.
	rivalry *resolveRace

	cancelLookup    func()
	untried         []netip.Addr
	id              verbs.ID
	step            func() error
	delays          backoff.BackOff
	deadline, again verbs.Timer
	// failure is that of the first address, and lastTimeout that of a repeated step.
	failure, lastTimeout error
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
	r.deadline, r.again = e.host.loop.NewTimer(r.expire), e.host.loop.NewTimer(func() { r.take(r.step) })
	e.mu.Lock()
	defer e.mu.Unlock()
	if err = e.refusalLocked(); err == nil && e.resolving == maxResolves {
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
	if err := e.refusal(); err != nil || r.finished {
		r.finish(Peer{}, err)
		return
	}
	e.resolutions = append(e.resolutions, r)
	r.deadline.Reset(e.cfg.Timeout)
	if e.provider().Index > 0 {
		r.race()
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

// tryNext moves on to the next address, after the last one's failure.
func (r *resolution) tryNext(failure error) {
	r.closeID()
	if r.failure = cmp.Or(r.failure, failure); len(r.untried) == 0 {
		if r.rivalry != nil && r.rivalry.twin != nil {
			r.rivalry.ownFailure = r.failure
		} else {
			r.finish(Peer{}, r.failure)
		}
		return
	}
	e, to := r.endpoint, netip.AddrPortFrom(r.untried[0], r.target.Port)
	r.untried, r.delays = r.untried[1:], connect.ResolutionDelays()
	var err error
	if r.id, err = e.newID(r); err != nil {
		r.tryNext(err)
		return
	}
	r.take(func() error { return r.id.ResolveAddr(e.addr.Addr(), to) })
}

func (r *resolution) take(step func() error) {
	r.step = step
	if err := step(); err != nil {
		r.tryNext(err)
	}
}

// CMEvent implements device.Owner.
func (r *resolution) CMEvent(ev verbs.Event) {
	switch ev.Kind {
	case verbs.EventAddrResolved:
		r.take(r.id.ResolveRoute)
	case verbs.EventRouteResolved:
		r.take(func() error { return r.id.Connect(verbs.ConnParams{}) })
	case verbs.EventEstablished:
		r.finish(Peer{route: ev.Peer}, nil)
	case verbs.EventAddrError, verbs.EventRouteError:
		if err := ev.Err(); len(r.untried) == 0 && errors.Is(err, syscall.ETIMEDOUT) {
			r.lastTimeout = err
			r.again.Reset(r.delays.NextBackOff())
		} else {
			r.tryNext(err)
		}
	case verbs.EventUnreachable:
		if ev.Status > 0 {
			// On InfiniBand and RoCE a positive status is the host's own answer.
			ev.Cause = syscall.ECONNREFUSED
		}
		r.tryNext(ev.Err())
	case verbs.EventRejected, verbs.EventConnectError, verbs.EventDeviceRemoval, verbs.EventAddrChange:
		r.tryNext(ev.Err())
	default:
	}
}

func (r *resolution) expire() {
	err := timedOut(r.endpoint.cfg.Timeout)
	if last := cmp.Or(r.lastTimeout, r.failure); last != nil {
		err = fmt.Errorf("%w: %w", err, last)
	}
	r.finish(Peer{}, err)
}

func (r *resolution) closeID() {
	r.again.Stop()
	if r.id != nil {
		r.endpoint.host.Hub().CloseID(r.id, nil)
		r.id = nil
	}
}

func (r *resolution) finish(peer Peer, err error) {
	if r.finished {
		return
	}
	r.finished = true
	r.deadline.Stop()
	r.cancelLookup()
	if r.rivalry != nil {
		r.rivalry.end(peer, err)
	}
	r.closeID()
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
