// Package pool keeps registered buffers. Its memory is mapped in slabs outside
// the Go heap, grows when it runs low, shrinks after a burst, and is never
// remotely accessible.
// Applications need only [Config] and [Stats].
package pool

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// ErrExhausted means that a pool is at its cap and has no buffer to spare.
var ErrExhausted = errors.New("buffer pool exhausted (raise Pool.MaxBytes)")

// growthRetry spaces out attempts to grow after one has failed.
const growthRetry = time.Second

// Stats describes a pool.
type Stats struct {
	BufferSize int
	// Buffers are mapped now, and MaxBuffers may ever be.
	Buffers, MaxBuffers int
	// InUse buffers are posted, carry a send or hold a message.
	InUse int
	// Shortages counts the times that a buffer was wanted and refused.
	Shortages uint64
}

// Pool is a set of equal buffers in one protection domain. Its methods are for
// the host's loop, unless they say otherwise.
type Pool struct {
	cfg     Config
	host    verbs.Host
	pd      verbs.PD
	changed func()

	// slabs is sorted by address, and recent is the one that was last looked up.
	slabs  []*slab
	recent *slab
	added  uint64
	// A slab with free buffers is on one of these stacks. Get takes from those that
	// Trim has chosen to drain only when the others are used up.
	ready, lastResort []*slab
	// draining counts the chosen slabs.
	draining int

	buffers, free int
	// peak is the most buffers in use since the last Trim.
	peak int
	// spare is how many free buffers must remain when a slab is released.
	spare     int
	shortages uint64

	growing, releasing bool
	failure            error
	failedAt           time.Time
	whenIdle           func()
	closed             bool
	keepAlive          atomic.Int32
}

// New returns an empty pool for a resolved config. It calls changed after each
// attempt to grow.
func New(cfg Config, host verbs.Host, pd verbs.PD, changed func()) *Pool {
	p := &Pool{cfg: cfg, host: host, pd: pd, changed: changed}
	p.keepAlive.Store(1)
	return p
}

// Stats describes the pool.
func (p *Pool) Stats() Stats {
	return Stats{
		BufferSize: p.cfg.BufferSize,
		Buffers:    p.buffers,
		MaxBuffers: p.cfg.MaxBytes / p.cfg.BufferSize,
		InUse:      p.buffers - p.free,
		Shortages:  p.shortages,
	}
}

// Free returns the number of buffers at hand.
func (p *Pool) Free() int { return p.free }

// Get takes a buffer if more than keep are free. It starts growing the pool
// when the rest would not last a quarter of a slab.
func (p *Pool) Get(keep int) (verbs.Segment, bool) {
	n := p.free
	if (n-keep)*p.cfg.BufferSize <= p.cfg.SlabSize/4 {
		// A caller that cannot do without asks Grow for the reason.
		_ = p.Grow()
	}
	if n <= keep {
		p.shortages++
		return verbs.Segment{}, false
	}
	buffer := p.take()
	p.peak = max(p.peak, p.buffers-p.free)
	return buffer, true
}

func (p *Pool) take() verbs.Segment {
	stack := &p.ready
	if len(p.ready) == 0 {
		stack = &p.lastResort
	}
	top := len(*stack) - 1
	s := (*stack)[top]
	last := len(s.free) - 1
	start := s.free[last]
	s.free = s.free[:last]
	if last == 0 {
		*stack = (*stack)[:top]
	}
	p.free--
	end := start + p.cfg.BufferSize
	return verbs.Segment{Bytes: s.mem[start:end:end], Key: s.key}
}

// Put returns a buffer, at any length.
func (p *Pool) Put(buffer verbs.Segment) {
	s, start := p.locate(buffer)
	p.free++
	s.free = append(s.free, start)
	if len(s.free) == 1 {
		p.offer(s)
	}
	if s.draining && s.unused() {
		p.releaseUnused()
	}
}

// offer puts a slab that has free buffers on its stack.
func (p *Pool) offer(s *slab) {
	if s.draining {
		p.lastResort = append(p.lastResort, s)
	} else {
		p.ready = append(p.ready, s)
	}
}

// Blocked tells why the pool cannot grow now, or returns nil.
func (p *Pool) Blocked() error {
	switch {
	case p.closed || (p.buffers+1)*p.cfg.BufferSize > p.cfg.MaxBytes:
		return ErrExhausted
	case p.failure != nil && p.host.Now().Sub(p.failedAt) < growthRetry:
		return p.failure
	}
	return nil
}

// Grow makes sure that a slab is on its way, or tells why none can be.
func (p *Pool) Grow() error {
	if p.growing {
		return nil
	}
	err := p.Blocked()
	if err != nil {
		return err
	}
	size := min(p.cfg.SlabSize, p.cfg.MaxBytes-p.buffers*p.cfg.BufferSize)
	size -= size % p.cfg.BufferSize
	mem, err := mapSlab(size)
	if err != nil {
		return p.fail(size, err)
	}
	p.growing = true
	p.pd.Register(mem, verbs.LocalWrite|verbs.RelaxedOrdering, func(mr verbs.MR, err error) {
		p.growing = false
		if err != nil {
			unmapSlab(mem)
			_ = p.fail(size, err)
		} else {
			p.add(mem, mr)
		}
		if p.closed {
			p.finishClose()
			return
		}
		p.changed()
	})
	return nil
}

func (p *Pool) fail(size int, err error) error {
	p.failure = fmt.Errorf("grow the buffer pool by %d KiB: %w", size>>10, err)
	p.failedAt = p.host.Now()
	return p.failure
}

// Pin keeps the pool's memory mapped, even after Close, until Unpin.
func (p *Pool) Pin() { p.keepAlive.Add(1) }

// Unpin undoes one Pin. It may be called anywhere.
func (p *Pool) Unpin() {
	if p.keepAlive.Add(-1) == 0 {
		for _, s := range p.slabs {
			unmapSlab(s.mem)
		}
	}
}

// Close deregisters the memory, which no queue may still use, and calls done.
func (p *Pool) Close(done func()) {
	p.closed, p.whenIdle = true, done
	p.finishClose()
}

func (p *Pool) finishClose() {
	if !p.growing && !p.releasing {
		p.deregisterFrom(0)
	}
}

func (p *Pool) deregisterFrom(i int) {
	if i == len(p.slabs) {
		// Unmapping hundreds of MiB takes too long for the loop.
		p.host.Offload(verbs.LaneMemory, p.Unpin, p.whenIdle)
		return
	}
	p.deregister(p.slabs[i], func() { p.deregisterFrom(i + 1) })
}

func (p *Pool) deregister(s *slab, done func()) {
	s.mr.Close(func(err error) {
		if err != nil {
			p.host.Logger().Warn("deregister a pool slab", "error", err)
		}
		done()
	})
}
