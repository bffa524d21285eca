// Package device is one loop's share of the RDMA devices: for each, a PD, a
// pool, and groups of QPs around a CQ and an SRQ. It routes CM events,
// completions and device events to their owners, and tears it all down.
// Everything here runs on the loop, unless it says otherwise.
package device

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/internal/pairing"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Owner receives the CM events of an ID. A listener's owner also gets its
// requests, and must Own or close each new ID.
type Owner interface {
	CMEvent(verbs.Event)
}

// Config describes a hub.
type Config struct {
	// Pool must be resolved.
	Pool pool.Config
	// CompletionVector is taken modulo the number that a device has.
	CompletionVector int
	// Fallback, if not nil, is a second provider. The first may then fail to open, and
	// is tried again whenever Probe, which runs off the loop, is nil or returns nil.
	Fallback verbs.Provider
	Probe    func() error
	// NoPairing keeps the first from pairing through the second.
	NoPairing bool
}

// Hub is a loop's open providers.
type Hub struct {
	loop    *loop.Loop
	cfg     Config
	metrics *tracing.Metrics

	providers []*Provider
	// paired and pairer are nil without pairing.
	paired *Provider
	pairer *pairing.Stack
	// reopen is set if the preferred provider did not open at first.
	reopen verbs.Timer

	owners map[verbs.ID]Owner
	// reserved holds the QPs that their owners have not been given.
	reserved map[verbs.ID]*QP
	// devices holds retired ones too, until they are torn down, and opening those
	// that have no PD yet.
	devices, opening []*Device
	// unarmed holds the groups that a spinning loop polls.
	unarmed []*group
	// batch and requests are scratch space for polling and refilling.
	batch    [pollBatch]verbs.Completion
	requests []verbs.ReceiveRequest
	// pastShortages belongs to pools that are gone.
	pastShortages uint64

	// pending counts the unfinished calls that keep the stack open.
	pending  int
	closed   bool
	onClosed func()
}

// Open starts the provider on the loop.
func Open(l *loop.Loop, provider verbs.Provider, cfg Config, metrics *tracing.Metrics) (*Hub, error) {
	h := &Hub{loop: l, cfg: cfg, metrics: metrics, owners: map[verbs.ID]Owner{}, reserved: map[verbs.ID]*QP{}}
	err := h.openProviders(provider)
	if err != nil {
		return nil, err
	}
	l.AddSpinner(spinner{h})
	return h, nil
}

// Stack is the first provider's side of the hub.
func (h *Hub) Stack() verbs.Stack { return h.providers[0].stack }

// Own sends the events of a requested or adopted ID to owner.
func (h *Hub) Own(id verbs.ID, owner Owner) { h.owners[id] = owner }

// CloseID closes an ID whose owner has no QP. Done may be nil.
func (h *Hub) CloseID(id verbs.ID, done func()) {
	delete(h.owners, id)
	h.pending++
	id.Close(func() {
		h.unreserve(id)
		if done != nil {
			done()
		}
		h.callFinished()
	})
}

func (h *Hub) callFinished() {
	h.pending--
	h.finishClose()
}

// Devices returns the devices in use.
func (h *Hub) Devices() []*Device { return h.devices }

// UpdateCounters brings the pool figures of the metrics up to date.
func (h *Hub) UpdateCounters() {
	c := &h.metrics.Counters
	c.PoolUsed, c.PoolFree, c.PoolShortages = 0, 0, int64(h.pastShortages)
	for _, d := range h.devices {
		s := d.pool.Stats()
		c.PoolUsed += int64(s.InUse * s.BufferSize)
		c.PoolFree += int64((s.Buffers - s.InUse) * s.BufferSize)
		c.PoolShortages += int64(s.Shortages)
	}
}

// Close tears down every device and the stack, once all IDs have been closed.
func (h *Hub) Close(done func()) {
	h.onClosed, h.closed = done, true
	if h.reopen != nil {
		h.reopen.Stop()
	}
	for _, d := range h.allDevices() {
		d.retire(loop.ErrClosed)
	}
	h.finishClose()
}

func (h *Hub) finishClose() {
	done := h.onClosed
	if done != nil && len(h.devices)+len(h.opening)+h.pending == 0 {
		h.onClosed = nil
		all := h.providers
		if h.paired != nil {
			all = slices.Concat([]*Provider{h.paired}, all)
		}
		closeProviders(all, done)
	}
}

// allDevices returns a copy, which the caller's loop cannot disturb.
func (h *Hub) allDevices() []*Device { return slices.Concat(h.devices, h.opening) }

func (h *Hub) live(of verbs.Device) *Device {
	for _, d := range h.allDevices() {
		if d.verbs == of && d.retired == nil {
			return d
		}
	}
	return nil
}

// warn logs a failure of teardown, which nobody could act on.
func (h *Hub) warn(what string, err error) {
	if err != nil {
		h.loop.Logger().Warn(what, "error", err)
	}
}

// closer is a PD, a CQ, an SRQ or a window.
type closer interface{ Close(result func(error)) }

func (h *Hub) closeObject(what string, object closer, done func()) {
	object.Close(func(err error) {
		h.warn("close "+what, err)
		done()
	})
}

// Describe returns a device's description, shared if the device is in use.
func (h *Hub) Describe(of verbs.Device) *verbs.DeviceInfo {
	d := h.live(of)
	if d != nil {
		return &d.info
	}
	info := of.Info()
	return &info
}
