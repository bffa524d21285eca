// Package pool keeps registered buffers. Its memory is mapped in slabs outside
// the Go heap, grows when it runs low, and is never remotely accessible.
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

	slabs     []slab
	free      []verbs.Segment
	buffers   int
	shortages uint64

	growing   bool
	failure   error
	failedAt  time.Time
	whenIdle  func()
	closed    bool
	keepAlive atomic.Int32
}

type slab struct {
	mem []byte
	mr  verbs.MR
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
		InUse:      p.buffers - len(p.free),
		Shortages:  p.shortages,
	}
}

// Free returns the number of buffers at hand.
func (p *Pool) Free() int { return len(p.free) }

// Get takes a buffer if more than keep are free. It starts growing the pool
// when the rest would not last a quarter of a slab.
func (p *Pool) Get(keep int) (verbs.Segment, bool) {
	n := len(p.free)
	if (n-keep)*p.cfg.BufferSize <= p.cfg.SlabSize/4 {
		// A caller that cannot do without asks Grow for the reason.
		_ = p.Grow()
	}
	if n <= keep {
		p.shortages++
		return verbs.Segment{}, false
	}
	buffer := p.free[n-1]
	p.free = p.free[:n-1]
	return buffer, true
}

// Put returns a buffer, at any length.
func (p *Pool) Put(buffer verbs.Segment) {
	buffer.Bytes = buffer.Bytes[:p.cfg.BufferSize]
	p.free = append(p.free, buffer)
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
	if err := p.Blocked(); err != nil {
		return err
	}
	size := min(p.cfg.SlabSize, p.cfg.MaxBytes-p.buffers*p.cfg.BufferSize)
	size -= size % p.cfg.BufferSize
	mem, err := mapSlab(size)
	if err != nil {
		return p.fail(size, err)
	}
	p.growing = true
	p.pd.Register(mem, verbs.LocalWrite, func(mr verbs.MR, err error) {
		p.growing = false
		if err != nil {
			unmapSlab(mem)
			_ = p.fail(size, err)
		} else {
			p.add(slab{mem, mr})
		}
		if p.closed {
			p.Close(p.whenIdle)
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

func (p *Pool) add(s slab) {
	p.slabs, p.failure = append(p.slabs, s), nil
	for end := len(s.mem); end > 0; end -= p.cfg.BufferSize {
		p.free = append(p.free, verbs.Segment{Bytes: s.mem[end-p.cfg.BufferSize : end : end], Key: s.mr.LocalKey()})
		p.buffers++
	}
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
	if !p.growing {
		p.deregister(0)
	}
}

func (p *Pool) deregister(i int) {
	if i == len(p.slabs) {
		p.Unpin()
		p.whenIdle()
		return
	}
	p.slabs[i].mr.Close(func(err error) {
		if err != nil {
			p.host.Logger().Warn("deregister a pool slab", "error", err)
		}
		p.deregister(i + 1)
	})
}
