package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
)

// backend is one of a balancer's servers. Choosing it takes no lock of its client.
type backend struct {
	balancer *Balancer
	client   *Client
	// ready, load and status copy the client's connection for new calls, the number of its
	// unfinished ones, and why there is no such connection.
	ready  atomic.Pointer[clientConn]
	load   atomic.Int64
	status atomic.Pointer[status]
	// failures is the recent share of its calls that failed, out of allFailed.
	failures atomic.Int32

	// Client.mu guards these. watched is the connection whose health is being followed.
	watched      *clientConn
	stopWatching context.CancelFunc
	unhealthy    error
}

// listedAddr is an address, with the host that it was listed as.
type listedAddr struct {
	host string
	addr netip.AddrPort
}

// readiness is what a call can expect of a server that is not ready, best first.
type readiness uint8

const (
	// connecting means that an attempt is worth waiting for.
	connecting readiness = iota
	retrying
	// failed means that waiting is unlikely to help.
	failed
	readinessLevels
)

type status struct {
	readiness readiness
	why       error
}

func (b *Balancer) newBackend(at listedAddr) *backend {
	each, cfg := &backend{balancer: b}, b.cfg.Client
	if cfg.Conn.TLS != nil && cfg.Conn.TLS.ServerName == "" {
		// The certificate is for the host on the list, and not for its address.
		cfg.Conn.TLS = cfg.Conn.TLS.Clone()
		cfg.Conn.TLS.ServerName = at.host
	}
	// A failure ends the client, and so shows in its readiness.
	_ = newClient(b.reactor, at.addr.String(), cfg, each).connect()
	return each
}

// usable returns the connection that takes calls now, if there is one and it is not in a break.
func (b *backend) usable() *clientConn {
	cc := b.ready.Load()
	if cc != nil && cc.resumable && cc.conn.State() != fsm.Established {
		return nil
	}
	return cc
}

// changedLocked runs under the client's lock.
func (b *backend) changedLocked() {
	c := b.client
	cc := c.ready
	if c.draining {
		cc = nil
	}
	b.watchHealthLocked(cc)
	if b.unhealthy != nil {
		cc = nil
	}
	now := b.statusLocked()
	b.status.Store(&now)
	lost := b.ready.Swap(cc) != nil && cc == nil
	if lost || c.ready == nil && c.dialError != nil && c.ended == nil {
		// A server that is not there is the first sign that its name has changed.
		b.balancer.servers.refreshSoon()
	}
	b.balancer.announce()
}

func (b *backend) statusLocked() status {
	c := b.client
	switch {
	case c.ended != nil:
		return status{failed, c.ended}
	case c.draining:
		return status{failed, errors.New("the reactor is being drained")}
	case errors.Is(b.unhealthy, errUnchecked):
		return status{connecting, fmt.Errorf("%s: %w", c.addr, b.unhealthy)}
	case b.unhealthy != nil:
		return status{retrying, fmt.Errorf("%s is not healthy: %w", c.addr, b.unhealthy)}
	case c.ready != nil:
		return status{connecting, errors.New("the connection to " + c.addr + " is broken")}
	case c.hurrying, !c.failing && c.dialError == nil:
		return status{connecting, c.whyNotReadyLocked()}
	case errors.Is(c.dialError, conn.ErrTLS), c.cfg.Conn.NoRetry:
		return status{failed, c.whyNotReadyLocked()}
	}
	return status{retrying, c.whyNotReadyLocked()}
}

var errUnchecked = errors.New("its health is not known yet")

// watchHealthLocked has the application follow the connection that would take calls, which may be nil.
func (b *backend) watchHealthLocked(cc *clientConn) {
	c, watch := b.client, b.balancer.cfg.Health
	if watch == nil || cc == b.watched {
		return
	}
	if b.watched != nil {
		b.stopWatching()
	}
	b.watched, b.unhealthy = cc, nil
	if cc == nil {
		return
	}
	var ctx context.Context
	ctx, b.stopWatching = context.WithCancel(context.Background())
	b.unhealthy = errUnchecked
	report := func(unhealthy error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if b.watched == cc {
			b.unhealthy = unhealthy
			b.changedLocked()
		}
	}
	c.pending.Go(func() {
		c.host.Loop().GuardOffLoop("a balancer's Health", func() { watch(ctx, c, report) }, report)
	})
}

const (
	allFailed = 1 << 16
	// failureMemory is about how many calls the share of failures is taken over.
	failureMemory = 8
)

// record counts a call's result for or against the server, unless its caller was the cause.
func (b *backend) record(err error) {
	old, target := b.failures.Load(), int32(allFailed)
	switch {
	case err == nil && old < failureMemory:
		return
	case err == nil:
		target = 0
	case errors.Is(err, context.Canceled), errors.Is(err, conn.ErrInvalid), errors.Is(err, conn.ErrMessageSize), errors.Is(err, ErrNotReady), errors.Is(err, net.ErrClosed):
		// A lost connection takes the server out by itself.
		return
	}
	// Of two results that race, one may go uncounted.
	b.failures.Store(old + (target-old)/failureMemory)
}
