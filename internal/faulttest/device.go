package faulttest

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type device struct {
	inner verbs.Device
	// self is what the user holds, here and in the other wrappers.
	self  verbs.Device
	stack *Stack
	pds   int
	// claims is what the script made of the device when it was first seen.
	claims verbs.DeviceInfo
}

func (s *Stack) wrapDevice(inner verbs.Device) verbs.Device {
	if inner == nil {
		return nil
	}
	for _, d := range s.devices {
		if d.inner == inner {
			return d.self
		}
	}
	d := &device{inner: inner, stack: s, claims: s.describe(inner.Info())}
	if d.self = d; offers[verbs.AsyncDevice](s, inner) {
		d.self = asyncDevice{d}
	}
	s.devices = append(s.devices, d)
	return d.self
}

func (d *device) Info() verbs.DeviceInfo { return d.stack.describe(d.inner.Info()) }

// offer is setUp for a call that needs a capability.
func (d *device) offer(name string, claimed bool) error {
	if !claimed {
		return fmt.Errorf("%s on %s: %w", name, d.claims.Name, errors.ErrUnsupported)
	}
	return d.stack.setUp(name, nil)
}

func (d *device) AllocPD() (verbs.PD, error) { return now(d.stack, "AllocPD", d.allocPD) }

func (d *device) allocPD(async bool, done func(verbs.PD, error)) {
	s := d.stack
	finish := func(inner verbs.PD, err error) {
		if err != nil {
			done(nil, err)
			return
		}
		s.provider.count(&s.provider.live.PDs, 1)
		d.pds++
		p := &pd{inner, d, s.provider, map[uint32]verbs.Access{}}
		if offers[verbs.AsyncPD](s, inner) {
			done(asyncPD{p}, nil)
		} else {
			done(p, nil)
		}
	}
	if err := s.setUp("AllocPD", nil); err != nil {
		done(nil, err)
	} else if inner, ok := d.inner.(verbs.AsyncDevice); ok && async {
		inner.AllocPDAsync(finish)
	} else {
		finish(d.inner.AllocPD())
	}
}

type pd struct {
	verbs.PD
	device   *device
	provider *Provider
	// rights holds those of the regions, by their local keys.
	rights map[uint32]verbs.Access
}

func (p *pd) wrapper() *pd { return p }

func (p *pd) Close() error { return procedure(p.close).now(p.device.stack, "PD.Close") }

func (p *pd) close(async bool, done func(error)) {
	closeInner(p.PD, async, func(err error) {
		if err == nil {
			p.device.pds--
		}
		done(p.provider.countClose(&p.provider.live.PDs, err))
	})
}

func (p *pd) Register(mem []byte, access verbs.Access, done func(verbs.MR, error)) {
	s, can, memory := p.device.stack, p.device.claims.Capabilities, pinned{bytes: roundUp(len(mem), pageSize)}
	err := p.device.offer("Register", (can.Windows || access&verbs.BindWindows == 0) && (can.Atomics || access&verbs.RemoteAtomic == 0))
	if err == nil {
		err = p.provider.pin(memory)
	}
	if err != nil {
		s.host.Defer(func() { done(nil, err) })
		return
	}
	p.PD.Register(mem, access, func(inner verbs.MR, err error) {
		if err != nil {
			p.provider.unpin(memory)
			done(nil, err)
			return
		}
		p.provider.count(&p.provider.live.Regions, 1)
		p.rights[inner.LocalKey()] = access
		done(&region{inner, p, memory}, nil)
	})
}

func (p *pd) AllocWindow() (verbs.Window, error) {
	return now(p.device.stack, "AllocWindow", p.allocWindow)
}

func (p *pd) allocWindow(async bool, done func(verbs.Window, error)) {
	s := p.device.stack
	finish := func(inner verbs.Window, err error) {
		if err != nil {
			done(nil, err)
			return
		}
		p.provider.count(&p.provider.live.Windows, 1)
		if w := (&window{inner, s}); offers[verbs.AsyncCloser](s, inner) {
			done(asyncWindow{w}, nil)
		} else {
			done(w, nil)
		}
	}
	if err := p.device.offer("AllocWindow", p.device.claims.Capabilities.Windows); err != nil {
		done(nil, err)
	} else if inner, ok := p.PD.(verbs.AsyncPD); ok && async {
		inner.AllocWindowAsync(finish)
	} else {
		finish(p.PD.AllocWindow())
	}
}

func (p *pd) CreateAddress(peer verbs.Peer) (verbs.Address, error) {
	if err := p.device.stack.setUp("CreateAddress", nil); err != nil {
		return nil, err
	}
	inner, err := p.PD.CreateAddress(peer)
	if err != nil {
		return nil, err
	}
	p.provider.count(&p.provider.live.Addresses, 1)
	return &address{inner, p.provider}, nil
}

type region struct {
	verbs.MR
	pd     *pd
	memory pinned
}

func (r *region) Close(done func(error)) {
	p, key := r.pd.provider, r.LocalKey()
	// The key may belong to another region before done runs.
	rights := r.pd.rights[key]
	delete(r.pd.rights, key)
	r.MR.Close(func(err error) {
		if err == nil {
			p.unpin(r.memory)
		} else {
			r.pd.rights[key] = rights
			if p.profile != nil {
				err = p.breach("a region was closed too soon, which an adapter may not notice: %w", err)
			}
		}
		done(p.countClose(&p.live.Regions, err))
	})
}

type window struct {
	verbs.Window
	stack *Stack
}

func (w *window) wrapper() *window { return w }

func (w *window) Close() error { return procedure(w.close).now(w.stack, "Window.Close") }

func (w *window) close(async bool, done func(error)) {
	p := w.stack.provider
	closeInner(w.Window, async, func(err error) { done(p.countClose(&p.live.Windows, err)) })
}

type address struct {
	verbs.Address
	provider *Provider
}

func (a *address) Close() error {
	return a.provider.countClose(&a.provider.live.Addresses, a.Address.Close())
}
