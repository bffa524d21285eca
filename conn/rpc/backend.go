package rpc

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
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
	// failed means that waiting is unlikely to help.
	failed
)

func (b *Balancer) newBackend(at endpoint) *backend {
	each, cfg := &backend{balancer: b}, b.cfg.Client
	if cfg.Conn.TLS != nil && cfg.Conn.TLS.ServerName == "" {
		// The certificate is for the host on the list, and not for its address.
		cfg.Conn.TLS = cfg.Conn.TLS.Clone()
		cfg.Conn.TLS.ServerName = at.host
	}
	each.client = newClient(b.reactor, at.addr.String(), cfg, each)
	// A failure ends the client, and so shows in its outlook.
	_ = each.client.connect()
	return each
}

// usable returns the link that takes calls now, if there is one and it is not in a break.
func (b *backend) usable() *link {
	l := b.ready.Load()
	if l != nil && l.resumable && l.out.conn.State() != fsm.Established {
		return nil
	}
	return l
}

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

// outlook also tells why the server is not ready. That is text alone, as in the errors of
// a client, unless the cause is TLS.
func (b *backend) outlook() (outlook, error) {
	c := b.client
	c.mu.Lock()
	defer c.mu.Unlock()
	var lastAttempt error
	if c.dialling != nil {
		lastAttempt = c.dialling.LastDialError()
	}
	switch {
	case errors.Is(c.ended, conn.ErrTLS):
		return failed, c.ended
	case c.ended != nil:
		return failed, errors.New(c.ended.Error())
	case c.draining:
		return failed, errors.New("the reactor is being drained")
	case c.ready != nil:
		return connecting, errors.New("the connection to " + c.addr + " is broken")
	case errors.Is(lastAttempt, conn.ErrTLS):
		return failed, fmt.Errorf("connecting to %s: %w", c.addr, lastAttempt)
	case c.failing, lastAttempt != nil:
		return retrying, errors.New(c.whyNotReadyLocked())
	}
	return connecting, errors.New(c.whyNotReadyLocked())
}
