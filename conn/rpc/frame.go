package rpc

import (
	"math/bits"
	"sync"
)

// Frames are pooled by powers of two, so that none takes much more memory than it
// is counted for. The smallest has 256 bytes, and the largest that is kept 8 MiB.
const minFrameBits, maxFrameBits = 8, 23

const smallFrame = 1 << minFrameBits

// headerRoom is enough for any header but one with a long trace state.
const headerRoom = 128

// frame is room to encode in.
type frame struct{ bytes []byte }

var frames [maxFrameBits + 1]sync.Pool

// newFrame returns an empty frame with room for size bytes.
func newFrame(size int) *frame {
	class := bits.Len(uint(max(size, smallFrame) - 1))
	if class > maxFrameBits {
		return &frame{make([]byte, 0, size)}
	}
	if f, ok := frames[class].Get().(*frame); ok {
		return f
	}
	return &frame{make([]byte, 0, 1<<class)}
}

func (f *frame) room() int { return cap(f.bytes) - len(f.bytes) }

func (f *frame) free() {
	if cap(f.bytes) <= 1<<maxFrameBits {
		f.bytes = f.bytes[:0]
		frames[bits.Len(uint(cap(f.bytes)))-1].Put(f)
	}
}
