package connect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// CMEvent implements device.Owner, on the loop.
func (ln *Listener) CMEvent(ev verbs.Event) {
	switch ev.Kind {
	case verbs.EventConnectRequest:
		if !ln.tookOffer(ev) {
			ln.requested(ev, ln.provider())
		}
	case verbs.EventConnectError:
		ln.noteInvalid(ev.Err())
	case verbs.EventUnreachable:
		if errors.Is(ev.Cause, syscall.EACCES) {
			ln.network.loop.Logger().Error("listener closed, because no client can reach it", "addr", ln.addr, "error", ev.Err())
			ln.Close()
		}
	case verbs.EventDeviceRemoval, verbs.EventAddrChange:
		ln.network.loop.Logger().Warn("listener lost its address, and will try to get it back", "addr", ln.addr, "event", ev.Kind)
		ln.unbind()
		ln.redial.Reset()
		ln.rebindLater()
	default:
	}
}

// provider returns the only one, or the fallback.
func (ln *Listener) provider() *device.Provider {
	all := ln.network.engine.Hub().Providers()
	return all[len(all)-1]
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
		ln.bind(ln.addr, func(err error) {
			if err != nil {
				ln.rebindLater()
			}
		})
	})
	ln.rescan = n.loop.NewTimer(func() { ln.scan(func(error) {}) })
	ln.element = n.engine.Join(ln)
	if len(ln.targets) > 0 {
		ln.joinSpread()
	}
	finish := func(err error) {
		if err == nil {
			err = ln.listenPlain()
		}
		ln.started = true
		if err != nil {
			ln.Close()
		}
		n.loop.Schedule(loop.Poll, func() { done(err) })
	}
	find := func() {
		switch {
		case ln.element == nil:
			finish(loop.ErrClosed)
		case target.IP.IsValid():
			ln.bindAll([]netip.Addr{target.IP}, target.Port, portTries, finish)
		case target.Host == "":
			ln.bindAll([]netip.Addr{netip.IPv6Unspecified(), netip.IPv4Unspecified()}, target.Port, portTries, finish)
		default:
			ln.lookUpAndBind(target, finish)
		}
	}
	// Close does not wait, so the port asked for may be one that is on its way back.
	if n.unbinding > 0 {
		n.afterUnbind = append(n.afterUnbind, find)
		return
	}
	find()
}

