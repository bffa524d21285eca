package pool

import (
	"cmp"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Trim is called at intervals. It keeps a quarter more buffers than were in use at
// any time since the last call, and reserve beside them. The emptiest of the other
// slabs drain: each is deregistered and unmapped once all its buffers are back.
// Trim reports whether a draining slab has buffers in use; see [Pool.Relocate].
func (p *Pool) Trim(reserve int) (waiting bool) {
	// Get starts to grow the pool when a quarter of a slab is left.
	p.spare = reserve + p.cfg.SlabSize/4/p.cfg.BufferSize + 1
	needed := p.peak + p.peak/4 + p.spare
	p.peak = p.buffers - p.free
	if p.closed || p.draining == 0 && (len(p.slabs) <= 1 || p.buffers <= needed) {
		return false
	}
	emptiestFirst := slices.SortedFunc(slices.Values(p.slabs), func(a, b *slab) int {
		return cmp.Or(cmp.Compare(a.buffers-len(a.free), b.buffers-len(b.free)), cmp.Compare(b.order, a.order))
	})
	kept := p.buffers
	p.ready, p.lastResort, p.draining = nil, nil, 0
	for _, s := range emptiestFirst {
		s.draining = kept-s.buffers >= needed
		if s.draining {
			kept -= s.buffers
			p.draining++
			waiting = waiting || !s.unused()
		}
		if len(s.free) > 0 {
			p.offer(s)
		}
	}
	p.releaseUnused()
	return waiting
}

// Draining reports whether Trim has chosen slabs that are still in use.
func (p *Pool) Draining() bool { return p.draining > 0 }

// Relocate exchanges a buffer of a draining slab for another, and reports whether
// it did. It is for buffers that are reused without ever being returned, such as
// receives. The contents are not copied.
func (p *Pool) Relocate(buffer verbs.Segment) (verbs.Segment, bool) {
	if !p.Draining() || len(p.ready) == 0 {
		return buffer, false
	}
	s, _ := p.locate(buffer)
	if !s.draining {
		return buffer, false
	}
	other := p.take()
	p.Put(buffer)
	return other, true
}

// releaseUnused releases the drained slabs one at a time, which leaves the
// workers free for registrations.
func (p *Pool) releaseUnused() {
	if p.releasing || p.closed {
		return
	}
	p.releasing = true
	// A buffer that Relocate has just returned may still be in its owner's hands.
	p.host.Defer(p.releaseNext)
}

func (p *Pool) releaseNext() {
	i := slices.IndexFunc(p.lastResort, (*slab).unused)
	// Demand may have come back since Trim chose the slab.
	if i < 0 || p.closed || p.free-p.lastResort[i].buffers < p.spare {
		p.releasing = false
		if p.closed {
			p.finishClose()
		}
		return
	}
	s := p.lastResort[i]
	p.lastResort = slices.Delete(p.lastResort, i, i+1)
	at := p.search(addressOf(s.mem))
	p.slabs, p.recent = slices.Delete(p.slabs, at, at+1), nil
	p.buffers, p.free = p.buffers-s.buffers, p.free-s.buffers
	p.draining--
	p.deregister(s, func() {
		p.host.Offload(verbs.LaneMemory, func() { unmapSlab(s.mem) }, p.releaseNext)
	})
}
