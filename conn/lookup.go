package conn

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/verbs"
)

type lookupKey struct {
	resolver *net.Resolver
	host     string
}

// lookup is a query in progress, which everyone who wants that name shares.
type lookup struct {
	waiters []*lookupWaiter
	cancel  context.CancelFunc
}

type lookupWaiter struct{ done func([]netip.Addr, error) }

// lookUp calls done on the loop with the host's addresses, which it must not
// modify, unless withdraw is called first.
func (h *home) lookUp(resolver *net.Resolver, host string, timeout time.Duration, done func([]netip.Addr, error)) (withdraw func()) {
	key, waiter := lookupKey{resolver, host}, &lookupWaiter{done}
	l := h.lookups[key]
	if l == nil {
		l = h.startLookup(key, timeout)
	}
	l.waiters = append(l.waiters, waiter)
	return func() {
		waiter.done = nil
		if h.lookups[key] != l {
			return
		}
		if l.waiters = slices.DeleteFunc(l.waiters, func(w *lookupWaiter) bool { return w == waiter }); len(l.waiters) == 0 {
			delete(h.lookups, key)
			l.cancel()
		}
	}
}

func (h *home) startLookup(key lookupKey, timeout time.Duration) *lookup {
	ctx, cancel := context.WithTimeout(h.Lifetime(), timeout)
	l := &lookup{cancel: cancel}
	h.lookups[key] = l
	var (
		addrs []netip.Addr
		err   error
	)
	h.loop.Offload(verbs.LaneLookup, func() { addrs, err = address.Lookup(ctx, key.resolver, key.host) }, func() {
		cancel()
		if h.lookups[key] == l {
			delete(h.lookups, key)
		}
		for _, w := range l.waiters {
			if w.done != nil {
				w.done(addrs, err)
			}
		}
	})
	return l
}
