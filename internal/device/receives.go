package device

import (
	"fmt"
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// refillBatch is how many buffers gather before they are posted, unless a
// promise needs them sooner.
const refillBatch = 16

// Withdrawer is implemented by an SRQ or a QP that can give posted receives back, which
// no adapter can. On the others, a surplus lasts until messages have filled it.
type Withdrawer interface {
	// WithdrawReceives offers up to n posted receives to take, by their IDs. Those
	// that it takes never complete. Those that it leaves are offered last next time.
	WithdrawReceives(n int, take func(id uint64) bool)
}

// Waiter is implemented by an SRQ whose QPs can leave their input unread, which no
// adapter can. Such a queue needs a stock of receives, and not one for each promise.
type Waiter interface {
	// WaitForReceives makes each QP that has an allowance take input only while at least
	// that many receives are free. It calls starved when one has to wait.
	WaitForReceives(starved func())
}

// stock is how many receives a Waiter has posted, beside the widest promise.
const stock = 256

// Receives keeps an SRQ, or one QP's receive queue, filled from the pool.
//
// Members commit to a number of buffers, which the queue then owns: each is
// posted, waiting to be, held by a member, or owed by the pool. So a member can always promise its
// peer whatever part of its commitment it does not hold itself.
type Receives struct {
	device *Device
	queue  verbs.ReceiveQueue
	// withdrawer is the queue, if it is one.
	withdrawer Withdrawer
	depth      int
	prefix     uint64
	failed     func(error)

	// slots holds the posted buffers, by the tags of their requests.
	slots   []verbs.Segment
	vacant  []uint32
	waiting []verbs.Segment
	refill  loop.Job

	owned, committed, posted, promised int
	// owed counts the buffers that a Waiter has not needed to take from the pool, and
	// widest is the most that any of its members has promised. suspect is how many posted
	// receives may be half filled, and so of no use to others.
	owed, widest, suspect             int
	shared, waits, closed, relocating bool
}

func newReceives(d *Device, depth int, failed func(error)) *Receives {
	r := &Receives{device: d, depth: depth, failed: failed}
	r.refill.Init(d.hub.loop, loop.Settle, r.post)
	r.refill.Internal = true
	return r
}

// surplus counts the posted buffers that members have given up.
func (r *Receives) surplus() int { return r.owned - r.committed }

// put gives one of the queue's buffers back to the pool.
func (r *Receives) put(buffer verbs.Segment) {
	r.owned--
	r.device.owned--
	r.device.put(buffer)
}

// commit adds up to n buffers to the commitment, and returns how many.
func (r *Receives) commit(n int) int {
	d := r.device
	n = min(n, r.depth-r.committed)
	for r.surplus() < n {
		if r.stocked() && d.owed < d.headroom() {
			r.owe(1)
		} else {
			buffer, ok := d.get(d.sendReserve)
			if ok {
				r.waiting = append(r.waiting, buffer)
			} else {
				n = r.surplus()
				break
			}
		}
		r.owned++
		d.owned++
	}
	r.committed += n
	d.committed += n
	return n
}

func (r *Receives) stocked() bool {
	return r.waits && r.posted+len(r.waiting) >= stock+r.widest+r.suspect
}

// short reports whether too few receives are posted for the promises.
func (r *Receives) short() bool {
	return r.promised > r.posted && (r.owed == 0 || r.posted < stock/2+r.widest+r.suspect)
}

func (r *Receives) starved() {
	r.suspect = r.posted
	r.refill.Schedule()
}

func (r *Receives) owe(n int) {
	r.owed += n
	r.device.owed += n
}

// restock takes what the pool has at hand. If that is too little, the pool grows.
func (r *Receives) restock() {
	d := r.device
	for r.owed > 0 && !r.stocked() {
		buffer, ok := d.pool.Get(0)
		if !ok {
			return
		}
		r.owe(-1)
		r.waiting = append(r.waiting, buffer)
	}
}

// grow is commit for a member that wants more than its minimum.
func (r *Receives) grow(n int) int {
	d := r.device
	// Another queue's surplus is neither committed nor in the pool.
	elsewhere := d.owned - d.committed - r.surplus()
	room := d.roomToGrow()
	n = min(n, room, max(room-elsewhere, r.surplus()))
	if r.shared {
		n = min(n, r.depth*3/4-r.committed)
	}
	return r.commit(max(n, 0))
}

func (r *Receives) uncommit(n int) {
	r.committed -= n
	r.device.committed -= n
	forgiven := min(r.owed, r.surplus())
	if forgiven > 0 {
		r.owe(-forgiven)
		r.owned -= forgiven
		r.device.owned -= forgiven
		if r.short() {
			r.refill.Schedule()
		}
	}
	for last := len(r.waiting) - 1; last >= 0 && r.surplus() > 0; last-- {
		r.put(r.waiting[last])
		r.waiting = r.waiting[:last]
	}
	spare := min(r.surplus(), r.posted-r.promised)
	if spare > 0 && r.withdrawer != nil && !r.closed {
		r.withdrawer.WithdrawReceives(spare, func(id uint64) bool {
			r.put(r.vacate(uint32(id)))
			return true
		})
	}
}

func (r *Receives) promise(change int) {
	r.device.promised += change
	r.promised += change
	if r.short() {
		r.post()
	}
}

func (r *Receives) release(buffer verbs.Segment) {
	if r.closed || r.surplus() > 0 {
		r.put(buffer)
		return
	}
	if r.owed > 0 && r.stocked() {
		r.owe(1)
		r.device.put(buffer)
		return
	}
	buffer.Bytes = buffer.Bytes[:cap(buffer.Bytes)]
	if r.device.pool.Draining() {
		buffer, _ = r.device.pool.Relocate(buffer)
	}
	r.waiting = append(r.waiting, buffer)
	if len(r.waiting) >= refillBatch {
		r.refill.Schedule()
	}
}

// relocate moves the queue's buffers out of the slabs that the pool wants to free.
// Posted ones that cannot be withdrawn move when they are released.
func (r *Receives) relocate() {
	if r.relocating || r.closed {
		return
	}
	pool := r.device.pool
	for i := range r.waiting {
		r.waiting[i], _ = pool.Relocate(r.waiting[i])
	}
	if r.withdrawer == nil {
		return
	}
	r.relocating = true
	left := r.posted
	r.device.hub.loop.InBatches(func() bool {
		if r.closed || left <= 0 {
			return false
		}
		left -= refillBatch
		r.withdrawer.WithdrawReceives(refillBatch, func(id uint64) bool {
			buffer, moved := pool.Relocate(r.slots[uint32(id)])
			if moved {
				r.vacate(uint32(id))
				r.waiting = append(r.waiting, buffer)
			}
			return moved
		})
		// What we post now may be offered again before the rest.
		left += len(r.waiting)
		r.post()
		return true
	}, func() { r.relocating = false })
}

func (r *Receives) post() {
	if r.closed {
		return
	}
	if r.owed > 0 && r.short() {
		r.restock()
	}
	if len(r.waiting) == 0 {
		return
	}
	h := r.device.hub
	waiting := r.waiting
	for len(r.vacant) < len(waiting) {
		r.vacant, r.slots = append(r.vacant, uint32(len(r.slots))), append(r.slots, verbs.Segment{})
	}
	first := len(r.vacant) - len(waiting)
	tags, requests := r.vacant[first:], slices.Grow(h.requests[:0], len(waiting))[:len(waiting)]
	for i, tag := range tags {
		r.slots[tag] = waiting[i]
		requests[i].ID, requests[i].Segments = r.prefix|uint64(tag), waiting[i:i+1:i+1]
	}
	r.vacant, h.requests = r.vacant[:first], requests
	// Buffers that were refused stay in their slots until the queue is closed.
	r.posted += len(requests)
	r.device.posted += len(requests)
	_, err := r.queue.PostReceive(requests)
	r.waiting = r.waiting[:0]
	if err != nil {
		r.failed(fmt.Errorf("post receives: %w", err))
	}
}

// complete hands a filled buffer to its QP, which is nil if that is gone.
func (r *Receives) complete(tag uint32, q *QP, c *verbs.Completion, last bool) {
	if int(tag) >= len(r.slots) || r.slots[tag].Bytes == nil {
		return
	}
	buffer := r.vacate(tag)
	if q == nil || q.promised == 0 {
		// This buffer was promised to someone else, so it must go back at once.
		r.refill.Schedule()
	} else {
		q.promised--
		r.promised--
		r.device.promised--
	}
	if r.waits && r.short() {
		r.refill.Schedule()
	}
	if q == nil {
		r.release(buffer)
		return
	}
	buffer.Bytes = buffer.Bytes[:min(int(c.Bytes), len(buffer.Bytes))]
	q.qpOwner.Received(buffer, c, last)
}

// vacate takes a buffer that the device no longer has out of its slot.
func (r *Receives) vacate(tag uint32) verbs.Segment {
	buffer := r.slots[tag]
	r.slots[tag] = verbs.Segment{}
	r.vacant = append(r.vacant, tag)
	r.posted--
	r.device.posted--
	return buffer
}

// close returns the buffers of a queue that has been destroyed. Done may run at once.
func (r *Receives) close(done func()) {
	r.slots = append(r.slots, r.waiting...)
	chunks := slices.Collect(slices.Chunk(r.slots, refillBatch))
	r.device.posted -= r.posted
	r.slots, r.waiting, r.posted, r.closed = nil, nil, 0, true
	loop.EachThen(r.device.hub.loop, chunks, func(chunk []verbs.Segment) {
		for _, buffer := range chunk {
			if buffer.Bytes != nil {
				r.put(buffer)
			}
		}
	}, done)
}
