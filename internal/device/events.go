package device

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// sink routes a provider's events.
type sink struct{ *Hub }

func (s sink) CMEvent(ev verbs.Event) {
	subject := ev.ID
	if ev.Kind == verbs.EventConnectRequest {
		subject = ev.Listener
		_, repeated := s.owners[ev.ID]
		if repeated {
			return
		}
	}
	owner := s.owners[subject]
	if owner != nil {
		owner.CMEvent(ev)
	} else if ev.Kind == verbs.EventConnectRequest {
		s.CloseID(ev.ID, nil)
	}
}

func (s sink) DeviceEvent(ev verbs.DeviceEvent) {
	// A retired device's QPs still wait for QPLastWQE.
	for _, d := range s.allDevices() {
		if d.verbs == ev.Device {
			d.handle(ev)
		}
	}
}

func (d *Device) handle(ev verbs.DeviceEvent) {
	cause := &verbs.DeviceError{Device: d.info.Name, Event: ev.Kind}
	switch ev.Kind {
	case verbs.DeviceRemoved, verbs.DeviceFatal:
		d.gone = true
		d.retire(cause)
	case verbs.PortDown:
		d.failWhere(cause, func(q *QP) bool { return q.path.Port == ev.Port })
	case verbs.AddressChanged:
		d.checkAddresses(cause)
	case verbs.CQError, verbs.SRQError:
		for _, g := range d.groups {
			if g.cq == ev.CQ || (ev.SRQ != nil && g.srq == ev.SRQ) {
				g.fail(cause)
			}
		}
	case verbs.QPFatal, verbs.QPAccessError, verbs.QPRequestError:
		q := d.findQP(ev.QP)
		if q != nil {
			q.qpOwner.Failed(cause)
		}
	case verbs.QPLastWQE:
		q := d.findQP(ev.QP)
		if q != nil {
			q.lastWQE()
		}
	case verbs.PortUp, verbs.SRQLimit:
		// Dials and listeners retry by themselves, and credits keep the SRQ filled.
	}
}

func (d *Device) findQP(of verbs.QP) *QP {
	if of == nil {
		return nil
	}
	for _, g := range d.groups {
		q := g.byNumber[of.Number()]
		if q != nil && q.QP == of {
			return q
		}
	}
	return nil
}

// failWhere fails the QPs concerned, and retires the device if that is all.
func (d *Device) failWhere(cause error, concerned func(*QP) bool) {
	failed, spared, joined := 0, 0, d.joined
	d.forEachQP(slices.Clone(d.groups), func(q *QP) {
		if concerned(q) {
			q.qpOwner.Failed(cause)
			failed++
		} else {
			spared++
		}
	}, func() {
		if failed > 0 && spared == 0 && d.joined == joined {
			d.retire(cause)
		}
	})
}

// checkAddresses lists the devices once or twice for a whole burst of events.
func (d *Device) checkAddresses(cause error) {
	d.recheckAddrs = d.checkingAddrs
	if d.checkingAddrs || d.hub.closed {
		return
	}
	d.checkingAddrs = true
	joined := d.joined
	d.hub.ListDevices(func(devices []verbs.DeviceInfo, err error) {
		d.hub.warn("list devices after an address change", err)
		d.checkingAddrs = false
		d.failReaddressed(devices, joined, cause)
		if d.recheckAddrs {
			d.checkAddresses(cause)
		}
	})
}

// failReaddressed fails the QPs whose local address the device has lost. Those
// that joined after the last one may have an address that the list lacks.
func (d *Device) failReaddressed(devices []verbs.DeviceInfo, last uint64, cause error) {
	i := slices.IndexFunc(devices, func(info verbs.DeviceInfo) bool { return info.Name == d.info.Name })
	if i < 0 {
		return
	}
	d.failWhere(cause, func(q *QP) bool {
		local := q.path.Local.Addr().WithZone("")
		// A paired QP's address is its socket's. If its GID goes, its requests fail.
		if q.order > last || q.path.Pairing != nil || local.IsLoopback() || local.IsUnspecified() {
			return false
		}
		for _, port := range devices[i].Ports {
			for _, addr := range port.Addrs {
				if addr.WithZone("") == local {
					return false
				}
			}
		}
		return true
	})
}
