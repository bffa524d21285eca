package device

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// refillBatch is how many buffers gather before they are posted, unless a
// promise needs them sooner.
const refillBatch = 16

// Receives keeps an SRQ, or one QP's receive queue, stocked from the pool.
//
// Members commit to a number of buffers, which the queue then owns: each is
// posted, waiting to be, or held by a member. So a member can always promise its
// peer whatever part of its commitment it does not hold itself.
type Receives struct {
	device *Device
	queue  verbs.ReceiveQueue
	depth  int
	prefix uint64
	failed func(error)

	// slots holds the posted buffers, by the tags of their requests.
	slots   []verbs.Segment
	vacant  []uint32
	waiting []verbs.Segment
	refill  loop.Job

	owned, committed, posted, promised int
	shared, closed                     bool
}

func newReceives(d *Device, queue verbs.ReceiveQueue, depth int, prefix uint64, failed func(error)) *Receives {
	r := &Receives{device: d, queue: queue, depth: depth, prefix: prefix, failed: failed}
	r.refill.Init(d.hub.loop, loop.Settle, r.post)
	return r
}

// surplus is what departed members left posted, which cannot be taken back.
func (r *Receives) surplus() int { return r.owned - r.committed }

// commit adds up to n buffers to the commitment, and returns how many.
func (r *Receives) commit(n int) int {
	d := r.device
	n = min(n, r.depth-r.committed)
	for r.surplus() < n {
		buffer, ok := d.pool.Get(d.sendReserve)
		if !ok {
			n = r.surplus()
			break
		}
		r.waiting = append(r.waiting, buffer)
		r.owned++
	}
	r.committed += n
	d.committed += n
	return n
}

// grow is commit for a member that wants more than its minimum.
func (r *Receives) grow(n int) int {
	n = min(n, r.device.roomToGrow())
	if r.shared {
		n = min(n, r.depth*3/4-r.committed)
	}
	return r.commit(max(n, 0))
}

func (r *Receives) uncommit(n int) {
	r.committed -= n
	r.device.committed -= n
	for last := len(r.waiting) - 1; last >= 0 && r.surplus() > 0; last-- {
		r.owned--
		r.device.put(r.waiting[last])
		r.waiting = r.waiting[:last]
	}
}

func (r *Receives) promise(change int) {
	if r.promised += change; r.promised > r.posted {
		r.post()
	}
}

func (r *Receives) release(buffer verbs.Segment) {
	if r.closed || r.surplus() > 0 {
		r.owned--
		r.device.put(buffer)
		return
	}
	buffer.Bytes = buffer.Bytes[:cap(buffer.Bytes)]
	if r.waiting = append(r.waiting, buffer); len(r.waiting) >= refillBatch {
		r.refill.Schedule()
	}
}

func (r *Receives) post() {
	if r.closed || len(r.waiting) == 0 {
		return
	}
	h := r.device.hub
	requests := h.requests[:0]
	for i := range r.waiting {
		tag := uint32(len(r.slots))
		if n := len(r.vacant); n > 0 {
			tag, r.vacant = r.vacant[n-1], r.vacant[:n-1]
		} else {
			r.slots = append(r.slots, verbs.Segment{})
		}
		r.slots[tag] = r.waiting[i]
		requests = append(requests, verbs.ReceiveRequest{ID: r.prefix | uint64(tag), Segments: r.waiting[i : i+1]})
	}
	h.requests = requests
	// Buffers that were refused stay in their slots until the queue is closed.
	r.posted += len(requests)
	_, err := r.queue.PostReceive(requests)
	r.waiting = r.waiting[:0]
	if err != nil {
		r.failed(fmt.Errorf("post receives: %w", err))
	}
}

// complete hands a filled buffer to its QP, which is nil if that is gone.
func (r *Receives) complete(tag uint32, q *QP, c *verbs.Completion) {
	if int(tag) >= len(r.slots) || r.slots[tag].Bytes == nil {
		return
	}
	buffer := r.slots[tag]
	r.slots[tag] = verbs.Segment{}
	r.vacant = append(r.vacant, tag)
	r.posted--
	if q == nil || q.promised == 0 {
		// This buffer was promised to someone else, so it must go back at once.
		r.refill.Schedule()
	} else {
		q.promised--
		r.promised--
	}
	if q == nil {
		r.release(buffer)
		return
	}
	buffer.Bytes = buffer.Bytes[:min(int(c.Bytes), len(buffer.Bytes))]
	q.endpoint.Received(buffer, c)
}

// close returns the buffers of a queue that the device no longer has.
func (r *Receives) close() {
	r.closed = true
	for _, buffer := range append(r.waiting, r.slots...) {
		if buffer.Bytes != nil {
			r.release(buffer)
		}
	}
	r.slots, r.waiting, r.posted = nil, nil, 0
}
