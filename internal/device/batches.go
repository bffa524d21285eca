package device

import "github.com/rdmareactor/rdmareactor/internal/loop"

// batchSize is how many QPs, regions or waiters one step of the loop deals with.
const batchSize = 64

// inBatches calls step until it reports false, and then done, which may be nil.
// The first batch runs at once, and each further one in a later round.
func (h *Hub) inBatches(step func() bool, done func()) {
	for range batchSize {
		if !step() {
			if done != nil {
				done()
			}
			return
		}
	}
	h.loop.Schedule(loop.Poll, func() { h.inBatches(step, done) })
}

// forEach is loop.Each with a callback for the end.
func forEach[T any](h *Hub, all []T, visit func(T), done func()) {
	h.inBatches(func() bool {
		if len(all) > 0 {
			visit(all[0])
			all = all[1:]
		}
		return len(all) > 0
	}, done)
}

// forEachQP is inBatches over the QPs of some groups. It skips a QP that closes
// before its turn, or joins after this call.
func (d *Device) forEachQP(groups []*group, visit func(*QP), done func()) {
	last, slot := d.joined, 0
	d.hub.inBatches(func() bool {
		if len(groups) == 0 {
			return false
		}
		members := groups[0].members
		if slot == len(members) {
			groups, slot = groups[1:], 0
			return true
		}
		if q := members[slot].qp; q != nil && q.order <= last {
			visit(q)
		}
		slot++
		return true
	}, done)
}
