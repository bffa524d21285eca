package conn

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/retry"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// listenerMember is a listener as its reactor and its ID see it.
type listenerMember struct{ ln *Listener }

func (m listenerMember) Evict() { _ = m.ln.Close() }

func (m listenerMember) CMEvent(ev verbs.Event) {
	switch ln := m.ln; ev.Kind {
	case verbs.EventConnectRequest:
		ln.requested(ev)
	case verbs.EventDeviceRemoval, verbs.EventAddrChange:
		ln.home.loop.Logger().Warn("listener lost its address, and will try to get it back", "addr", ln.addr, "event", ev.Kind)
		ln.unbind()
		ln.delays = retry.Redial(ln.home.loop.Random())
		ln.rebind.Reset(ln.delays.NextBackOff())
	default:
	}
}

func (ln *Listener) start(target address.Target, done func(*Listener, error)) {
	h := ln.home
	ln.rebind = h.loop.NewTimer(func() {
		if ln.bind(ln.addr) != nil {
			ln.rebind.Reset(ln.delays.NextBackOff())
		}
	})
	ln.place = h.Join(listenerMember{ln})
	bindTo := func(addrs []netip.Addr, err error) {
		if err == nil {
			err = ln.bindAny(addrs, target.Port)
		}
		defer h.loop.Yield()
		defer ln.survivePanic()
		if err != nil {
			_ = ln.Close()
			done(nil, fmt.Errorf("listen %s: %w", target, err))
			return
		}
		done(ln, nil)
	}
	find := func() {
		switch {
		case ln.place == nil:
			bindTo(nil, reactor.ErrClosed)
		case target.IP.IsValid():
			bindTo([]netip.Addr{target.IP}, nil)
		case target.Host == "":
			bindTo([]netip.Addr{netip.IPv6Unspecified(), netip.IPv4Unspecified()}, nil)
		default:
			h.lookUp(ln.cfg.Resolver, target.Host, ln.cfg.HandshakeTimeout, func(addrs []netip.Addr, err error) {
				// As in package net, a name's IPv4 address comes first.
				bindTo(slices.SortedStableFunc(slices.Values(addrs), func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() }), err)
			})
		}
	}
	// Close does not wait, so the port asked for may be one that is on its way back.
	if h.unbinding > 0 {
		h.afterUnbind = append(h.afterUnbind, find)
		return
	}
	find()
}

func (ln *Listener) bindAny(addrs []netip.Addr, port uint16) error {
	if ln.stopped {
		return ErrClosed
	}
	var first error
	for _, addr := range addrs {
		switch err := ln.bind(netip.AddrPortFrom(addr, port)); {
		case err == nil:
			return nil
		case errors.Is(err, syscall.EADDRINUSE):
			return address.InUse(port, err)
		case first != nil:
		case errors.Is(err, syscall.EADDRNOTAVAIL), errors.Is(err, syscall.ENODEV):
			first = fmt.Errorf("%w; use an address of one of this provider's devices, or none", err)
		default:
			first = err
		}
	}
	return first
}

func (ln *Listener) bind(addr netip.AddrPort) error {
	id, err := ln.home.Hub().NewID(verbs.Reliable, listenerMember{ln})
	if err != nil {
		return err
	}
	ln.id = id
	if err = id.SetOptions(ln.cfg.idOptions()); err == nil {
		err = id.Bind(addr)
	}
	if err == nil {
		// A short backlog would drop silently what we can refuse with a reason.
		err = id.Listen(max(ln.cfg.MaxHandshakes, 1024))
	}
	if err != nil {
		ln.unbind()
		return err
	}
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.addr = netip.AddrPortFrom(addr.Addr(), id.Path().Local.Port())
	return nil
}

func (ln *Listener) unbind() {
	h, id := ln.home, ln.id
	if id == nil {
		return
	}
	ln.id = nil
	ln.unbinds++
	h.unbinding++
	h.Hub().CloseID(id, func() {
		ln.unbinds--
		ln.finishIfUnbound()
		if h.unbinding--; h.unbinding == 0 {
			waiting := h.afterUnbind
			h.afterUnbind = nil
			for _, proceed := range waiting {
				proceed()
			}
		}
	})
}

func (ln *Listener) stop() {
	ln.stopped = true
	ln.rebind.Stop()
	ln.unbind()
	ln.finishIfUnbound()
}

func (ln *Listener) finishIfUnbound() {
	if !ln.stopped || ln.unbinds > 0 {
		return
	}
	close(ln.done)
	ln.checkDrained()
	if ln.place != nil {
		ln.home.Leave(ln.place)
	}
}

func (ln *Listener) survivePanic() {
	if value := recover(); value != nil {
		ln.home.loop.Logger().Error("a listener's callback panicked", "panic", value, "stack", string(debug.Stack()))
	}
}
