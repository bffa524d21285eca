package connect

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

type lookupKey struct {
	resolver *net.Resolver
	host     string
}

// lookup is a query in progress, which everyone who wants that name shares.
type lookup struct {
	waiters []*lookupWaiter
	// wanted counts the waiters that have not withdrawn.
	wanted int
	cancel context.CancelFunc
}

type lookupWaiter struct{ done func([]netip.Addr, error) }

// lookUp calls done on the loop with the host's addresses, which it must not
// modify, unless withdraw is called first.
func (n *Network) lookUp(resolver *net.Resolver, host string, timeout time.Duration, done func([]netip.Addr, error)) (withdraw func()) {
	key, waiter := lookupKey{resolver, host}, &lookupWaiter{done}
	l := n.lookups[key]
	if l == nil {
		l = n.startLookup(key, timeout)
	}
	l.waiters, l.wanted = append(l.waiters, waiter), l.wanted+1
	return func() {
		waiter.done = nil
		if n.lookups[key] != l {
			return
		}
		if l.wanted--; l.wanted == 0 {
			delete(n.lookups, key)
			l.cancel()
		}
	}
}

func (n *Network) startLookup(key lookupKey, timeout time.Duration) *lookup {
	ctx, cancel := context.WithTimeout(n.engine.Lifetime(), timeout)
	l := &lookup{cancel: cancel}
	n.lookups[key] = l
	var (
		addrs []netip.Addr
		err   error
	)
	n.loop.Offload(verbs.LaneLookup, func() { addrs, err = address.Lookup(ctx, key.resolver, key.host) }, func() {
		cancel()
		if n.lookups[key] == l {
			delete(n.lookups, key)
		}
		loop.Each(n.loop, l.waiters, func(w *lookupWaiter) {
			if w.done != nil {
				w.done(addrs, err)
			}
		})
	})
	return l
}
