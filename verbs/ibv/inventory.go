//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// inventory opens the devices that are new to the stack, and reads the ports of
// the others again. So a connection finds its device open, and no description
// needs a second context. The call can fill infos and still fail for some devices.
func (s *stack) inventory(infos *[]verbs.DeviceInfo) slowCall {
	var (
		opened    []*device
		known     = maps.Clone(s.devices)
		before    = map[*device]verbs.DeviceInfo{}
		current   = map[*device]ports{}
		renew     = s.nodesChanged
		cmDevices **C.struct_ibv_context
		cmPaths   []string
	)
	s.nodesChanged = false
	for _, d := range known {
		d.users++
		before[d] = d.info
	}
	describe := func(dev *C.struct_ibv_device) (verbs.DeviceInfo, error) {
		d := known[dev]
		if d != nil {
			info := before[d]
			p, err := queryPorts(d.context, len(info.Ports))
			if err == nil {
				s.options.exclude(info.Name, p.infos)
				p.addresses = s.options.addressesOf(d.context, p)
				current[d], info.Ports = p, p.infos
			}
			return info, failed("query "+info.Name, err)
		}
		d, err := s.openDevice(dev)
		if err != nil {
			return verbs.DeviceInfo{}, err
		}
		opened = append(opened, d)
		return d.info, nil
	}
	return slowCall{
		work: func() (err error) {
			*infos, err = describeEach(describe)
			renew = renew || len(opened) > 0
			if renew {
				cmDevices, cmPaths = openCMDevices()
			}
			for _, d := range opened {
				d.bindOnce()
			}
			return err
		},
		finish: func(error) {
			old := s.cmDevices
			if renew {
				s.cmDevices = cmDevices
				s.noteHeld(cmPaths)
				s.offload(verbs.LaneTeardown, func() { freeCMDevices(old) }, nothing)
			}
			for d, p := range current {
				d.ports, d.info.Ports = p, p.infos
			}
			for _, d := range known {
				d.release()
			}
			for _, d := range opened {
				// An id that needs the device tries again, and has somewhere to report.
				_ = s.install(d)
			}
		},
	}
}

// bindOnce has librdmacm allocate its PD, which it does for a device's first id.
func (d *device) bindOnce() {
	for _, port := range d.info.Ports {
		// No listener of ours uses this port space.
		if slices.ContainsFunc(port.Addrs, func(addr netip.Addr) bool { return d.stack.canBind(C.RDMA_PS_IB, addr) }) {
			return
		}
	}
}

// listed is the result of Devices, to which an empty machine is no failure.
func listed(infos []verbs.DeviceInfo, err error) ([]verbs.DeviceInfo, error) {
	if len(infos) > 0 || errors.Is(err, verbs.ErrNoDevice) {
		return infos, nil
	}
	return nil, err
}

// Devices lets the callers that come during one inventory share the next.
func (s *stack) Devices(done func([]verbs.DeviceInfo, error)) {
	s.awaitingInventory = append(s.awaitingInventory, done)
	s.startInventory()
}

func (s *stack) startInventory() {
	if s.takingInventory || len(s.awaitingInventory) == 0 {
		return
	}
	var infos []verbs.DeviceInfo
	waiting, call := s.awaitingInventory, slowCall{refusal: errClosed}
	if !s.closed {
		call = s.inventory(&infos)
	}
	s.awaitingInventory, s.takingInventory = nil, true
	call.later(s, verbs.LaneTeardown, func(err error) {
		s.takingInventory = false
		s.startInventory()
		for _, done := range waiting {
			done(listed(infos, err))
		}
	})
}

// refresh follows a change in the devices or their addresses.
func (s *stack) refresh() {
	s.Devices(func([]verbs.DeviceInfo, error) { s.reportMovedListeners() })
}
