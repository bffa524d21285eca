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

func (d *device) AllocPD() (verbs.PD, error) {
	if err := d.stack.setUp("AllocPD", nil); err != nil {
		return nil, err
	}
	inner, err := d.inner.AllocPD()
	if err != nil {
		return nil, err
	}
	p := d.stack.provider
	p.count(&p.live.PDs, 1)
	d.pds++
	return &pd{inner, d, p}, nil
}

type pd struct {
	verbs.PD
	device   *device
	provider *Provider
}

func (p *pd) Close() error {
	err := p.PD.Close()
	if err == nil {
		p.device.pds--
	}
	return p.provider.countClose(&p.provider.live.PDs, err)
}

func (p *pd) Register(mem []byte, access verbs.Access, done func(verbs.MR, error)) {
	s := p.device.stack
	if err := s.setUp("Register", nil); err != nil {
		s.host.Defer(func() { done(nil, err) })
		return
	}
	p.PD.Register(mem, access, func(inner verbs.MR, err error) {
		if err != nil {
			done(nil, err)
			return
		}
		p.provider.count(&p.provider.live.Regions, 1)
		done(&region{inner, p.provider}, nil)
	})
}

func (p *pd) AllocWindow() (verbs.Window, error) {
	if err := p.device.offer("AllocWindow", p.device.claims.Capabilities.Windows); err != nil {
		return nil, err
	}
	inner, err := p.PD.AllocWindow()
	if err != nil {
		return nil, err
	}
	p.provider.count(&p.provider.live.Windows, 1)
	return &window{inner, p.provider}, nil
}

func (p *pd) CreateSRQ(cfg verbs.SRQConfig) (verbs.SRQ, error) {
	d := p.device
	if err := d.offer("CreateSRQ", d.claims.Capabilities.SRQ); err != nil {
		return nil, err
	}
	cfg.Depth = min(cfg.Depth, d.claims.Limits.SRQDepth)
	inner, err := p.PD.CreateSRQ(cfg)
	if err != nil {
		return nil, err
	}
	p.provider.count(&p.provider.live.SRQs, 1)
	d.stack.srqs[inner] = &srq{SRQ: inner, stack: d.stack}
	return d.stack.srqs[inner], nil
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
	provider *Provider
}

func (r *region) Close(done func(error)) {
	r.MR.Close(func(err error) { done(r.provider.countClose(&r.provider.live.Regions, err)) })
}

type window struct {
	verbs.Window
	provider *Provider
}

func (w *window) Close() error {
	return w.provider.countClose(&w.provider.live.Windows, w.Window.Close())
}

type address struct {
	verbs.Address
	provider *Provider
}

func (a *address) Close() error {
	return a.provider.countClose(&a.provider.live.Addresses, a.Address.Close())
}

type srq struct {
	verbs.SRQ
	stack  *Stack
	closed bool
}

func (q *srq) PostReceive(requests []verbs.ReceiveRequest) (int, error) {
	if err := q.stack.post("PostReceive", nil); err != nil {
		return 0, err
	}
	if posted := q.stack.script().PostedShared; posted != nil && !posted(requests) {
		return len(requests), nil
	}
	return q.SRQ.PostReceive(requests)
}

func (q *srq) Close() error {
	err := q.SRQ.Close()
	if q.closed = err == nil; q.closed {
		delete(q.stack.srqs, q.SRQ)
	}
	return q.stack.provider.countClose(&q.stack.provider.live.SRQs, err)
}
