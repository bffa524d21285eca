package device

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Pin registers a region, which the caller has acquired, with every device that
// can carry a connection now. Done may run at once.
func (h *Hub) Pin(r *Region, done func(error)) {
	var (
		found   []verbs.Device
		skipped []error
	)
	h.visitDevices(h.providers, func(p *Provider, info verbs.DeviceInfo) {
		device, err := p.findDevice(info)
		if err != nil {
			skipped = append(skipped, err)
		} else {
			found = append(found, device)
		}
	}, func(err error) {
		if err != nil {
			done(err)
			return
		}
		if len(found) == 0 {
			done(fmt.Errorf("no device can carry a connection: %w", cmp.Or(errors.Join(skipped...), verbs.ErrNoDevice)))
			return
		}
		h.pinOn(found, r, done)
	})
}

// findDevice gets from a description to the device, which only an ID can.
func (p *Provider) findDevice(info verbs.DeviceInfo) (verbs.Device, error) {
	err := checkUsable(info)
	if err != nil {
		return nil, err
	}
	failure := errors.New("it has no address")
	for _, port := range info.Ports {
		for _, addr := range port.Addrs {
			id, err := p.stack.NewID(verbs.Reliable)
			if err != nil {
				return nil, fmt.Errorf("create a connection id: %w", err)
			}
			err = id.Bind(netip.AddrPortFrom(addr, 0))
			device := id.Path().Device
			p.hub.CloseID(id, nil)
			if err == nil && device != nil && device.Info().Name == info.Name {
				return device, nil
			}
			failure = cmp.Or(err, fmt.Errorf("its address %v leads to another device", addr))
		}
	}
	device := p.findPairable(info.Name)
	if device == nil {
		return nil, fmt.Errorf("%s: %w", info.Name, failure)
	}
	return device, nil
}

// findPairable returns the device if pairing can use it, which needs no IP address.
func (p *Provider) findPairable(name string) verbs.Device {
	pairer, ok := p.stack.(verbs.Pairer)
	if !ok || p.hub.paired == nil {
		return nil
	}
	for _, address := range pairer.PortAddresses() {
		if address.Device != name {
			continue
		}
		id, err := pairer.NewPairedID(address)
		if err == nil {
			device := id.Path().Device
			p.hub.pending++
			id.Close(p.hub.callFinished)
			return device
		}
	}
	return nil
}

func (h *Hub) pinOn(devices []verbs.Device, r *Region, done func(error)) {
	if len(devices) == 0 {
		done(nil)
		return
	}
	next := func(err error) {
		if err != nil {
			done(err)
		} else {
			h.pinOn(devices[1:], r, done)
		}
	}
	h.open(devices[0], func(d *Device, err error) {
		if err != nil || d.Registered(r) != nil {
			next(err)
		} else {
			d.Register(r, next)
		}
	})
}
