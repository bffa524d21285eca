package shm

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// newRing returns both ends of one direction, which have passed start bytes.
func newRing(start uint32) (*writer, *reader) {
	shared, ring := direction(make([]byte, fileSize), 0)
	shared.head.Store(start)
	shared.tail.Store(start)
	return &writer{shared: shared, ring: ring, head: start, tail: start}, &reader{shared: shared, ring: ring, next: start, freed: start, told: start}
}

func TestRecordsStayWholeUntilReleasedInAnyOrder(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		// The positions wrap during the test.
		w, r := newRing(1<<32 - 4*ringSize)
		type kept struct {
			record
			want []byte
		}
		var (
			unread [][]byte
			held   []kept
		)
		for step := range 5000 {
			switch size := random.IntN(maxBody>>random.IntN(12) + 1); random.IntN(3) {
			case 0:
				if !w.fits(size) {
					if len(unread)+len(held) == 0 {
						t.Fatalf("seed %d: an empty ring has no room for %d bytes", seed, size)
					}
					continue
				}
				body := append(w.reserve(size), bytes.Repeat([]byte{byte(step)}, size)...)
				if random.IntN(10) > 0 {
					unread = append(unread, bytes.Clone(body))
					w.commit([]wire.Kind{wire.Packed, wire.More}[step%2], size, 0)
				}
			case 1:
				var rec record
				ok, err := r.read(0, &rec)
				if err != nil || ok != (len(unread) > 0) {
					t.Fatalf("seed %d: read gave %v and %v with %d records waiting", seed, ok, err, len(unread))
				}
				if ok {
					held, unread = append(held, kept{rec, unread[0]}), unread[1:]
				}
			default:
				if len(held) == 0 {
					continue
				}
				i := random.IntN(len(held))
				if !bytes.Equal(held[i].body, held[i].want) {
					t.Fatalf("seed %d: a record changed before it was released", seed)
				}
				r.release(held[i].number)
				held = append(held[:i], held[i+1:]...)
			}
		}
	}
}

func TestRecordWaitsForTheFramesBeforeIt(t *testing.T) {
	w, r := newRing(0)
	w.commit(wire.Packed, len(append(w.reserve(1), 'x')), 2)
	var rec record
	if ok, err := r.read(1, &rec); ok || err != nil || r.due(1) || !r.due(2) {
		t.Fatalf("after one frame of two: %v, %v", ok, err)
	}
	ok, _ := r.read(2, &rec)
	if clear(w.ring); !ok || string(rec.body) != "x" {
		t.Errorf("the peer could change the record to %q", rec.body)
	}
}

// FuzzRing has the peer write anything, between any two reads.
func FuzzRing(f *testing.F) {
	header := func(kind wire.Kind, size uint64) []byte {
		return binary.LittleEndian.AppendUint64(nil, size<<8|uint64(kind))
	}
	f.Add(uint32(0), uint32(64), header(wire.Packed, 3))
	f.Add(uint32(ringSize-64), uint32(128), header(skipKind, 0))
	f.Add(uint32(ringSize-64), uint32(4096), header(wire.More, 2000))
	f.Add(uint32(0), uint32(ringSize), header(wire.First, maxBody))
	f.Fuzz(func(t *testing.T, start, advance uint32, pattern []byte) {
		w, r := newRing(start &^ (cacheLine - 1))
		for at := 0; at < ringSize; at += cacheLine {
			copy(w.ring[at:at+cacheLine], pattern[min(len(pattern), at/cacheLine%8*recordHeader):])
		}
		for range 3 {
			w.shared.head.Add(advance)
			var rec record
			for ok, _ := r.read(0, &rec); ok; ok, _ = r.read(0, &rec) {
				if len(rec.body) > maxBody || r.held.Len() > ringSize/cacheLine {
					t.Fatalf("read %d bytes, with %d records held", len(rec.body), r.held.Len())
				}
				if advance%2 == 0 {
					r.release(rec.number)
				}
			}
		}
	})
}
