package device

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/internal/pairing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Bounds of the time between attempts to open a provider that has a fallback.
const (
	reopenPeriod  = time.Second
	slowestReopen = time.Minute
)

// Provider is one of a hub's providers.
type Provider struct {
	Name string
	// Index is its place among the hub's providers.
	Index int
	// Paired marks the preferred provider where it pairs, which is not among them.
	Paired bool
	// Err is why it is not open. Only a provider that has a fallback can be so.
	Err error

	hub   *Hub
	stack verbs.Stack
}

// Providers returns one provider, or the preferred one and then its fallback.
func (h *Hub) Providers() []*Provider { return h.providers }

func (h *Hub) openProviders(first verbs.Provider) error {
	if h.cfg.Fallback == nil {
		return h.addProvider(first).open(first)
	}
	preferred := h.addProvider(first)
	err := h.addProvider(h.cfg.Fallback).open(h.cfg.Fallback)
	if err != nil {
		return err
	}
	if preferred.open(first) != nil {
		h.loop.Logger().Info("using the fallback provider until the preferred one has a device", "because", preferred.Err)
		preferred.keepOpening(first)
	}
	return nil
}

func (h *Hub) addProvider(of verbs.Provider) *Provider {
	p := &Provider{Name: of.Name(), Index: len(h.providers), hub: h}
	h.providers = append(h.providers, p)
	return p
}

func (p *Provider) open(of verbs.Provider) error {
	h := p.hub
	p.stack, p.Err = of.Open(h.loop, sink{h})
	if p.Err == nil && p.Index == 0 && h.cfg.Fallback != nil && !h.cfg.NoPairing {
		h.pairer = pairing.New(h.loop, sink{h}, p.stack, h.providers[1].stack)
	}
	if h.pairer != nil {
		h.paired = &Provider{Name: p.Name, Paired: true, hub: h, stack: h.pairer}
	}
	return p.Err
}

// Pairing returns the preferred provider as it is reached through the fallback's sockets,
// and its stack. Both are nil if it cannot be.
func (h *Hub) Pairing() (*Provider, *pairing.Stack) { return h.paired, h.pairer }

// Same returns the hub's own provider that stands for one of another hub, or nil.
func (h *Hub) Same(other *Provider) *Provider {
	if other.Paired {
		return h.paired
	}
	return h.providers[other.Index]
}

// keepOpening waits for the provider to get a device.
func (p *Provider) keepOpening(of verbs.Provider) {
	h, delay := p.hub, reopenPeriod
	h.reopen = h.loop.NewTimer(func() {
		var absent error
		h.pending++
		h.loop.Offload(verbs.LaneLookup, func() {
			if h.cfg.Probe != nil {
				absent = h.cfg.Probe()
			}
		}, func() {
			defer h.callFinished()
			switch {
			case h.closed:
			case absent != nil:
				p.Err = absent
				h.reopen.Reset(reopenPeriod)
			case p.open(of) == nil:
				h.loop.Logger().Info("the preferred provider has a device now", "provider", p.Name)
			default:
				if h.cfg.Probe != nil && !errors.Is(p.Err, verbs.ErrNoDevice) {
					// Opening beside a device holds up the loop.
					delay = min(2*delay, slowestReopen)
				}
				h.reopen.Reset(delay)
			}
		})
	})
	h.reopen.Reset(delay)
}

// NewID creates an ID whose events go to owner.
func (p *Provider) NewID(service verbs.Service, owner Owner) (verbs.ID, error) {
	if p.Err != nil {
		return nil, p.Err
	}
	id, err := p.stack.NewID(service)
	if err != nil {
		return nil, fmt.Errorf("create a connection id: %w", err)
	}
	p.hub.Own(id, owner)
	return id, nil
}

// Adopt takes over a request from the same provider of another hub.
func (p *Provider) Adopt(ticket verbs.Ticket) (verbs.ID, error) {
	if p.Err != nil {
		ticket.Discard()
		return nil, p.Err
	}
	return p.stack.Adopt(ticket)
}

// ListDevices describes the provider's devices without blocking the loop. Done
// may run at once.
func (p *Provider) ListDevices(done func([]verbs.DeviceInfo, error)) {
	h := p.hub
	switch {
	case h.closed:
		done(nil, loop.ErrClosed)
	case p.Err != nil:
		done(nil, nil)
	default:
		h.pending++
		p.stack.Devices(func(all []verbs.DeviceInfo, err error) {
			defer h.callFinished()
			done(all, err)
		})
	}
}

// ListDevices is that of every provider. With an error it may still list some.
func (h *Hub) ListDevices(done func([]verbs.DeviceInfo, error)) {
	var all []verbs.DeviceInfo
	h.visitDevices(h.providers, func(_ *Provider, info verbs.DeviceInfo) { all = append(all, info) }, func(err error) { done(all, err) })
}

func (h *Hub) visitDevices(of []*Provider, visit func(*Provider, verbs.DeviceInfo), done func(error)) {
	of[0].ListDevices(func(all []verbs.DeviceInfo, err error) {
		for _, info := range all {
			visit(of[0], info)
		}
		if len(of) == 1 {
			done(err)
			return
		}
		h.visitDevices(of[1:], visit, func(later error) { done(errors.Join(err, later)) })
	})
}

func closeProviders(all []*Provider, done func()) {
	switch {
	case len(all) == 0:
		done()
	case all[0].Err != nil:
		closeProviders(all[1:], done)
	default:
		all[0].stack.Close(func() { closeProviders(all[1:], done) })
	}
}
