package ring

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/internal/raceorder"
)

// The layout of one direction: its indices, and then its records. A writer uses only the
// first part until it needs more, and a page that nobody has touched takes no memory.
const (
	span        = 256 << 10
	firstSize   = 4 << 10
	firstRecord = uint32(unsafe.Sizeof(indices{}))

	// A record is a header and a body, and starts on a cache line.
	recordHeader = 8
	cacheLine    = 64
	maxBody      = wire.MaxFrameSize
	// tailStep is how much the reader frees before it tells a writer that is not waiting.
	tailStep = firstSize / 4
)

// The kinds of record beside those of frames. A header of zero means that none has come yet.
const (
	kindWrap  wire.Kind = 0xfe
	kindLeave wire.Kind = 0xff
)

// indices are one direction's shared words.
type indices struct {
	// tail is the offset of the first record that the reader still needs.
	tail word
	// polled means that the reader looks at the ring without being told to.
	polled word
	// writerWaits asks the reader to say when the tail moves.
	writerWaits word
	// state is that of the pair, in the first direction alone.
	state word
}

// word has two cache lines, since processors fetch them in pairs.
type word struct {
	atomic.Uint32
	_ [2*cacheLine - 4]byte
}

// takeFlag reports whether a flag was set, and clears it.
func (w *word) takeFlag() bool { return w.Load() != 0 && w.Swap(0) != 0 }

// direction is the shared memory of one ring.
type direction struct {
	shared *indices
	bytes  *[span]byte
}

func directionOf(file []byte, which int) direction {
	bytes := (*[span]byte)(file[which*span:])
	return direction{(*indices)(unsafe.Pointer(bytes)), bytes}
}

// header returns that of the record at an offset.
func (d direction) header(at uint32) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&d.bytes[at]))
}

// clearHeader needs no barrier of its own, since a header that is stored later has one.
func (d direction) clearHeader(at uint32) { *(*uint64)(unsafe.Pointer(&d.bytes[at])) = 0 }

func recordSize(body int) uint32 { return uint32(recordHeader+body+cacheLine-1) &^ (cacheLine - 1) }

// writer is our end of the outgoing ring. It never reads the ring's bytes, and a false
// tail can only make it overwrite what the peer has not read.
type writer struct {
	direction
	// The next record goes at head, whose header is zero. Room is known to reach up to end.
	head, end uint32
	// size is how much of the span is in use, and growth what the loop's rings may yet add.
	size   uint32
	growth *int
	// cramped means that the writer has had to wait since the ring last grew.
	cramped bool
}

func newWriter(d direction, growth *int) writer {
	return writer{direction: d, head: firstRecord, end: firstSize, size: firstSize, growth: growth}
}

// capacity returns the largest body that is sure to fit once the reader has caught up.
func (w *writer) capacity() int { return int(w.size-firstRecord)/2 - 3*cacheLine }

func (w *writer) grow() bool {
	if w.size == span || *w.growth < int(w.size) {
		return false
	}
	*w.growth -= int(w.size)
	w.size, w.cramped = 2*w.size, false
	return true
}

// hasRoom reports whether a body and the next record's header are known to fit.
func (w *writer) hasRoom(body int) bool { return w.head+recordSize(body) < w.end }

// findRoom is hasRoom with the reader's latest tail. It wraps, or grows, if that helps.
func (w *writer) findRoom(body int) bool {
	tail := min(max(w.shared.tail.Load(), firstRecord), w.size) &^ (cacheLine - 1)
	if tail > w.head {
		w.end = tail
		w.cramped = w.cramped || !w.hasRoom(body)
		return w.hasRoom(body)
	}
	for w.end = w.size; !w.hasRoom(body); w.end = w.size {
		mayWrap := firstRecord+recordSize(body) < tail
		if (w.cramped || !mayWrap) && w.grow() {
			continue
		}
		if mayWrap {
			w.clearHeader(firstRecord)
			w.header(w.head).Store(uint64(kindWrap))
			w.head, w.end = firstRecord, tail
		}
		return mayWrap
	}
	return true
}

// reserve returns memory for a body that has room.
func (w *writer) reserve(body int) []byte {
	start := int(w.head) + recordHeader
	return w.bytes[start : start : start+body]
}

// commit publishes the reserved record. It is to be read when after data frames have
// come through the queue pair.
func (w *writer) commit(kind wire.Kind, body int, after uint32) {
	at := w.head
	w.head += recordSize(body)
	w.clearHeader(w.head)
	raceorder.Mark()
	w.header(at).Store(uint64(after)<<32 | uint64(body)<<8 | uint64(kind))
}

