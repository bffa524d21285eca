package device

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// groupLinger keeps an empty group for a connection that follows at once.
const groupLinger = 100 * time.Millisecond

// group is a CQ, perhaps an SRQ, and the QPs that use them. The CQ has room for
// every request that they can hold, since a flush completes them all.
type group struct {
	device *Device
	cq     verbs.CQ
	srq    verbs.SRQ
	shared *Receives
	// depth is the part of the CQ that we use, and room what nothing has claimed.
	depth, room int

	members  []member
	vacant   []uint16
	byNumber map[uint32]*QP
	// recent caches byNumber, by the low bits of the number.
	recent [16]*QP
	// count includes the QPs that are being created.
	count int

	// A queue is proven once a QP has been created on it. If that fails first, the queue
	// may have broken before the provider could report it, and the group is suspect.
	cqProven, srqProven, suspect bool

	poll    loop.Job
	armed   bool
	spun    bool
	linger  verbs.Timer
	failure error
	closed  bool
}

type member struct {
	qp         *QP
	generation uint16
}

// addGroup creates a CQ for an admission that fits in no group.
func (d *Device) addGroup(a *Admission) {
	need := cqEntries(a.spec.Sizes)
	size := max(min(d.nextCQSize(), a.maxCQSize), 2*need)
	g := &group{device: d, byNumber: map[uint32]*QP{}}
	g.poll.Init(d.hub.loop, loop.Poll, g.serve)
	g.poll.Internal = true
	g.linger = d.hub.loop.NewTimer(g.expire)
	d.creatingQueue = true
	d.verbs.CreateCQ(verbs.CQConfig{
		Depth:  size - 1,
		Vector: d.hub.cfg.CompletionVector % max(1, d.info.Limits.CompletionVectors),
		Notify: func() {
			g.armed = false
			g.poll.Schedule()
		},
	}, func(cq verbs.CQ, err error) {
		defer d.queueCreated()
		if err != nil {
			a.trySmaller(size, fmt.Errorf("create a completion queue on %s: %w", d.info.Name, err))
			return
		}
		// Some drivers grant several times what was asked for, and need the excess.
		g.cq, g.depth = cq, min(size-1, cq.Depth())
		g.room = g.depth
		d.groups = append(d.groups, g)
		g.poll.Schedule()
		if !g.fits(a) {
			a.failure = fmt.Errorf("the largest completion queue of %s, %d entries, is too small for a connection with %d: %w",
				d.info.Name, g.depth, need, verbs.ErrQueueFull)
		}
		g.noteIfEmpty()
	})
}

func (d *Device) queueCreated() {
	d.creatingQueue = false
	d.admit()
	d.tearDownIfIdle()
}

func (g *group) srqDepth() int { return min(g.depth/srqShare, g.device.info.Limits.SRQDepth) }

func (g *group) fits(a *Admission) bool {
	need := cqEntries(a.spec.Sizes)
	switch {
	case g.failure != nil || g.suspect || g.closed || g.count == maxMembers:
		return false
	case a.spec.Shared && g.shared == nil:
		return need+g.srqDepth() <= g.room && a.spec.Buffers <= g.srqDepth() && g.depth <= max(a.maxCQSize, 2*need)
	case a.spec.Shared:
		return need <= g.room && g.shared.committed+a.spec.Buffers <= g.shared.depth
	}
	return need <= g.room
}

// addSRQ creates the SRQ for the first member that wants it.
func (g *group) addSRQ(a *Admission) {
	d, depth := g.device, g.srqDepth()
	d.creatingQueue = true
	// This keeps the group open meanwhile.
	g.count++
	d.pd.CreateSRQ(verbs.SRQConfig{Depth: depth, Segments: 1}, func(srq verbs.SRQ, err error) {
		defer d.queueCreated()
		g.count--
		if err != nil {
			a.trySmaller(g.depth+1, fmt.Errorf("create a shared receive queue on %s: %w", d.info.Name, err))
			g.closeIfEmpty()
			return
		}
		g.srq, g.room = srq, g.room-depth
		g.shared = newReceives(d, min(depth, srq.Depth()), g.fail)
		g.shared.queue, g.shared.prefix, g.shared.shared = srq, sharedReceive, true
		g.shared.withdrawer, _ = srq.(Withdrawer)
		waiter, ok := srq.(Waiter)
		if ok {
			waiter.WaitForReceives(g.shared.starved)
			g.shared.waits = true
		}
		if !g.fits(a) {
			a.failure = cmp.Or(g.failure, fmt.Errorf("the shared receive queue of %s is too short: %w", d.info.Name, verbs.ErrQueueFull))
		}
		g.noteIfEmpty()
	})
}

