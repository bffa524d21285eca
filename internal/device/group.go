package device

import (
	"fmt"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// A device's first CQ is small, to stay within the usual locked-memory limit;
	// each further one is four times the last.
	firstCQDepth = 8 << 10
	maxCQDepth   = 1 << 20
	// groupLinger keeps an empty group for a connection that follows at once.
	groupLinger = 100 * time.Millisecond
)

// group is a CQ, perhaps an SRQ, and the QPs that use them. The CQ has room for
// every request that they can hold, since a flush completes them all.
type group struct {
	device *Device
	cq     verbs.CQ
	srq    verbs.SRQ
	shared *Receives
	// room is the CQ depth that nothing has claimed.
	room int

	members  []member
	vacant   []uint16
	byNumber map[uint32]*QP
	count    int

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

func claim(s verbs.QPSizes) int { return s.SendDepth + s.ReceiveDepth }

// groupFor finds or makes a group with room for spec.
func (d *Device) groupFor(spec Spec) (*group, error) {
	depth := firstCQDepth
	for _, g := range d.groups {
		if g.fits(spec) {
			return g, g.prepare(spec)
		}
		depth = min(4*depth, maxCQDepth)
	}
	g, err := d.newGroup(max(depth, 2*claim(spec.Sizes)))
	if err != nil && depth > firstCQDepth {
		g, err = d.newGroup(max(firstCQDepth, 2*claim(spec.Sizes)))
	}
	if err != nil {
		return nil, err
	}
	if !g.fits(spec) {
		g.closeIfEmpty()
		return nil, fmt.Errorf("the largest completion queue of %s, %d entries, is too small for a connection with %d: %w",
			d.info.Name, g.room, claim(spec.Sizes), verbs.ErrQueueFull)
	}
	return g, g.prepare(spec)
}

func (d *Device) newGroup(depth int) (*group, error) {
	g := &group{device: d, byNumber: map[uint32]*QP{}}
	g.poll.Init(d.hub.loop, loop.Poll, g.serve)
	g.linger = d.hub.loop.NewTimer(g.closeIfEmpty)
	var err error
	g.cq, err = d.verbs.CreateCQ(verbs.CQConfig{
		Depth:  depth,
		Vector: d.hub.cfg.CompletionVector % max(1, d.info.Limits.CompletionVectors),
		Notify: func() {
			g.armed = false
			g.poll.Schedule()
		},
	})
	if err != nil {
		return nil, fmt.Errorf("create a completion queue on %s: %w", d.info.Name, err)
	}
	g.room = min(depth, g.cq.Depth())
	g.poll.Schedule()
	d.groups = append(d.groups, g)
	return g, nil
}

func (g *group) srqDepth() int {
	return min(g.cq.Depth()/4, maxCQDepth/4, g.device.info.Limits.SRQDepth)
}

func (g *group) fits(spec Spec) bool {
	need := claim(spec.Sizes)
	switch {
	case g.failure != nil || g.count == maxMembers:
		return false
	case spec.Shared && g.shared == nil:
		return need+g.srqDepth() <= g.room && spec.Buffers <= g.srqDepth()
	case spec.Shared:
		return need <= g.room && g.shared.committed+spec.Buffers <= g.shared.depth
	}
	return need <= g.room
}

// prepare creates the SRQ for the first member that wants it.
func (g *group) prepare(spec Spec) error {
	if !spec.Shared || g.shared != nil {
		return nil
	}
	depth := g.srqDepth()
	srq, err := g.device.pd.CreateSRQ(verbs.SRQConfig{Depth: depth, Segments: 1})
	if err != nil {
		g.lingerIfEmpty()
		return fmt.Errorf("create a shared receive queue on %s: %w", g.device.info.Name, err)
	}
	g.srq = srq
	g.shared = newReceives(g.device, srq, min(depth, srq.Depth()), sharedReceive, g.fail)
	g.shared.shared = true
	g.room -= depth
	return nil
}

func (g *group) join(a *Admission, spec Spec, qp verbs.QP) *QP {
	q := &QP{QP: qp, id: a.id, path: a.id.Path(), group: g, endpoint: a.endpoint, sizes: qp.Sizes()}
	// Use no more of the queues than the CQ has room for.
	q.sizes.SendDepth = min(q.sizes.SendDepth, spec.Sizes.SendDepth)
	q.sizes.ReceiveDepth = min(q.sizes.ReceiveDepth, spec.Sizes.ReceiveDepth)
	g.room -= claim(q.sizes)
	g.count++
	g.linger.Stop()

	slot := uint16(len(g.members))
	if n := len(g.vacant); n > 0 {
		slot, g.vacant = g.vacant[n-1], g.vacant[:n-1]
	} else {
		g.members = append(g.members, member{})
	}
	g.members[slot].qp = q
	q.serial = serialOf(slot, g.members[slot].generation)

	if spec.Shared {
		q.receives = g.shared
	} else if spec.Buffers > 0 {
		q.receives = newReceives(g.device, qp, q.sizes.ReceiveDepth, privateReceive|q.serial, spec.Refused)
	}
	if q.receives != nil {
		q.committed = q.receives.commit(spec.Buffers)
	}
	if g.byNumber[qp.Number()] != nil {
		// The number's last owner was destroyed a moment ago, on a worker. What
		// the CQ holds under that number is still its.
		g.drain()
	}
	g.byNumber[qp.Number()] = q
	return q
}

func (g *group) leave(q *QP, number uint32) {
	if g.byNumber[number] == q {
		delete(g.byNumber, number)
	}
	slot := slotOf(q.serial)
	g.members[slot] = member{generation: g.members[slot].generation + 1}
	g.vacant = append(g.vacant, slot)
	g.room += claim(q.sizes)
	g.count--
	if g.failure != nil || g.device.retired != nil {
		g.closeIfEmpty()
	} else {
		g.lingerIfEmpty()
	}
}

func (g *group) appendMembers(all []*QP) []*QP {
	for _, m := range g.members {
		if m.qp != nil {
			all = append(all, m.qp)
		}
	}
	return all
}

// fail ends a group whose CQ or SRQ is broken.
func (g *group) fail(cause error) {
	if g.failure != nil {
		return
	}
	g.failure = cause
	for _, q := range g.appendMembers(nil) {
		q.endpoint.Failed(cause)
	}
}

func (g *group) lingerIfEmpty() {
	if g.count == 0 && !g.closed {
		g.linger.Reset(groupLinger)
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
	d := g.device
	if g.srq != nil {
		d.hub.warn("close a shared receive queue", g.srq.Close())
		g.shared.close()
	}
	d.hub.warn("close a completion queue", g.cq.Close())
	d.groups = slices.DeleteFunc(d.groups, func(other *group) bool { return other == g })
	d.tearDownIfIdle()
}
