package connect

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// A listener on two providers takes its port on the fallback first, and then on each
// address of the preferred provider's devices. A wildcard would not do there: siw
// needs the TCP port, and the kernel fails the whole wildcard, or drops a siw device
// that comes later, when that is taken. The fallback serves siw's clients instead.

// scanPeriod is how long a new device or address may go unnoticed.
const scanPeriod = time.Second

// binding is the listener on one address of one device.
type binding struct {
	listener *Listener
	device   string
	addr     netip.Addr
	// id is nil if binding failed, for the reason err.
	id  verbs.ID
	err error
	// covered means that the device shares the fallback's port.
	covered bool
}

// preferred returns the provider that has a fallback, or nil.
func (n *Network) preferred() *device.Provider {
	all := n.engine.Hub().Providers()
	if len(all) > 1 {
		return all[0]
	}
	return nil
}

// CMEvent implements device.Owner.
func (b *binding) CMEvent(ev verbs.Event) {
	ln := b.listener
	switch ev.Kind {
	case verbs.EventConnectRequest:
		ln.requested(ev, ln.network.preferred())
	case verbs.EventConnectError:
		ln.noteInvalid(ev.Err())
	case verbs.EventDeviceRemoval, verbs.EventAddrChange:
		ln.network.loop.Logger().Warn("listener lost a device, and will try to get it back", "addr", ln.addr, "device", b.device, "event", ev.Kind)
		b.close()
	case verbs.EventUnreachable:
		if errors.Is(ev.Cause, syscall.EACCES) {
			ln.network.loop.Logger().Error("listener takes no more RDMA clients", "addr", ln.addr, "device", b.device, "error", ev.Err())
			b.close()
		}
	default:
	}
}

func (b *binding) close() {
	id := b.id
	if id != nil {
		b.id = nil
		b.listener.release(id)
	}
}

// scan brings the bindings up to date with the devices. Done gets an error if another
// listener has the port on one of them.
func (ln *Listener) scan(done func(error)) {
	ln.network.preferred().ListDevices(func(devices []verbs.DeviceInfo, err error) {
		if ln.stopped {
			done(nil)
			return
		}
		ln.rescan.Reset(scanPeriod)
		if err != nil {
			done(nil)
			return
		}
		wanted := ln.wantedBindings(devices)
		for _, old := range ln.bindings {
			i := slices.IndexFunc(wanted, old.same)
			if i >= 0 {
				wanted[i] = old
			} else {
				old.close()
			}
		}
		ln.bindings = wanted
		ln.bindEach(wanted, nil, done)
	})
}

// bindEach leaves alone those that have been bound, or dropped, by the time of their turn.
func (ln *Listener) bindEach(rest []*binding, taken error, done func(error)) {
	i := slices.IndexFunc(rest, func(b *binding) bool { return b.id == nil && !b.covered && slices.Contains(ln.bindings, b) })
	if i < 0 {
		done(taken)
		return
	}
	rest[i].bind(func(err error) {
		if errors.Is(err, syscall.EADDRINUSE) {
			taken = err
		}
		ln.bindEach(rest[i+1:], taken, done)
	})
}

func (b *binding) same(other *binding) bool { return b.device == other.device && b.addr == other.addr }

// wantedBindings takes a loopback address for every address of its family, because
// that is where a device sends such a dial. Requests from elsewhere are refused.
func (ln *Listener) wantedBindings(devices []verbs.DeviceInfo) (all []*binding) {
	own := ln.addr.Addr()
	for _, d := range devices {
		for _, port := range d.Ports {
			for _, addr := range port.Addrs {
				spanned := own == netip.IPv6Unspecified() || (own.IsUnspecified() || own.IsLoopback()) && own.Is4() == addr.Is4()
				// Devices on one interface share its address, and so one binding.
				repeated := slices.ContainsFunc(all, func(b *binding) bool { return b.addr == addr })
				if d.Unusable == "" && !repeated && (spanned || addr == own) {
					all = append(all, &binding{listener: ln, device: d.Name, addr: addr})
				}
			}
		}
	}
	return all
}

func (b *binding) bind(done func(error)) {
	ln := b.listener
	finish := func(err error) {
		first := b.err == nil
		b.err = err
		if first && ln.started {
			b.warn()
		}
		done(err)
	}
	var err error
	b.id, err = ln.boundID(ln.network.preferred(), b, netip.AddrPortFrom(b.addr, ln.addr.Port()))
	if err != nil {
		finish(err)
		return
	}
	ln.listen(&b.id, func(err error) {
		b.covered = errors.Is(err, syscall.EADDRINUSE)
		if b.covered {
			err = nil
		}
		finish(err)
	})
}

// warn is silent on link-local addresses, which every interface has and few devices serve.
func (b *binding) warn() {
	ln := b.listener
	if b.err != nil && !b.addr.IsLinkLocalUnicast() {
		ln.network.loop.Logger().Warn("listener cannot use a device, and will keep trying", "addr", ln.addr, "device", b.device, "error", b.err)
	}
}

func (ln *Listener) closeBindings() {
	for _, b := range ln.bindings {
		b.close()
	}
	ln.bindings = nil
}

func (ln *Listener) onPreferred() bool {
	return slices.ContainsFunc(ln.bindings, func(b *binding) bool { return b.id != nil })
}

// providers names those on which the listener has its port, if it has two.
func (ln *Listener) providers() string {
	var names []string
	all := ln.network.engine.Hub().Providers()
	if ln.onPreferred() {
		names = append(names, all[0].Name)
	}
	if ln.id != nil && len(all) > 1 {
		names = append(names, all[1].Name)
	}
	return strings.Join(names, ", ")
}
