// Package bulk recycles the ordinary memory that holds backlogs and large
// messages. A sync.Pool would not do, because a buffer that has been registered
// for a Read must be deregistered when it is dropped.
package bulk

import (
	"math/bits"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// maxCached bounds the bytes of idle buffers.
	maxCached = 128 << 20
	// trimPeriod is how long a buffer stays idle, at least.
	trimPeriod = time.Second
	// Sizes step by quarters between powers of two, from 1 KiB up.
	minShift = 10
	classes  = 4*(32-minShift) + 1
)

// Buffer is memory with one owner at a time.
type Buffer struct {
	// Bytes may be resliced within its capacity.
	Bytes  []byte
	region *device.Region
	class  int
}

// Region returns the whole buffer as something that a device can use. It is
// never remotely accessible, except through a window.
func (b *Buffer) Region() *device.Region {
	if b.region == nil {
		b.region = device.NewRegion(b.Bytes[:cap(b.Bytes)], verbs.LocalWrite|verbs.RelaxedOrdering)
	}
	return b.region
}

// Scrub erases what earlier owners left past the end of Bytes. Soft-RoCE lets a
// window's key reach its whole region, and any owner may have used all of that.
func (b *Buffer) Scrub() { clear(b.Bytes[len(b.Bytes):cap(b.Bytes)]) }

func (b *Buffer) discard() {
	if b.region != nil {
		b.region.Release()
	}
}

// Cache is a set of idle buffers. Its methods may be called anywhere.
type Cache struct {
	// OnFirstIdle is called when Trim is needed again, after it returned false.
	OnFirstIdle func()

	mu      sync.Mutex
	classes [classes]class
	cached  int
	watched bool
}

// NewCache returns a cache that a loop trims while it holds anything.
func NewCache(l *loop.Loop) *Cache {
	c := new(Cache)
	var trimLater func()
	timer := l.NewTimer(func() {
		if c.Trim() {
			trimLater()
		}
	})
	trimLater = func() { timer.Reset(trimPeriod) }
	c.OnFirstIdle = func() { l.Post(trimLater) }
	return c
}

type class struct {
	idle []*Buffer
	// unused counts the buffers that have been idle since the last Trim.
	unused int
}

func classOf(n int) (index, size int) {
	if n <= 1<<minShift {
		return 0, 1 << minShift
	}
	shift := bits.Len(uint(n-1)) - 3
	quarters := (n-1)>>shift + 1
	return 4*(shift+2-minShift) + quarters - 4, quarters << shift
}

// Get returns a buffer of n bytes, which hold whatever they held before.
func (c *Cache) Get(n int) *Buffer {
	index, size := classOf(n)
	c.mu.Lock()
	cl := &c.classes[index]
	last := len(cl.idle) - 1
	if last < 0 {
		c.mu.Unlock()
		return &Buffer{Bytes: make([]byte, n, size), class: index}
	}
	b := cl.idle[last]
	cl.idle[last] = nil
	cl.idle, cl.unused = cl.idle[:last], min(cl.unused, last)
	c.cached -= size
	c.mu.Unlock()
	b.Bytes = b.Bytes[:n]
	return b
}

// Put takes a buffer back.
func (c *Cache) Put(b *Buffer) {
	c.mu.Lock()
	if c.cached+cap(b.Bytes) > maxCached {
		c.mu.Unlock()
		b.discard()
		return
	}
	c.classes[b.class].idle = append(c.classes[b.class].idle, b)
	c.cached += cap(b.Bytes)
	first := !c.watched
	c.watched = true
	c.mu.Unlock()
	if first {
		c.OnFirstIdle()
	}
}

// Trim drops the buffers that nobody has used since the last call, and reports
// whether any are left.
func (c *Cache) Trim() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range c.classes {
		cl := &c.classes[i]
		for _, b := range cl.idle[:cl.unused] {
			c.cached -= cap(b.Bytes)
			b.discard()
		}
		cl.idle = append([]*Buffer(nil), cl.idle[cl.unused:]...)
		cl.unused = len(cl.idle)
	}
	c.watched = c.cached > 0
	return c.watched
}
