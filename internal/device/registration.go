package device

import (
	"container/list"
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Registration is a region on one device.
type Registration struct {
	verbs.MR
	// Lendable means that windows can be bound to it.
	Lendable bool

	region   *Region
	place    *list.Element
	waiters  []func(error)
	unwanted bool
}

// Registered returns the region's registration, or nil if Register is needed.
func (d *Device) Registered(r *Region) *Registration {
	reg := d.registrations[r]
	if reg != nil && reg.MR != nil {
		return reg
	}
	return nil
}

// Register registers a region that is not Registered, for a caller that has
// acquired it. Unless the caller has a QP on the device, that must not be retired.
// Done runs later.
func (d *Device) Register(r *Region, done func(error)) {
	reg := d.registrations[r]
	if reg == nil {
		reg = &Registration{region: r, Lendable: d.info.Capabilities.Windows}
		d.registrations[r], reg.place = reg, d.byAge.PushBack(reg)
		r.addDevice(d)
		d.register(reg)
	}
	reg.waiters = append(reg.waiters, done)
}

func (d *Device) register(reg *Registration) {
	access := reg.region.access
	if reg.Lendable {
		access |= verbs.BindWindows
	}
	d.pd.Register(reg.region.mem, access, func(mr verbs.MR, err error) {
		if reg.Lendable && errors.Is(err, syscall.EFAULT) {
			// A read-only mapping: still good as a source.
			reg.Lendable = false
			d.register(reg)
			return
		}
		if err != nil {
			err = fmt.Errorf("register %d bytes with %s: %w", len(reg.region.mem), d.info.Name, err)
			d.forget(reg)
		} else {
			reg.MR = mr
			if reg.unwanted {
				d.closeMR(reg)
			}
		}
		waiters := reg.waiters
		reg.waiters = nil
		loop.Each(d.hub.loop, waiters, func(done func(error)) { done(err) })
	})
}

func (d *Device) deregister(r *Region) {
	reg := d.registrations[r]
	if reg != nil && !reg.unwanted {
		reg.unwanted = true
		d.byAge.Remove(reg.place)
		if reg.MR != nil {
			d.closeMR(reg)
		}
	}
}

func (d *Device) deregisterAll() {
	if d.deregistering {
		return
	}
	d.deregistering = true
	d.hub.loop.InBatches(func() bool {
		oldest := d.byAge.Front()
		if oldest != nil {
			d.deregister(oldest.Value.(*Registration).region)
		}
		return oldest != nil
	}, nil)
}

func (d *Device) closeMR(reg *Registration) {
	reg.Close(func(err error) {
		d.hub.warn("deregister memory", err)
		d.forget(reg)
	})
}

func (d *Device) forget(reg *Registration) {
	delete(d.registrations, reg.region)
	d.byAge.Remove(reg.place)
	reg.region.removeDevice(d)
	d.tearDownIfIdle()
}
