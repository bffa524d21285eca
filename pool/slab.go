package pool

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// slab is one mapping with one registration.
type slab struct {
	mem     []byte
	mr      verbs.MR
	key     uint32
	buffers int
	// order counts the slabs as they are added. Unlike addresses, it repeats in a simulation.
	order uint64
	// free holds the offsets of the free buffers.
	free []int
	// draining means that the slab is released once all its buffers are back.
	draining bool
}

func (s *slab) unused() bool { return len(s.free) == s.buffers }

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// search returns the index of the slab that holds an address, or would.
func (p *Pool) search(address uintptr) int {
	i, _ := slices.BinarySearchFunc(p.slabs, address, func(s *slab, address uintptr) int {
		return cmp.Compare(addressOf(s.mem)+uintptr(len(s.mem)-1), address)
	})
	return i
}

// locate returns a buffer's slab, and its offset there.
func (p *Pool) locate(buffer verbs.Segment) (*slab, int) {
	address := addressOf(buffer.Bytes)
	s := p.recent
	if s == nil || address-addressOf(s.mem) >= uintptr(len(s.mem)) {
		p.recent = p.slabs[p.search(address)]
	}
	return p.recent, int(address - addressOf(p.recent.mem))
}

func (p *Pool) add(mem []byte, mr verbs.MR) {
	p.added++
	s := &slab{mem: mem, mr: mr, key: mr.LocalKey(), buffers: len(mem) / p.cfg.BufferSize, order: p.added}
	s.free = make([]int, s.buffers)
	for i := range s.free {
		s.free[i] = len(mem) - (i+1)*p.cfg.BufferSize
	}
	p.slabs = slices.Insert(p.slabs, p.search(addressOf(mem)), s)
	p.buffers, p.free, p.failure = p.buffers+s.buffers, p.free+s.buffers, nil
	p.offer(s)
}