// reserve claims room and buffers for a QP that does not exist yet.
func (g *group) reserve(a *Admission) *QP {
	spec := a.spec
	q := &QP{id: a.id, path: a.id.Path(), group: g, qpOwner: a.qpOwner, sizes: spec.Sizes}
	g.room -= cqEntries(q.sizes)
	g.count++
	g.linger.Stop()
	if spec.Shared {
		q.receives = g.shared
	} else if spec.Buffers > 0 {
		q.receives = newReceives(g.device, q.sizes.ReceiveDepth, spec.Refused)
	}
	if q.receives != nil {
		q.committed = q.receives.commit(spec.Buffers)
	}
	return q
}

// join makes a member of a reserved QP.
func (g *group) join(q *QP, qp verbs.QP) {
	asked := q.sizes
	q.QP, q.sizes = qp, qp.Sizes()
	// Use no more of the queues than the CQ has room for.
	q.sizes.SendDepth = min(q.sizes.SendDepth, asked.SendDepth)
	q.sizes.ReceiveDepth = min(q.sizes.ReceiveDepth, asked.ReceiveDepth)
	g.room += cqEntries(asked) - cqEntries(q.sizes)
	g.device.joined++
	q.order = g.device.joined

	slot := uint16(len(g.members))
	n := len(g.vacant)
	if n > 0 {
		slot, g.vacant = g.vacant[n-1], g.vacant[:n-1]
	} else {
		g.members = append(g.members, member{})
	}
	g.members[slot].qp = q
	q.serial = serialOf(slot, g.members[slot].generation)
	q.number = qp.Number()
	g.byNumber[q.number] = q
	clear(g.recent[:])
	g.cqProven = true
	if q.sharing() {
		g.srqProven = true
		q.limiter, _ = qp.(verbs.ReceiveLimiter)
	}

	r := q.receives
	if r != nil && !r.shared {
		r.queue, r.prefix, r.depth = qp, privateReceive|q.serial, q.sizes.ReceiveDepth
		r.withdrawer, _ = qp.(Withdrawer)
		q.Shrink(max(0, q.committed-r.depth))
	}
}

func (g *group) leave(q *QP) {
	if g.byNumber[q.number] == q {
		delete(g.byNumber, q.number)
		clear(g.recent[:])
	}
	slot := slotOf(q.serial)
	g.members[slot] = member{generation: g.members[slot].generation + 1}
	g.vacant = append(g.vacant, slot)
	g.release(q)
}

// release undoes the claim on the CQ that reserve made.
func (g *group) release(q *QP) {
	g.room += cqEntries(q.sizes)
	g.count--
	g.noteIfEmpty()
}

// fail ends a group whose CQ or SRQ is broken.
func (g *group) fail(cause error) {
	if g.failure != nil {
		return
	}
	g.failure = cause
	g.device.forEachQP([]*group{g}, func(q *QP) { q.qpOwner.Failed(cause) }, nil)
}

// noteIfEmpty closes an empty group: after a while if it is still usable.
func (g *group) noteIfEmpty() {
	if g.failure != nil || g.suspect || g.device.retired != nil {
		g.closeIfEmpty()
	} else if g.count == 0 {
		g.linger.Reset(groupLinger)
	}
}

func (g *group) expire() {
	if g.device.admissions.Len() > 0 {
		// One of them may be waiting for a slab before it joins.
		g.noteIfEmpty()
	} else {
		g.closeIfEmpty()
	}
}

// closeIfEmpty also brings back the buffers that are posted on the SRQ, and any
// whose completions a destroyed QP took with it.
func (g *group) closeIfEmpty() {
	if g.count > 0 || g.closed {
		return
	}
	g.closed = true
	g.linger.Stop()
	g.device.closingGroups++
	if g.srq == nil {
		g.closeCQ()
		return
	}
	g.shared.closed = true
	g.device.hub.closeObject("a shared receive queue", g.srq, func() { g.shared.close(g.closeCQ) })
}

func (g *group) closeCQ() {
	d := g.device
	d.hub.closeObject("a completion queue", g.cq, func() {
		d.closingGroups--
		d.groups = slices.DeleteFunc(d.groups, func(other *group) bool { return other == g })
		d.admitMore.Schedule()
		d.tearDownIfIdle()
	})
}
