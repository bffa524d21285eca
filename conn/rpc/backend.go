package rpc

import (
	"net/netip"
	"sync/atomic"
)

// backend is one of a balancer's servers. Choosing it takes no lock of its client.
type backend struct {
	balancer *Balancer
	client   *Client
	// ready and load copy the client's link for new calls and its unfinished ones.
	ready atomic.Pointer[link]
	load  atomic.Int64
}

// endpoint is an address, with the host that it was listed as.
type endpoint struct {
	host string
	addr netip.AddrPort
}

// outlook is what a call can expect of a server that is not ready, best first.
type outlook uint8

const (
	// connecting means that no attempt has failed yet.
	connecting outlook = iota
	retrying
	// failed means that nothing is tried until the next refresh.
	failed
)

func (b *Balancer) newBackend(at endpoint) *backend {
	each := &backend{balancer: b}
	each.client = newClient(b.reactor, at.addr.String(), b.cfg.Client, each)
	// A failure ends the client, and so shows in its outlook.
	_ = each.client.connect()
	return each
}

// usable returns the link that takes calls now, if there is one.
func (b *backend) usable() *link { return b.ready.Load() }

// changedLocked runs under the client's lock.
func (b *backend) changedLocked(c *Client) {
	l := c.ready
	if c.draining {
		l = nil
	}
	if b.ready.Swap(l) != nil && l == nil {
		// A server that has gone is the first sign that its name has changed.
		b.balancer.servers.refreshSoon()
	}
	b.balancer.announce()
}

// outlook also tells why the server is not ready.
func (b *backend) outlook() (outlook, string) {
	c := b.client
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ended != nil:
		return failed, c.ended.Error()
	case c.draining:
		return failed, "the reactor is being drained"
	case c.ready != nil:
		return connecting, "the connection to " + c.addr + " is broken"
	case c.failing, c.dialling != nil && c.dialling.LastDialError() != nil:
		return retrying, c.whyNotReadyLocked()
	}
	return connecting, c.whyNotReadyLocked()
}
