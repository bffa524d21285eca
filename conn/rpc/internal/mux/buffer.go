package mux

import (
	"math/bits"
	"sync"
)

// Buffers are pooled by powers of two, from 256 bytes to 16 MiB.
const minBufferBits, maxBufferBits = 8, 24

// maxContiguous is the most of a message that is put together in one buffer. Moving more
// would hold up the loop, so the rest is chained, and joined by whoever reads it.
const maxContiguous = 1 << maxBufferBits

// Buffer is pooled memory with one owner.
type Buffer struct {
	Bytes []byte
	next  *Buffer
}

var buffers [maxBufferBits + 1]sync.Pool

// NewBuffer returns an empty buffer with room for size bytes.
func NewBuffer(size int) *Buffer {
	class := max(minBufferBits, bits.Len(uint(max(size, 1)-1)))
	if class > maxBufferBits {
		return &Buffer{Bytes: make([]byte, 0, size)}
	}
	b, ok := buffers[class].Get().(*Buffer)
	if !ok {
		b = &Buffer{Bytes: make([]byte, 0, 1<<class)}
	}
	return b
}

// Copy returns a buffer that holds the bytes.
func Copy(bytes []byte) *Buffer {
	b := NewBuffer(len(bytes))
	b.Bytes = append(b.Bytes, bytes...)
	return b
}

func (b *Buffer) room() int {
	if b == nil {
		return 0
	}
	return cap(b.Bytes) - len(b.Bytes)
}

// Footprint returns the memory that the buffer takes.
func (b *Buffer) Footprint() (size int) {
	for ; b != nil; b = b.next {
		size += cap(b.Bytes)
	}
	return size
}

// Join makes Bytes the whole of a message, of which it may have been only the start.
func (b *Buffer) Join() {
	if b.next == nil {
		return
	}
	whole := NewBuffer(b.Footprint()).Bytes
	for part := b; part != nil; part = part.next {
		whole = append(whole, part.Bytes...)
	}
	parts := *b
	*b = Buffer{Bytes: whole}
	parts.Free()
}

// Free gives the buffer back. It may be nil.
func (b *Buffer) Free() {
	for b != nil {
		next := b.next
		if cap(b.Bytes) <= maxContiguous {
			*b = Buffer{Bytes: b.Bytes[:0]}
			buffers[bits.Len(uint(cap(b.Bytes)))-1].Put(b)
		}
		b = next
	}
}
