package datagram

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Open makes an endpoint at addr, which is HOST:PORT. The host names one address
// of one device, so it cannot be left out; conn.FindRoute tells which leads to a
// given peer. Peers resolve the endpoint by its port, and 0 picks a free one.
// Once it is open, ctx no longer matters.
//
// In a callback, use [OpenFunc].
func Open(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Endpoint, error) {
	ctxErr := ctx.Err()
	if ctxErr != nil {
		return nil, fmt.Errorf("open %s: %w", addr, ctxErr)
	}
	result := newOutcome[*Endpoint]()
	e, err := open(r, addr, cfg, result.set)
	if err != nil {
		return nil, err
	}
	err = e.host.loop.Await(ctx, result.known)
	if err != nil {
		if e.cancelOpen() {
			return nil, fmt.Errorf("open %s: %w", e.target, err)
		}
		<-result.known
	}
	return result.value, result.err
}

// cancelOpen reports false if it comes too late. Otherwise no callback of Config
// will run.
func (e *Endpoint) cancelOpen() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.addr.IsValid() {
		return false
	}
	e.closing.Store(true)
	e.host.loop.Post(e.stop)
	return true
}

// OpenFunc is Open without the wait. Unless it returns an error, done gets the
// result on the loop, before any other callback. It may be called anywhere.
func OpenFunc(r *reactor.Reactor, addr string, cfg Config, done func(*Endpoint, error)) error {
	if done == nil {
		return fmt.Errorf("open %s: %w", addr, errNoCallback)
	}
	_, err := open(r, addr, cfg, done)
	return err
}

func open(r *reactor.Reactor, addr string, cfg Config, done func(*Endpoint, error)) (*Endpoint, error) {
	target, err := address.Parse(addr)
	if err != nil {
		return nil, fmt.Errorf("open: %w", err)
	}
	if target.Host == "" || target.IP.IsUnspecified() || target.IP.IsMulticast() {
		return nil, fmt.Errorf("open: %w %q: an endpoint lives on one device, so name one of this machine's addresses", ErrAddress, addr)
	}
	cfg, err = cfg.resolve()
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", target, err)
	}
	e := newEndpoint(hostOf(r), target, cfg, done)
	if e.host.Closed() || !e.host.loop.Post(e.start) {
		return nil, fmt.Errorf("open %s: %w", target, reactor.ErrClosed)
	}
	return e, nil
}

func (e *Endpoint) start() {
	h := e.host
	e.element = h.Join(member{e})
	if e.element == nil {
		e.abort(reactor.ErrClosed)
		return
	}
	e.timer.Reset(e.cfg.Timeout)
	e.cancelLookup = h.lookUp(&e.cfg, e.target, func(addrs []netip.Addr, err error) {
		if err != nil {
			e.abort(err)
			return
		}
		// As in package net, a name's IPv4 address comes first.
		slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
		h.whenUnbound(func() { e.bindAny(addrs) })
	})
}

func (e *Endpoint) bindAny(addrs []netip.Addr) {
	if e.closing.Load() {
		return
	}
	var first error
	for _, addr := range addrs {
		err := e.bind(netip.AddrPortFrom(addr, e.target.Port))
		switch {
		case err == nil:
			return
		case errors.Is(err, syscall.EADDRINUSE):
			if !e.withoutFallback(netip.AddrPortFrom(addr, e.target.Port), err) {
				e.abort(address.InUse(e.target.Port, err))
			}
			return
		case first == nil:
			first = err
		}
	}
	e.abort(first)
}
