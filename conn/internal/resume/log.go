package resume

import (
	"unsafe"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

const (
	// ackFrames is how many frames a receiver takes before it acknowledges them. A
	// sender may keep minKept whatever its limit, so it never waits for a heartbeat.
	ackFrames = 16
	minKept   = 2 * ackFrames
	// maxLog bounds one log and maxLogs those of a reactor, apart from minKept.
	maxLog  = 16 << 20
	maxLogs = 64 << 20
	// framesPerChunk bounds the share of a chunk that is unused.
	framesPerChunk = 4
)

// replayLog holds the frames that the peer has not acknowledged.
type replayLog struct {
	buffers   *bulk.Cache
	frameBody int
	limit     int
	// total is the size of all the logs of the loop.
	total *int

	frames fifo.Queue[keptFrame]
	// acked is the number of the first frame, and sent is how many of them the
	// current link has been given.
	acked uint32
	sent  int
	size  int
	// tail is the chunk that new frames go in.
	tail     *bulk.Buffer
	reserved bool
}

type keptFrame struct {
	kind  wire.Kind
	body  []byte
	chunk *bulk.Buffer
}

const frameCharge = int(unsafe.Sizeof(keptFrame{}))

func (l *replayLog) full() bool {
	return l.frames.Len() >= minKept && (l.size >= l.limit || *l.total >= maxLogs)
}

func (l *replayLog) charge(size int) {
	l.size += size
	*l.total += size
}
func (l *replayLog) allSent() bool { return l.sent == l.frames.Len() }

func (l *replayLog) reserve(size int) []byte {
	if l.tail == nil || cap(l.tail.Bytes)-len(l.tail.Bytes) < size {
		l.dropTail()
		l.tail = l.buffers.Get(framesPerChunk * l.frameBody)
		l.tail.Bytes = l.tail.Bytes[:0]
	}
	l.reserved = true
	used := len(l.tail.Bytes)
	return l.tail.Bytes[used : used : used+size]
}

// dropTail leaves the tail to its last frame, or frees it if it has none.
func (l *replayLog) dropTail() {
	if l.tail != nil && (l.frames.Len() == 0 || l.frames.Back().chunk != l.tail) {
		l.buffers.Put(l.tail)
	}
	l.tail = nil
}

func (l *replayLog) commit(kind wire.Kind, body []byte) {
	l.tail.Bytes = l.tail.Bytes[:len(l.tail.Bytes)+len(body)]
	f := l.frames.Extend()
	f.kind, f.body, f.chunk = kind, body, l.tail
	l.charge(len(body) + frameCharge)
	l.reserved = false
}

// drop forgets the first n frames.
func (l *replayLog) drop(n int) {
	for range n {
		f := l.frames.Front()
		chunk := f.chunk
		l.charge(-len(f.body) - frameCharge)
		l.frames.Drop()
		if chunk != l.tail && (l.frames.Len() == 0 || l.frames.Front().chunk != chunk) {
			l.buffers.Put(chunk)
		}
	}
	l.acked, l.sent = l.acked+uint32(n), max(0, l.sent-n)
}

// trim gives back the memory of a log that is empty.
func (l *replayLog) trim() {
	if l.frames.Len() == 0 && !l.reserved {
		l.dropTail()
		l.frames.Trim()
	}
}
