package connect

import (
	"context"
	"net"
	"net/netip"
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// query is what a lookup asks. Its family is "ip", "ip4" or "ip6".
type query struct {
	resolver     *net.Resolver
	family, host string
}

// lookup is a query in progress, which everyone who wants that name shares. It has
// no deadline: each waiter keeps its own, and the last to withdraw cancels it.
type lookup struct {
	waiters []*lookupWaiter
	// wanted counts the waiters that have not withdrawn.
	wanted int
	cancel context.CancelFunc
}

type lookupWaiter struct{ done func([]netip.Addr, error) }

// LookUp calls done on the loop with the host's addresses of both families, unless withdraw
// is called first. The caller keeps the deadline.
func (n *Network) LookUp(resolver *net.Resolver, host string, done func([]netip.Addr, error)) (withdraw func()) {
	return n.lookUp(query{resolver, "ip", host}, func(addrs []netip.Addr, err error) { done(slices.Clone(addrs), err) })
}

// lookUp calls done on the loop with the host's addresses, which it must not
// modify, unless withdraw is called first.
func (n *Network) lookUp(q query, done func([]netip.Addr, error)) (withdraw func()) {
	l, waiter := n.lookups[q], &lookupWaiter{done}
	if l == nil {
		l = n.startLookup(q)
	}
	l.waiters, l.wanted = append(l.waiters, waiter), l.wanted+1
	return func() {
		waiter.done = nil
		if n.lookups[q] != l {
			return
		}
		l.wanted--
		if l.wanted == 0 {
			delete(n.lookups, q)
			l.cancel()
		}
	}
}

func (n *Network) startLookup(q query) *lookup {
	ctx, cancel := context.WithCancel(n.engine.Lifetime())
	l := &lookup{cancel: cancel}
	n.lookups[q] = l
	var (
		addrs []netip.Addr
		err   error
	)
	n.loop.Offload(loop.LaneResolver, func() { addrs, err = address.Lookup(ctx, q.resolver, q.family, q.host) }, func() {
		cancel()
		if n.lookups[q] == l {
			delete(n.lookups, q)
		}
		loop.Each(n.loop, l.waiters, func(w *lookupWaiter) {
			if w.done != nil {
				w.done(addrs, err)
			}
		})
	})
	return l
}
