package ring

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// newRing returns both ends of one direction, whose writer may grow by so many bytes.
func newRing(growth int) (*writer, *reader) {
	d := directionOf(make([]byte, pairFileSize), 0)
	return new(newWriter(d, &growth)), &reader{direction: d, next: firstRecord}
}

func (r *reader) tellIfOwed() {
	if r.owesTail() {
		r.tellTail()
	}
}

func TestRecordsStayWholeUntilReleasedInAnyOrder(t *testing.T) {
	type kept struct {
		Record
		want []byte
	}
	for seed := range uint64(21) {
		random := rand.New(rand.NewPCG(seed, 0))
		growth := []int{0, 7 * firstSize, maxGrowth}[seed%3]
		w, r := newRing(growth)
		var (
			unread [][]byte
			held   []kept
		)
		for step := range 5000 {
			switch random.IntN(3) {
			case 0:
				size := random.IntN(min(maxBody, w.capacity())>>random.IntN(8) + 1)
				if !w.hasRoom(size) && !w.findRoom(size) {
					w.shared.writerWaits.Store(1)
					if len(unread)+len(held) > 0 {
						continue
					}
					// The reader is rung, and passes any wrap.
					_, _ = r.read(0)
					r.tellIfOwed()
					if !w.findRoom(size) {
						t.Fatalf("seed %d: an empty ring has no room for %d bytes", seed, size)
					}
				}
				body := append(w.reserve(size), bytes.Repeat([]byte{byte(step)}, size)...)
				if random.IntN(10) > 0 {
					unread = append(unread, bytes.Clone(body))
					w.commit([]wire.Kind{wire.Packed, wire.More}[step%2], size, 0)
				}
			case 1:
				rec, err := r.read(0)
				if err != nil || (rec.Kind != 0) != (len(unread) > 0) {
					t.Fatalf("seed %d: read gave the kind %d and %v with %d records waiting", seed, rec.Kind, err, len(unread))
				}
				if rec.Kind != 0 {
					held, unread = append(held, kept{rec, unread[0]}), unread[1:]
				}
			default:
				if len(held) == 0 {
					continue
				}
				i := random.IntN(len(held))
				if !bytes.Equal(held[i].Body, held[i].want) {
					t.Fatalf("seed %d: a record changed before it was released", seed)
				}
				r.release(held[i].Number)
				r.tellIfOwed()
				held = slices.Delete(held, i, i+1)
			}
		}
		if int(w.size) > firstSize+growth || slices.Max(w.bytes[min(w.size, span-1):]) != 0 && w.size < span {
			t.Fatalf("seed %d: a ring that may grow by %d has used more than that", seed, growth)
		}
	}
}

func TestRingThatIsKeptEmptyStaysInItsFirstPage(t *testing.T) {
	w, r := newRing(maxGrowth)
	for range 1000 {
		if !w.hasRoom(100) && !w.findRoom(100) {
			t.Fatal("an empty ring has no room")
		}
		w.commit(wire.Packed, 100, 0)
		rec, _ := r.read(0)
		r.release(rec.Number)
		r.tellIfOwed()
	}
	if w.size != firstSize {
		t.Errorf("it has grown to %d bytes", w.size)
	}
}

func TestRecordWaitsForTheFramesBeforeIt(t *testing.T) {
	w, r := newRing(0)
	w.commit(wire.Packed, len(append(w.reserve(1), 'x')), 2)
	rec, err := r.read(1)
	if rec.Kind != 0 || err != nil || r.hasNews() {
		t.Fatalf("after one frame of two: %+v, %v", rec, err)
	}
	rec, _ = r.read(2)
	clear(w.bytes[:])
	if string(rec.Body) != "x" {
		t.Errorf("the peer could change the record to %q", rec.Body)
	}
}

// FuzzRing has the peer write anything, to the ring that we read and to the tail of the one
// that we write.
func FuzzRing(f *testing.F) {
	header := func(kind wire.Kind, size uint64) []byte {
		return binary.LittleEndian.AppendUint64(nil, size<<8|uint64(kind))
	}
	f.Add(uint32(0), header(wire.Packed, 3))
	f.Add(uint32(span-64), header(kindWrap, 0))
	f.Add(uint32(span+1), slices.Concat(header(wire.More, 20), header(kindWrap, 0)))
	f.Add(uint32(4097), header(wire.First, maxBody))
	f.Fuzz(func(t *testing.T, tail uint32, pattern []byte) {
		w, r := newRing(maxGrowth)
		headers := max(1, len(pattern)/recordHeader)
		for at := firstRecord; at < span; at += cacheLine {
			copy(w.bytes[at:at+cacheLine], pattern[int(at-firstRecord)/cacheLine%headers*recordHeader:])
		}
		for range 2 * span / cacheLine {
			rec, _ := r.read(0)
			if len(rec.Body) > maxBody || r.held.Len() > span/cacheLine {
				t.Fatalf("read %d bytes, with %d records held", len(rec.Body), r.held.Len())
			}
			if rec.Kind != 0 && tail%2 == 0 {
				r.release(rec.Number)
			}
		}
		for i := range uint32(200) {
			w.shared.tail.Store(tail * i)
			size := int(tail*i) % (w.capacity() + 1)
			if w.hasRoom(size) || w.findRoom(size) {
				w.commit(wire.More, cap(w.reserve(size)), 0)
			}
			if w.head >= w.size {
				t.Fatalf("the writer is at %d of %d bytes", w.head, w.size)
			}
		}
	})
}

func TestWaitingWriterIsWokenWhenHalfHasBeenReleased(t *testing.T) {
	const records = 6
	w, r := newRing(0)
	for range records {
		w.commit(wire.More, 500, 0)
		_, _ = r.read(0)
	}
	w.shared.writerWaits.Store(1)
	for released := range uint32(records / 2) {
		if r.owesTail() {
			t.Fatalf("it is woken after %d of %d records", released, records)
		}
		r.release(released)
	}
	if !r.owesTail() || !r.tellTail() {
		t.Error("it is not woken")
	}
}
