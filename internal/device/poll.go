package device

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Fairness budgets: a CQ gives way after pollsPerRound batches.
const (
	pollBatch     = 64
	pollsPerRound = 4
	// pollsPerSpin is how often a spinning loop polls between looks at its
	// descriptors, which cost a system call.
	pollsPerSpin = 16
)

// A request's ID holds its kind, the serial of its QP and a tag, because a failed
// completion tells nothing else. A serial is a member's slot and generation.
const (
	send uint64 = iota << 62
	sharedReceive
	privateReceive
	ownReceive

	kindMask       = 3 << 62
	tagMask        = 1<<32 - 1
	generationMask = 1<<14 - 1
	maxMembers     = 1<<16 - 1
)

func serialOf(slot, generation uint16) uint64 {
	return uint64(generation&generationMask)<<48 | uint64(slot)<<32
}

func slotOf(id uint64) uint16 { return uint16(id >> 32) }

// serve takes completions within the budget, and leaves the CQ armed, spun on
// or scheduled again.
func (g *group) serve() {
	for range pollsPerRound {
		n := g.fetch()
		if n > 0 {
			g.runAll(n)
		}
		unarmed := n > 0 && !g.armed && !g.spun
		if n == pollBatch || (unarmed && !g.device.hub.loop.Busy()) {
			continue
		}
		if unarmed {
			// The answers go first, and more may come meanwhile.
			break
		}
		if g.armed || g.closed || g.failure != nil || g.spinOn() {
			return
		}
		err := g.cq.Arm(verbs.ArmAny)
		if err != nil {
			g.fail(fmt.Errorf("arm a completion queue: %w", err))
			return
		}
		// Arming covers only later completions, so poll once more.
		g.armed = true
	}
	g.poll.Schedule()
}

func (g *group) spinOn() bool {
	h := g.device.hub
	if !g.spun && h.loop.Spinning() && g.device.info.Capabilities.PolledProgress {
		g.spun = true
		h.unarmed = append(h.unarmed, g)
	}
	return g.spun
}

// drain takes every completion. It ends, since nothing is posted meanwhile.
func (g *group) drain() {
	for full := true; full; {
		n := g.fetch()
		g.dispatchFrom(0, n)
		full = n == pollBatch
	}
}

func (g *group) fetch() int {
	if g.closed || g.device.gone {
		return 0
	}
	n, err := g.cq.Poll(g.device.hub.batch[:])
	if err != nil {
		g.fail(fmt.Errorf("poll a completion queue: %w", err))
		return 0
	}
	return n
}

// runAll dispatches the batch, and lets each QP's last message run to completion.
func (g *group) runAll(n int) {
	batch, next := g.device.hub.batch[:n], 0
	defer func() {
		// A callback has ended the goroutine, or the loop has an assist that has panicked.
		if next < n {
			g.dispatchFrom(next+1, n)
			g.poll.Schedule()
		}
	}()
	for ; next < len(batch); next++ {
		c := &batch[next]
		last := next+1 == len(batch) || batch[next+1].QP != c.QP
		if c.ID&kindMask == sharedReceive && c.Status == verbs.StatusOK && g.shared != nil {
			g.shared.complete(uint32(c.ID), g.numbered(c.QP), c, last)
		} else {
			g.dispatch(c, last)
		}
	}
}

func (g *group) dispatchFrom(first, n int) {
	for i := first; i < n; i++ {
		g.dispatch(&g.device.hub.batch[i], false)
	}
}

func (g *group) dispatch(c *verbs.Completion, last bool) {
	if c.Status != verbs.StatusOK && c.Status != verbs.StatusFlushed {
		g.device.hub.metrics.Failed(c.Status)
	}
	kind, tag := c.ID&kindMask, uint32(c.ID)
	if kind == sharedReceive {
		if g.shared != nil {
			g.shared.complete(tag, g.numbered(c.QP), c, last)
		}
		return
	}
	slot := int(slotOf(c.ID))
	if slot >= len(g.members) {
		return
	}
	q := g.members[slot].qp
	switch {
	case q == nil || q.serial != c.ID&^(kindMask|tagMask):
	case kind == send:
		q.qpOwner.Sent(tag, c)
	case kind == ownReceive:
		q.qpOwner.ReceivedOwn(tag, c)
	default:
		q.receives.complete(tag, q, c, last)
	}
}

// numbered returns the member with a QP number, or nil.
func (g *group) numbered(number uint32) *QP {
	q := &g.recent[number%uint32(len(g.recent))]
	if *q == nil || (*q).number != number {
		*q = g.byNumber[number]
	}
	return *q
}

// spinner polls the CQs that were active during a spin. The others stay armed.
type spinner struct{ *Hub }

func (s spinner) Spin(found func()) {
	for range pollsPerSpin {
		for _, g := range s.unarmed {
			n := g.fetch()
			if n > 0 {
				found()
				g.runAll(n)
				// Take turns, so that a busy CQ starves no other.
				first := s.unarmed[0]
				s.unarmed[copy(s.unarmed, s.unarmed[1:])] = first
				return
			}
		}
		if len(s.unarmed) == 0 || s.loop.HasPosts() {
			return
		}
	}
}

func (s spinner) Rest() {
	for _, g := range s.unarmed {
		g.spun = false
		g.poll.Schedule()
	}
	clear(s.unarmed)
	s.unarmed = s.unarmed[:0]
}
