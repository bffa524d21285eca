package device

import (
	"cmp"
	"fmt"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Spec describes the QP that an owner needs.
type Spec struct {
	// Sizes are upper bounds for the depths; QP.Sizes tells what was granted. With
	// Shared, the receive sizes apply only where the QP gets no place on an SRQ.
	Sizes verbs.QPSizes
	// Shared asks for a place on an SRQ.
	Shared bool
	// Buffers is the least number of pooled receives that the owner can work
	// with. With zero it posts its own, under IDs from OwnID.
	Buffers int
	// Refused, which Buffers requires, is called if the QP's own queue does not
	// take them. That usually means that the QP has failed for another reason.
	Refused func(error)
}

// Admission is a wait for a QP, and for the queues and buffers that it needs.
type Admission struct {
	id      verbs.ID
	spec    Spec
	qpOwner QPOwner
	done    func(*QP, error)

	// maxCQSize falls with each CQ or SRQ that could not be created, and failure
	// is set when no smaller one is left to try.
	maxCQSize int
	failure   error
}

// Cancel keeps the admission's callback from running. The caller must then close
// the ID with CloseID, which also releases a QP that is being created.
func (a *Admission) Cancel() { a.done = nil }

func (a *Admission) finish(q *QP, err error) {
	done := a.done
	if done != nil {
		a.done = nil
		done(q, err)
	}
}

// Admit gives a resolved or requested ID its QP, with its receives posted, or
// tells why there is no room. Done runs on a later turn of the loop.
func (h *Hub) Admit(id verbs.ID, spec Spec, qpOwner QPOwner, done func(*QP, error)) *Admission {
	a := &Admission{id: id, qpOwner: qpOwner, done: done, maxCQSize: maxCQSize}
	// Admitting may poll a CQ, which the caller might be doing already.
	h.loop.Defer(func() {
		if a.done == nil {
			return
		}
		h.open(id.Path().Device, func(d *Device, err error) {
			if err != nil {
				a.finish(nil, err)
				return
			}
			a.spec = d.clamp(spec)
			d.admissions.Push(a)
			d.admit()
		})
	})
	return a
}

// admit serves a batch of admissions in order, until one has to wait. Whatever it
// waits for calls admit again, perhaps from inside this call.
func (d *Device) admit() {
	if d.admitting {
		return
	}
	d.admitting = true
	defer func() { d.admitting = false }()
	for served := 0; d.admissions.Len() > 0; served++ {
		if served == loop.BatchSize {
			d.admitMore.Schedule()
			return
		}
		a := *d.admissions.Front()
		if a.done == nil {
			d.admissions.Pop()
			continue
		}
		g, err := d.makeRoom(a)
		if g == nil && err == nil {
			return
		}
		d.admissions.Pop()
		if err != nil {
			a.finish(nil, err)
		} else {
			g.createQP(a)
		}
	}
}

// makeRoom returns a group that can take the QP now. With neither a group nor an
// error, a queue or a slab is on its way.
func (d *Device) makeRoom(a *Admission) (*group, error) {
	for !d.creatingQueue {
		err := cmp.Or(d.retired, a.failure)
		if err != nil {
			return nil, err
		}
		g := d.pickGroup(a)
		switch {
		case g == nil && d.closingGroups > 0:
			// The new CQ may need the locked memory that is about to be freed.
			return nil, nil
		case g == nil:
			d.addGroup(a)
		case a.spec.Shared && g.shared == nil:
			g.addSRQ(a)
		case g.lacksBuffers(a.spec):
			return nil, d.pool.Grow()
		default:
			return g, nil
		}
	}
	return nil, nil
}

// pickGroup returns the first group that fits. For a place on an SRQ it prefers
// one whose surplus covers the newcomer, because no other group can use that.
func (d *Device) pickGroup(a *Admission) (first *group) {
	for _, g := range d.groups {
		if !g.fits(a) {
			continue
		}
		if !a.spec.Shared || g.shared != nil && g.shared.surplus() >= a.spec.Buffers {
			return g
		}
		first = cmp.Or(first, g)
	}
	return first
}

// trySmaller notes that a CQ of this size, or its SRQ, could not be created.
func (a *Admission) trySmaller(size int, cause error) {
	a.maxCQSize = size / cqGrowth
	if a.maxCQSize < max(minCQSize, 2*cqEntries(a.spec.Sizes)) {
		a.failure = cause
	}
}

func (g *group) lacksBuffers(spec Spec) bool {
	d, wanted := g.device, spec.Buffers
	if spec.Shared {
		wanted -= g.shared.surplus()
	}
	return d.free() < d.sendReserve+wanted && (wanted > 0 || d.pool.Stats().Buffers == 0)
}

// createQP reserves the QP's room and buffers first, so that many QPs can be
// under way at once.
func (g *group) createQP(a *Admission) {
	d, q := g.device, g.reserve(a)
	cfg := verbs.QPConfig{SendCQ: g.cq, ReceiveCQ: g.cq, Sizes: q.sizes}
	if q.sharing() {
		cfg.SRQ = g.srq
	}
	d.hub.reserved[a.id] = q
	a.id.CreateQP(d.pd, cfg, func(qp verbs.QP, err error) {
		if err != nil {
			if a.done != nil && (!g.cqProven || q.sharing() && !g.srqProven) {
				g.suspect = true
			}
			// The reservation stays here too: an ID that is being closed may still have its QP.
			a.finish(nil, fmt.Errorf("create a queue pair on %s: %w", d.info.Name, err))
			return
		}
		if a.done != nil && g.byNumber[qp.Number()] != nil {
			// The number's last owner was destroyed a moment ago, on a worker. What
			// the CQ holds under that number is still its.
			g.drain()
		}
		stateErr := cmp.Or(d.retired, g.failure)
		if stateErr != nil || a.done == nil {
			// The QP uses the group until its ID is closed, so the reservation stays.
			a.finish(nil, stateErr)
			return
		}
		delete(d.hub.reserved, a.id)
		g.join(q, qp)
		a.finish(q, nil)
	})
}

// unreserve returns what was set aside for a QP that its owner never got.
func (h *Hub) unreserve(id verbs.ID) {
	q := h.reserved[id]
	if q == nil {
		return
	}
	delete(h.reserved, id)
	if q.receives != nil {
		q.Shrink(q.committed)
	}
	q.group.release(q)
}
