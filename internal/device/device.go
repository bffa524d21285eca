package device

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Device is one loop's share of one device.
type Device struct {
	hub   *Hub
	verbs verbs.Device
	info  verbs.DeviceInfo
	pd    verbs.PD
	pool  *pool.Pool

	groups     []*group
	admissions fifo.Queue[*Admission]
	// starved holds the QPs that wait for a send buffer.
	starved fifo.Queue[*QP]
	// sendReserve is the number of free buffers that receives may not take.
	sendReserve int
	// committed is the sum over all receive queues.
	committed int

	registrations map[*Region]*Registration
	registered    uint64

	// retired is why the device takes no new work; gone means that it will
	// never answer again.
	retired       error
	gone          bool
	deregistering bool
	tearingDown   bool
}

func (h *Hub) device(of verbs.Device) (*Device, error) {
	if of == nil {
		return nil, errors.New("the connection id is not bound to a device")
	}
	if d := h.live(of); d != nil {
		return d, nil
	}
	d := &Device{hub: h, verbs: of, info: of.Info(), registrations: map[*Region]*Registration{}}
	var err error
	if d.pd, err = of.AllocPD(); err != nil {
		return nil, fmt.Errorf("allocate a protection domain on %s: %w", d.info.Name, err)
	}
	d.pool = pool.New(h.cfg.Pool, h.loop, d.pd, d.poolChanged)
	d.sendReserve = max(4, min(64, d.pool.Stats().MaxBuffers/8))
	h.devices = append(h.devices, d)
	return d, nil
}

// Info describes the device.
func (d *Device) Info() *verbs.DeviceInfo { return &d.info }

// PD is the device's protection domain on this loop.
func (d *Device) PD() verbs.PD { return d.pd }

// Pool is the device's pool on this loop.
func (d *Device) Pool() *pool.Pool { return d.pool }

// Usage counts what a loop has on a device.
type Usage struct {
	QPs, CQs, Regions int
	// Posted receives never fall below the credits that are Promised to peers.
	Posted, Promised int
}

// Usage counts what the loop has on the device.
func (d *Device) Usage() Usage {
	u := Usage{CQs: len(d.groups), Regions: len(d.registrations)}
	add := func(r *Receives) {
		if r != nil {
			u.Posted += r.posted
			u.Promised += r.promised
		}
	}
	for _, g := range d.groups {
		add(g.shared)
	}
	for _, q := range d.qps() {
		u.QPs++
		if !q.sharing() {
			add(q.receives)
		}
	}
	return u
}

func (d *Device) qps() []*QP {
	var all []*QP
	for _, g := range d.groups {
		all = g.appendMembers(all)
	}
	return all
}

// roomToGrow is how many more buffers busy peers may commit. The last quarter
// of what the pool can reach is left for newcomers.
func (d *Device) roomToGrow() int {
	s := d.pool.Stats()
	reach := s.MaxBuffers
	if d.pool.Blocked() != nil {
		reach = s.Buffers
	}
	return (reach-d.sendReserve)*3/4 - d.committed
}

// Short reports whether the pool is so full that buffers should not be held.
func (d *Device) Short() bool { return d.roomToGrow() <= 0 }

func (d *Device) poolChanged() {
	d.admit()
	d.feedStarved()
}

func (d *Device) put(buffer verbs.Segment) {
	d.pool.Put(buffer)
	if d.starved.Len() > 0 {
		d.feedStarved()
	}
}

func (d *Device) feedStarved() {
	for n := min(d.starved.Len(), d.pool.Free()); n > 0; n-- {
		q := d.starved.Pop()
		q.starved = false
		q.endpoint.Wake()
	}
}

// retire fails everything on the device, which is torn down when it has all
// closed. Later work opens the device afresh.
func (d *Device) retire(cause error) {
	if d.retired == nil {
		d.retired = cause
	}
	for _, q := range d.qps() {
		q.endpoint.Failed(cause)
		if d.gone {
			q.lastWQE()
		}
	}
	d.admit()
	for _, g := range slices.Clone(d.groups) {
		g.closeIfEmpty()
	}
	d.tearDownIfIdle()
}

func (d *Device) tearDownIfIdle() {
	if d.retired == nil || len(d.groups) > 0 || d.tearingDown {
		return
	}
	if len(d.registrations) > 0 {
		d.deregisterAll()
		return
	}
	d.tearingDown = true
	d.pool.Close(func() {
		h := d.hub
		h.warn("close a protection domain", d.pd.Close())
		h.pastShortages += d.pool.Stats().Shortages
		h.devices = slices.DeleteFunc(h.devices, func(other *Device) bool { return other == d })
		h.finishClose()
	})
}

// Committed is the number of receive buffers that QPs have claimed.
func (d *Device) Committed() int { return d.committed }
