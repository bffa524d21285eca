package connect

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// CMEvent implements device.Owner, on the loop.
func (ln *Listener) CMEvent(ev verbs.Event) {
	switch ev.Kind {
	case verbs.EventConnectRequest:
		ln.requested(ev)
	case verbs.EventConnectError:
		ln.noteInvalid(ev.Err())
	case verbs.EventUnreachable:
		ln.network.loop.Logger().Error("listener closed, because no client can reach it", "addr", ln.addr, "error", ev.Err())
		ln.Close()
	case verbs.EventDeviceRemoval, verbs.EventAddrChange:
		ln.network.loop.Logger().Warn("listener lost its address, and will try to get it back", "addr", ln.addr, "event", ev.Kind)
		ln.unbind()
		ln.redial.Reset()
		ln.rebindLater()
	default:
	}
}

func (ln *Listener) rebindLater() {
	// The default schedule never stops.
	delay, _ := ln.redial.Next()
	ln.rebind.Reset(delay)
}

// Start takes the port, on the loop. Done runs as a job of its own.
func (ln *Listener) Start(target address.Target, done func(error)) {
	n := ln.network
	ln.rebind = n.loop.NewTimer(func() {
		if ln.bind(ln.addr) != nil {
			ln.rebindLater()
		}
	})
	ln.place = n.engine.Join(ln)
	bindTo := func(addrs []netip.Addr, err error) {
		if err == nil {
			err = ln.bindAny(addrs, target.Port)
		}
		if err != nil {
			ln.Close()
		}
		n.loop.Schedule(loop.Poll, func() { done(err) })
	}
	find := func() {
		switch {
		case ln.place == nil:
			bindTo(nil, loop.ErrClosed)
		case target.IP.IsValid():
			bindTo([]netip.Addr{target.IP}, nil)
		case target.Host == "":
			bindTo([]netip.Addr{netip.IPv6Unspecified(), netip.IPv4Unspecified()}, nil)
		default:
			n.lookUp(ln.cfg.Resolver, target.Host, ln.cfg.HandshakeTimeout, func(addrs []netip.Addr, err error) {
				// As in package net, a name's IPv4 address comes first.
				bindTo(slices.SortedStableFunc(slices.Values(addrs), func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() }), err)
			})
		}
	}
	// Close does not wait, so the port asked for may be one that is on its way back.
	if n.unbinding > 0 {
		n.afterUnbind = append(n.afterUnbind, find)
		return
	}
	find()
}

func (ln *Listener) bindAny(addrs []netip.Addr, port uint16) error {
	if ln.stopped {
		return cause.ErrClosed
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
	id, err := ln.network.engine.Hub().NewID(verbs.Reliable, ln)
	if err != nil {
		return err
	}
	ln.id = id
	if err = id.SetOptions(ln.cfg.Options); err == nil {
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
	n, id := ln.network, ln.id
	if id == nil {
		return
	}
	ln.id = nil
	ln.unbinds++
	n.unbinding++
	n.engine.Hub().CloseID(id, func() {
		ln.unbinds--
		ln.finishIfUnbound()
		if n.unbinding--; n.unbinding == 0 {
			waiting := n.afterUnbind
			n.afterUnbind = nil
			loop.Each(n.loop, waiting, func(proceed func()) { proceed() })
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
	ln.checkShutdown()
	if ln.place != nil {
		ln.network.engine.Leave(ln.place)
	}
}
