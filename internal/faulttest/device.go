package faulttest

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type device struct {
	inner verbs.Device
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
			return d
		}
	}
	d := &device{inner: inner, stack: s, claims: s.describe(inner.Info())}
	s.devices = append(s.devices, d)
	return d
}

func (d *device) Info() verbs.DeviceInfo { return d.stack.describe(d.inner.Info()) }

// offer is setUp for a call that needs a capability.
func (d *device) offer(name string, claimed bool) error {
	if !claimed {
		return fmt.Errorf("%s on %s: %w", name, d.claims.Name, errors.ErrUnsupported)
	}
	return d.stack.setUp(name, nil)
}

func (d *device) AllocPD(result func(verbs.PD, error)) { slowly(d.stack, d.allocPD, result) }

func (d *device) allocPD(result func(verbs.PD, error)) {
	s := d.stack
	err := s.setUp("AllocPD", nil)
	if err != nil {
		result(nil, err)
		return
	}
	d.inner.AllocPD(func(inner verbs.PD, err error) {
		if err != nil {
			result(nil, err)
			return
		}
		s.provider.count(&s.provider.live.PDs, 1)
		d.pds++
		result(&pd{inner, d, s.provider, map[uint32]verbs.Access{}}, nil)
	})
}

type pd struct {
	verbs.PD
	device   *device
	provider *Provider
	// rights holds those of the regions, by their local keys.
	rights map[uint32]verbs.Access
}

func (p *pd) Close(result func(error)) { p.device.stack.slowly(p.close, result) }

func (p *pd) close(done func(error)) {
	p.PD.Close(func(err error) {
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
	registered := s.script().Registered
	if registered != nil {
		registered(mem, access)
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

func (p *pd) AllocWindow(result func(verbs.Window, error)) {
	slowly(p.device.stack, p.allocWindow, result)
}

func (p *pd) allocWindow(result func(verbs.Window, error)) {
	err := p.device.offer("AllocWindow", p.device.claims.Capabilities.Windows)
	if err != nil {
		result(nil, err)
		return
	}
	p.PD.AllocWindow(func(inner verbs.Window, err error) {
		if err != nil {
			result(nil, err)
			return
		}
		p.provider.count(&p.provider.live.Windows, 1)
		result(&window{inner, p.device.stack}, nil)
	})
}

func (p *pd) CreateAddress(peer verbs.Peer, result func(verbs.Address, error)) {
	err := p.device.stack.setUp("CreateAddress", nil)
	if err != nil {
		result(nil, err)
		return
	}
	p.PD.CreateAddress(peer, func(inner verbs.Address, err error) {
		if err != nil {
			result(nil, err)
			return
		}
		p.provider.count(&p.provider.live.Addresses, 1)
		result(&address{inner, p.provider}, nil)
	})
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

func (w *window) Close(result func(error)) { w.stack.slowly(w.close, result) }

func (w *window) close(done func(error)) {
	p := w.stack.provider
	w.Window.Close(func(err error) { done(p.countClose(&p.live.Windows, err)) })
}

type address struct {
	verbs.Address
	provider *Provider
}

func (a *address) Close() error {
	return a.provider.countClose(&a.provider.live.Addresses, a.Address.Close())
}