func (ln *Listener) lookUpAndBind(target address.Target, done func(error)) {
	var deadline verbs.Timer
	withdraw := ln.network.lookUp(query{ln.cfg.Resolver, "ip", target.Host}, func(addrs []netip.Addr, err error) {
		deadline.Stop()
		if err != nil {
			done(err)
			return
		}
		// As in package net, a name's IPv4 address comes first.
		addrs = slices.SortedStableFunc(slices.Values(addrs), func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
		ln.bindAll(addrs, target.Port, portTries, done)
	})
	deadline = ln.network.loop.NewTimer(func() {
		withdraw()
		done(&net.DNSError{UnwrapErr: context.DeadlineExceeded, Err: "i/o timeout", Name: target.Host, IsTimeout: true, IsTemporary: true})
	})
	deadline.Reset(ln.cfg.HandshakeTimeout)
}

// portTries is how many free ports are tried, to find one that is so on both providers.
const portTries = 16

// bindAll takes one port on every provider.
func (ln *Listener) bindAll(addrs []netip.Addr, port uint16, tries int, done func(error)) {
	scanned := func(taken error) {
		switch {
		case taken == nil:
			for _, b := range ln.bindings {
				b.warn()
			}
			done(nil)
		case port != 0 || tries == 1:
			done(address.InUse(port, taken))
		default:
			ln.closeBindings()
			ln.unbind()
			ln.bindAll(addrs, port, tries-1, done)
		}
	}
	ln.bindAny(addrs, port, nil, func(err error) {
		switch {
		case ln.network.preferred() == nil:
			done(err)
		case err == nil:
			ln.scan(scanned)
		case errors.Is(err, syscall.EADDRINUSE) && port != 0:
			ln.scan(func(taken error) { done(ln.doWithoutFallback(err, taken)) })
		default:
			done(err)
		}
	})
}

// doWithoutFallback lets a listener whose TCP port is in use go on, if it has its RDMA port.
func (ln *Listener) doWithoutFallback(inUse, takenOnRDMA error) error {
	if takenOnRDMA != nil || !ln.onPreferred() {
		return inUse
	}
	ln.network.loop.Logger().Warn("listener takes only RDMA clients until its TCP port is free", "addr", ln.addr, "error", inUse)
	ln.rebindLater()
	return nil
}

// bindAny takes the first address that it can. First is why an earlier one failed.
func (ln *Listener) bindAny(addrs []netip.Addr, port uint16, first error, done func(error)) {
	switch {
	case ln.stopped:
		done(cause.ErrClosed)
	case len(addrs) == 0:
		done(first)
	default:
		ln.bind(netip.AddrPortFrom(addrs[0], port), func(err error) {
			switch {
			case err == nil:
				done(nil)
				return
			case errors.Is(err, syscall.EADDRINUSE):
				ln.setAddr(netip.AddrPortFrom(addrs[0], port))
				done(address.InUse(port, err))
				return
			case errors.Is(err, syscall.EADDRNOTAVAIL), errors.Is(err, syscall.ENODEV):
				err = fmt.Errorf("%w; use an address of one of this provider's devices, or none", err)
			}
			ln.bindAny(addrs[1:], port, cmp.Or(first, err), done)
		})
	}
}

func (ln *Listener) boundID(p *device.Provider, owner device.Owner, addr netip.AddrPort) (verbs.ID, error) {
	id, err := p.NewID(verbs.Reliable, owner)
	if err != nil {
		return nil, err
	}
	err = id.SetOptions(ln.cfg.Options)
	if err == nil {
		err = id.Bind(addr)
	}
	if err != nil {
		ln.release(id)
		return nil, err
	}
	return id, nil
}

// listen starts the ID in a field, which it clears on failure. Whoever takes the ID
// away meanwhile decides what follows, so that is no failure.
func (ln *Listener) listen(field *verbs.ID, done func(error)) {
	id := *field
	// A short backlog would drop silently what we can refuse with a reason.
	id.Listen(max(ln.cfg.MaxHandshakes, 1024), func(err error) {
		if *field != id {
			err = nil
		} else if err != nil {
			*field = nil
			ln.release(id)
		}
		done(err)
	})
}

func (ln *Listener) bind(addr netip.AddrPort, done func(error)) {
	var err error
	ln.id, err = ln.boundID(ln.provider(), ln, addr)
	if err != nil {
		done(err)
		return
	}
	ln.setAddr(netip.AddrPortFrom(addr.Addr(), ln.id.Path().Local.Port()))
	ln.sharePort(ln.id)
	ln.listen(&ln.id, done)
}

func (ln *Listener) setAddr(addr netip.AddrPort) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.addr = addr
}

func (ln *Listener) unbind() {
	id := ln.id
	if id != nil {
		ln.id = nil
		ln.release(id)
	}
}

// release closes an ID that may hold the port.
func (ln *Listener) release(id verbs.ID) {
	n := ln.network
	ln.unbinds++
	n.unbinding++
	n.engine.Hub().CloseID(id, func() {
		ln.unbinds--
		ln.finishIfUnbound()
		n.unbinding--
		if n.unbinding == 0 {
			waiting := n.afterUnbind
			n.afterUnbind = nil
			loop.Each(n.loop, waiting, func(proceed func()) { proceed() })
		}
	})
}

func (ln *Listener) stop() {
	ln.stopped = true
	ln.stopPlain()
	ln.closeOffers()
	ln.rebind.Stop()
	ln.rescan.Stop()
	if ln.races.timer != nil {
		ln.races.timer.Stop()
	}
	ln.closeBindings()
	ln.unbind()
	ln.finishIfUnbound()
}

func (ln *Listener) finishIfUnbound() {
	if !ln.stopped || ln.unbinds > 0 {
		return
	}
	close(ln.done)
	ln.checkShutdown()
	ln.network.engine.Leave(ln.element)
}
