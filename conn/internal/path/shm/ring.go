package shm

import (
	"encoding/binary"
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// The layout of the shared file: a page of indices, and then a ring each way.
const (
	indexPage = 4 << 10
	ringSize  = 256 << 10
	fileSize  = indexPage + 2*ringSize

	// A record is a header and a body, and starts on a cache line.
	recordHeader = 8
	cacheLine    = 64
	maxBody      = wire.MaxFrameSize
	// skipKind marks the unused end of the ring.
	skipKind wire.Kind = 0
	// tailStep is how much the reader frees before it tells the writer.
	tailStep = ringSize / 8
)

// indices are one direction's shared words. Positions count bytes, and wrap. Each word
// has two cache lines, since processors fetch them in pairs.
type indices struct {
	// head is the end of what has been written, and tail of what has been freed.
	head, tail word
	// attached means that the reader has begun to look at the ring.
	attached word
	// A side sets its flag before it sleeps, and the other clears it to wake it.
	readerAsleep, writerAsleep word
}

type word struct {
	atomic.Uint32
	_ [2*cacheLine - 4]byte
}

// takeFlag reports whether a flag was set, and clears it.
func (w *word) takeFlag() bool { return w.Load() != 0 && w.Swap(0) != 0 }

// direction returns one of the two rings of a mapped file.
func direction(file []byte, which int) (*indices, []byte) {
	start := indexPage + which*ringSize
	return (*indices)(unsafe.Pointer(&file[which*indexPage/2])), file[start : start+ringSize : start+ringSize]
}

func recordSize(body int) uint32 { return uint32(recordHeader+body+cacheLine-1) &^ (cacheLine - 1) }

// writer is our end of the outgoing ring. It never reads the ring's bytes, and a false
// tail can only make it overwrite what the peer has not read.
type writer struct {
	shared *indices
	ring   []byte
	// head is our own, and tail the peer's as we last saw it.
	head, tail uint32
}

// fits reports whether a body of size bytes has room, which may be past a skip.
func (w *writer) fits(size int) bool {
	need := recordSize(size)
	if rest := ringSize - w.head%ringSize; rest < need {
		need += rest
	}
	if w.head-w.tail > ringSize-need {
		w.tail = w.shared.tail.Load()
	}
	return w.head-w.tail <= ringSize-need
}

// reserve returns memory for a body that fits.
func (w *writer) reserve(size int) []byte {
	if rest := ringSize - w.head%ringSize; rest < recordSize(size) {
		w.putHeader(skipKind, 0, 0)
		w.head += rest
	}
	start := int(w.head%ringSize) + recordHeader
	return w.ring[start : start : start+size]
}

func (w *writer) putHeader(kind wire.Kind, size int, after uint32) {
	binary.LittleEndian.PutUint64(w.ring[w.head%ringSize:], uint64(after)<<32|uint64(size)<<8|uint64(kind))
}

// commit publishes the reserved record. It is to be read when after data frames have
// come through the queue pair.
func (w *writer) commit(kind wire.Kind, size int, after uint32) {
	w.putHeader(kind, size, after)
	w.head += recordSize(size)
	w.shared.head.Store(w.head)
}

var errRing = errors.New("wrote an impossible record to shared memory")

// reader is our end of the incoming ring, which the peer can change at any moment. It
// reads each header once, and keeps its own positions.
type reader struct {
	shared *indices
	ring   []byte
	// next is the first record not read. freed is the end of those released, and told
	// what the writer knows of that.
	next, freed, told uint32
	// held has the records that were read, from the oldest unreleased one on, whose
	// number is oldest.
	held   fifo.Queue[heldRecord]
	oldest uint32
	// private has copies of held records, as far apart as they are in the ring. It
	// starts again at origin whenever none is held, and so stays in the cache.
	private []byte
	origin  uint32
	// encrypted means that every body is a TLS record.
	encrypted bool
	// blocked means that the next record waits for more data frames than blockedAt.
	blocked   bool
	blockedAt uint32
	touched   byte
}

type heldRecord struct {
	end      uint32
	released bool
}

// record is one that has been read. Its body lasts until its number is released.
type record struct {
	kind   wire.Kind
	body   []byte
	number uint32
}

// pending reports whether the writer has published more.
func (r *reader) pending() bool { return r.shared.head.Load() != r.next }

// due reports whether read is worth calling.
func (r *reader) due(received uint32) bool {
	return r.pending() && (!r.blocked || r.blockedAt != received)
}

// read fills in the next record, if there is one and it is due after the given number
// of the queue pair's data frames.
func (r *reader) read(received uint32, rec *record) (ok bool, err error) {
	head := r.shared.head.Load()
	r.blocked = false
	if head-r.freed > ringSize || head-r.freed < r.next-r.freed {
		return false, errRing
	}
	for head != r.next {
		at := r.next % ringSize
		// A small record has two cache lines, and this has them fetched side by side.
		r.touched = r.ring[(at+cacheLine)%ringSize]
		header := binary.LittleEndian.Uint64(r.ring[at:])
		kind, size, after := wire.Kind(header), int(uint32(header)>>8), uint32(header>>32)
		length := recordSize(size)
		if kind == skipKind {
			length = ringSize - at
		}
		switch {
		case kind > wire.More || size > maxBody || length > head-r.next || at+length > ringSize:
			return false, errRing
		case kind == skipKind:
			r.next += length
			continue
		case int32(after-received) < 0:
			return false, errRing
		case after != received:
			r.blocked, r.blockedAt = true, received
			return false, nil
		}
		start := int(at) + recordHeader
		rec.kind, rec.body, rec.number = kind, r.keep(kind, r.ring[start:start+size:start+size]), r.oldest+uint32(r.held.Len())
		r.next += length
		r.held.Push(heldRecord{end: r.next})
		return true, nil
	}
	return false, nil
}

// keep copies a body out of the peer's reach. Only a plain More frame stays, since its
// one use is to be copied into its message. TLS decrypts a record where it lies.
func (r *reader) keep(kind wire.Kind, body []byte) []byte {
	if r.held.Len() == 0 {
		r.origin = r.next
	}
	if kind == wire.More && !r.encrypted {
		return body
	}
	if r.private == nil {
		r.private = make([]byte, ringSize+maxBody)
	}
	return append(r.private[(r.next-r.origin)%ringSize:][:0], body...)
}

// release frees a record, and reports whether the writer must be woken.
func (r *reader) release(number uint32) (wake bool) {
	r.held.At(int(number - r.oldest)).released = true
	for ; r.held.Len() > 0 && r.held.Front().released; r.oldest++ {
		r.freed = r.held.Pop().end
	}
	if r.freed-r.told < tailStep {
		return false
	}
	r.told = r.freed
	r.shared.tail.Store(r.told)
	return r.shared.writerAsleep.takeFlag()
}
