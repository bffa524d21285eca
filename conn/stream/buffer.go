package stream

import (
	"sync"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

const blockSize = 16 << 10

type block [blockSize]byte

var blocks = sync.Pool{New: func() any { return new(block) }}

// buffer is a queue of bytes that holds no blocks while it is empty.
type buffer struct {
	blocks fifo.Queue[*block]
	// start is the offset of the first byte in the first block.
	start, size int
}

func (b *buffer) write(p []byte) {
	for len(p) > 0 {
		at := (b.start + b.size) % blockSize
		if at == 0 {
			b.blocks.Push(blocks.Get().(*block))
		}
		n := copy((*b.blocks.Back())[at:], p)
		p, b.size = p[n:], b.size+n
	}
}

func (b *buffer) read(p []byte) (total int) {
	for total < len(p) && b.size > 0 {
		n := copy(p[total:], (*b.blocks.Front())[b.start:min(blockSize, b.start+b.size)])
		total, b.start, b.size = total+n, b.start+n, b.size-n
		if b.start == blockSize || b.size == 0 {
			blocks.Put(b.blocks.Pop())
			b.start = 0
		}
	}
	return total
}
