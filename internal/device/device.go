package device

import (
	"container/list"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// trimPeriod is how long a slab must have been surplus before it is freed.
const trimPeriod = 2 * time.Second

// Device is one loop's share of one device.
type Device struct {
	hub   *Hub
	verbs verbs.Device
	info  verbs.DeviceInfo
	pd    verbs.PD
	pool  *pool.Pool

	// opened holds those who wait for the PD.
	opened []func(*Device, error)

	groups        []*group
	closingGroups int
	// joined counts the QPs that have ever joined a group.
	joined uint64

	admissions fifo.Queue[*Admission]
	admitMore  loop.Job
	// creatingQueue means that the admissions wait for a CQ or an SRQ.
	admitting, creatingQueue bool

	// bufferWaiters holds the QPs that wait for a send buffer.
	bufferWaiters fifo.Queue[*QP]
	wakeMore      loop.Job
	// sendReserve is the number of free buffers that receives may not take.
	sendReserve int
	// These are sums over all receive queues.
	owned, owed, committed, posted, promised int
	trimTimer                                verbs.Timer

	registrations map[*Region]*Registration
	// byAge orders those that are still wanted, so that a simulation repeats.
	byAge list.List

	// retired is why the device takes no new work; gone means that it will
	// never answer again.
	retired                    error
	gone                       bool
	deregistering, tearingDown bool
	// checkingAddrs means that the devices are being listed after an address
	// change, and recheckAddrs that another change came meanwhile.
	checkingAddrs, recheckAddrs bool
}

// open finds the loop's share of a device, or creates it. Done may run at once.
func (h *Hub) open(of verbs.Device, done func(*Device, error)) {
	d := h.live(of)
	switch {
	case of == nil:
		done(nil, errors.New("the connection id is not bound to a device"))
	case h.closed:
		done(nil, loop.ErrClosed)
	case d == nil:
		h.addDevice(of, done)
	case d.pd == nil:
		d.opened = append(d.opened, done)
	default:
		done(d, nil)
	}
}

func (h *Hub) addDevice(of verbs.Device, done func(*Device, error)) {
	d := &Device{hub: h, verbs: of, info: of.Info(), registrations: map[*Region]*Registration{}}
	err := checkUsable(d.info)
	if err != nil {
		done(nil, err)
		return
	}
	d.opened = append(d.opened, done)
	d.admitMore.Init(h.loop, loop.Poll, d.admit)
	d.wakeMore.Init(h.loop, loop.Poll, d.wakeBufferWaiters)
	h.opening = append(h.opening, d)
	of.AllocPD(func(pd verbs.PD, err error) {
		h.opening = slices.DeleteFunc(h.opening, func(other *Device) bool { return other == d })
		if err != nil {
			d.retired = fmt.Errorf("allocate a protection domain on %s: %w", d.info.Name, err)
		} else {
			d.start(pd)
		}
		waiters := d.opened
		d.opened = nil
		loop.EachThen(h.loop, waiters, func(done func(*Device, error)) { done(d, d.retired) }, h.finishClose)
	})
}

// checkUsable gives an error that ends a dial for good.
func checkUsable(info verbs.DeviceInfo) error {
	if info.Unusable == "" {
		return nil
	}
	return fmt.Errorf("%s is unusable: %s: %w", info.Name, info.Unusable, errors.ErrUnsupported)
}

func (d *Device) start(pd verbs.PD) {
	h := d.hub
	d.pd, d.pool = pd, pool.New(h.cfg.Pool, h.loop, pd, d.poolChanged)
	d.sendReserve = max(4, min(64, d.pool.Stats().MaxBuffers/8))
	d.trimTimer = h.loop.NewTimer(d.trim)
	d.trimTimer.Reset(trimPeriod)
	h.devices = append(h.devices, d)
	h.metrics.Uses(d.info.Name)
	d.tearDownIfIdle()
}

// trim frees the slabs that the last period did not need.
func (d *Device) trim() {
	if d.pool.Trim(d.sendReserve) {
		for _, g := range d.groups {
			if g.shared != nil {
				d.hub.loop.Schedule(loop.Poll, g.shared.relocate)
			}
		}
		d.forEachQP(slices.Clone(d.groups), func(q *QP) {
			if q.receives != nil && !q.sharing() {
				q.receives.relocate()
			}
		}, nil)
	}
	// A pool that could not grow gets another try.
	d.restock()
	for _, g := range d.groups {
		if g.shared != nil {
			g.shared.suspect /= 2
		}
	}
	d.trimTimer.Reset(trimPeriod)
}

// Info describes the device.
func (d *Device) Info() *verbs.DeviceInfo { return &d.info }

// PD is the device's protection domain on this loop.
func (d *Device) PD() verbs.PD { return d.pd }

// CloseWindow destroys a memory window. Done may run at once, and the caller must keep a
// QP on the device until it has.
func (d *Device) CloseWindow(w verbs.Window, done func()) {
	d.hub.closeObject("a memory window", w, done)
}

// Pool is the device's pool on this loop.
func (d *Device) Pool() *pool.Pool { return d.pool }

// Usage counts what a loop has on a device.
type Usage struct {
	QPs, CQs, Regions int
	// Posted receives never fall below the credits that are Promised to peers, except on
	// a Waiter that has its stock.
	Posted, Promised int
}

// Usage counts what the loop has on the device.
func (d *Device) Usage() Usage {
	u := Usage{CQs: len(d.groups), Regions: len(d.registrations), Posted: d.posted, Promised: d.promised}
	for _, g := range d.groups {
		u.QPs += g.count
	}
	return u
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

// LowOnBuffers reports whether the pool is so full that buffers should not be held.
func (d *Device) LowOnBuffers() bool { return d.roomToGrow() <= 0 }

// headroom is the number of buffers by which the pool may still grow.
func (d *Device) headroom() int {
	s := d.pool.Stats()
	return s.MaxBuffers - s.Buffers
}

// debt is the part of what the pool owes that it cannot meet by growing.
func (d *Device) debt() int {
	if d.owed == 0 {
		return 0
	}
	return max(0, d.owed-d.headroom())
}

// free and get are those of the pool, less its debt.
func (d *Device) free() int                          { return max(0, d.pool.Free()-d.debt()) }
func (d *Device) get(keep int) (verbs.Segment, bool) { return d.pool.Get(keep + d.debt()) }

func (d *Device) restock() {
	for _, g := range d.groups {
		if g.shared != nil && g.shared.owed > 0 {
			g.shared.post()
		}
	}
}

func (d *Device) poolChanged() {
	d.restock()
	d.admit()
	d.wakeBufferWaiters()
}

func (d *Device) put(buffer verbs.Segment) {
	d.pool.Put(buffer)
	if d.bufferWaiters.Len() > 0 {
		d.wakeBufferWaiters()
	}
}

func (d *Device) wakeBufferWaiters() {
	n := min(d.bufferWaiters.Len(), d.free())
	if n > loop.BatchSize {
		n = loop.BatchSize
		d.wakeMore.Schedule()
	}
	for range n {
		q := d.bufferWaiters.Pop()
		q.waitsForBuffer = false
		q.qpOwner.Wake()
	}
}

// retire fails everything on the device, which is torn down when it has all
// closed. Later work opens the device afresh.
func (d *Device) retire(cause error) {
	if d.retired == nil {
		d.retired = cause
	}
	d.forEachQP(slices.Clone(d.groups), func(q *QP) {
		q.qpOwner.Failed(cause)
		if d.gone {
			q.lastWQE()
		}
	}, nil)
	d.admit()
	for _, g := range slices.Clone(d.groups) {
		g.closeIfEmpty()
	}
	d.tearDownIfIdle()
}

func (d *Device) tearDownIfIdle() {
	if d.retired == nil || d.pd == nil || len(d.groups) > 0 || d.creatingQueue || d.tearingDown {
		return
	}
	if len(d.registrations) > 0 {
		d.deregisterAll()
		return
	}
	d.tearingDown = true
	d.trimTimer.Stop()
	h := d.hub
	d.pool.Close(func() {
		h.closeObject("a protection domain", d.pd, func() {
			h.pastShortages += d.pool.Stats().Shortages
			h.devices = slices.DeleteFunc(h.devices, func(other *Device) bool { return other == d })
			h.finishClose()
		})
	})
}

// Committed is the number of receive buffers that QPs have claimed.
func (d *Device) Committed() int { return d.committed }