// leave writes the last record, which needs no room.
func (w *writer) leave() { w.header(w.head).Store(uint64(kindLeave)) }

// ErrRecord is the peer's violation of the format.
var ErrRecord = errors.New("wrote an impossible record to shared memory")

// reader is our end of the incoming ring, which the peer can change at any moment. It
// reads each header once, and keeps its own positions.
type reader struct {
	direction
	// next is the offset of the first record not read.
	next uint32
	// held has the records that were read, from the oldest unreleased one on, whose number
	// is oldest. heldBytes is their size, and untold what the writer does not know to be free.
	held              fifo.Queue[heldRecord]
	oldest            uint32
	heldBytes, untold uint32
	// copies takes the bodies of held records, and starts again whenever there are none.
	copies []byte
	// encrypted means that every body is a TLS record.
	encrypted bool
	// blocked is the header at next, if read has had to stop at it after blockedAt frames.
	blocked    uint64
	blockedAt  uint32
	writerLeft bool
}

type heldRecord struct {
	start, size uint32
	released    bool
}

// Record is one that has been read. Its body lasts until its number is released.
type Record struct {
	Body   []byte
	Number uint32
	Kind   wire.Kind
}

// hasNews reports whether the next header has changed since read saw it.
func (r *reader) hasNews() bool { return r.header(r.next).Load() != r.blocked }

// read returns the next record, if there is one and it is due after the given number
// of the queue pair's data frames. Otherwise the record's kind is zero.
func (r *reader) read(received uint32) (Record, error) {
	at := r.next
	header := r.header(at).Load()
	if wire.Kind(header) == kindWrap && at != firstRecord {
		r.next, r.untold = firstRecord, r.untold+cacheLine
		at = firstRecord
		header = r.header(at).Load()
	}
	r.blocked, r.blockedAt = 0, received
	if header == 0 {
		return Record{}, nil
	}
	raceorder.Mark()
	kind, body, after := wire.Kind(header), int(uint32(header)>>8), uint32(header>>32)
	size := recordSize(body)
	switch {
	case kind == kindLeave:
		r.blocked, r.writerLeft = header, true
		return Record{}, nil
	case kind < wire.Packed || kind > wire.More || body > maxBody || at+size >= span || r.heldBytes+size > span || int32(after-received) < 0:
		r.blocked = header
		return Record{}, ErrRecord
	case after != received:
		r.blocked = header
		return Record{}, nil
	}
	start := int(at) + recordHeader
	rec := Record{Kind: kind, Body: r.bytes[start : start+body : start+body], Number: r.oldest + uint32(r.held.Len())}
	// Only a plain More frame stays in the peer's reach, since its one use is to be copied
	// into its message. TLS decrypts a record where it lies.
	if kind != wire.More || r.encrypted {
		rec.Body = r.copyOut(rec.Body)
	}
	r.next, r.heldBytes = at+size, r.heldBytes+size
	r.held.Push(heldRecord{start: at, size: size})
	return rec, nil
}

func (r *reader) copyOut(body []byte) []byte {
	if r.held.Len() == 0 {
		r.copies = r.copies[:0]
	}
	used := len(r.copies)
	if used+len(body) > cap(r.copies) {
		// The held records keep the old memory alive.
		r.copies, used = make([]byte, 0, max(len(body), min(span, 2*(cap(r.copies)+len(body))))), 0
	}
	r.copies = r.copies[:used+len(body)]
	copy(r.copies[used:], body)
	return r.copies[used:len(r.copies):len(r.copies)]
}

// release frees a record.
func (r *reader) release(number uint32) {
	r.held.At(int(number - r.oldest)).released = true
	for r.held.Len() > 0 {
		first := r.held.Front()
		if !first.released {
			return
		}
		r.oldest, r.heldBytes, r.untold = r.oldest+1, r.heldBytes-first.size, r.untold+first.size
		r.held.Drop()
	}
}

// owesTail reports whether the writer is to hear of what has been freed. Waking one that waits
// costs system calls, so that is left until half of the records are done with.
func (r *reader) owesTail() bool {
	if r.shared.writerWaits.Load() != 0 {
		return r.untold >= max(1, r.heldBytes)
	}
	return r.untold >= tailStep
}

// tellTail reports whether the writer must be woken.
func (r *reader) tellTail() (wake bool) {
	tail := r.next
	if r.held.Len() > 0 {
		tail = r.held.Front().start
	}
	r.untold = 0
	r.shared.tail.Store(tail)
	return r.shared.writerWaits.takeFlag()
}
