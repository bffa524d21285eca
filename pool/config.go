package pool

import (
	"cmp"
	"fmt"
)

// Bounds of Config.BufferSize.
const (
	minBufferSize = 1 << 10
	maxBufferSize = 64 << 10
)

// minBuffers leaves room for one connection beside the buffers kept for sending.
const minBuffers = 16

// Config sizes a pool. A reactor has one pool for each device that it uses.
type Config struct {
	// BufferSize is the size of one buffer, from 1 KiB to 64 KiB. Messages are
	// packed into buffers or split over them. Zero means 4 KiB.
	BufferSize int
	// SlabSize is how many bytes are mapped and registered at a time. Zero
	// means 1 MiB, or MaxBytes if that is less.
	SlabSize int
	// MaxBytes is the size at which the pool stops growing; it must hold 16
	// buffers. Zero means 512 MiB.
	MaxBytes int
}

// Resolve fills in the defaults and checks the result.
func (c Config) Resolve() (Config, error) {
	c.BufferSize = cmp.Or(c.BufferSize, 4<<10)
	c.MaxBytes = cmp.Or(c.MaxBytes, 512<<20)
	c.SlabSize = min(cmp.Or(c.SlabSize, 1<<20), c.MaxBytes)
	switch {
	case c.BufferSize < minBufferSize || c.BufferSize > maxBufferSize:
		return c, fmt.Errorf("pool BufferSize is %d; use %d to %d", c.BufferSize, minBufferSize, maxBufferSize)
	case c.MaxBytes < minBuffers*c.BufferSize:
		return c, fmt.Errorf("pool MaxBytes is %d; use at least %d, which is %d buffers", c.MaxBytes, minBuffers*c.BufferSize, minBuffers)
	case c.SlabSize < c.BufferSize:
		return c, fmt.Errorf("pool SlabSize is %d; use at least one buffer, %d", c.SlabSize, c.BufferSize)
	}
	return c, nil
}
