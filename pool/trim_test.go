package pool_test

import (
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

const slabBuffers, reserve = 8, 4

func simulatedPool(t *testing.T) (*pool.Pool, *verbstest.Fabric) {
	f, addr := verbstest.NewFabric(1), netip.MustParseAddrPort("192.0.2.1:1")
	provider := f.AddNode(verbs.RoCE, addr.Addr()).Provider()
	l, err := loop.New(loop.Config{Simulator: provider.(loop.Simulated).Simulator()})
	bed.Must(t, err)
	stack, err := provider.Open(l, nil)
	bed.Must(t, err)
	id, err := stack.NewID(verbs.Reliable)
	bed.Must(t, err)
	bed.Must(t, id.Bind(addr))
	var pd verbs.PD
	id.Path().Device.AllocPD(func(made verbs.PD, failure error) { pd, err = made, failure })
	bed.Must(t, err)
	return pool.New(pool.Config{BufferSize: 1024, SlabSize: slabBuffers << 10, MaxBytes: 1 << 20}, l, pd, func() {}), f
}

// A buffer that was handed out twice, or unmapped while in use, loses its mark.
func TestTrimmingSparesBuffersInUseAndTheReserve(t *testing.T) {
	p, f := simulatedPool(t)
	random, trimmed := rand.New(rand.NewPCG(1, 1)), 0
	type marked struct {
		verbs.Segment
		mark byte
	}
	var held []marked
	hold := func(buffer verbs.Segment) {
		buffer.Bytes[0] = byte(random.Uint32())
		held = append(held, marked{buffer, buffer.Bytes[0]})
	}
	pick := func() verbs.Segment {
		i := random.IntN(len(held))
		m := held[i]
		held[i], held = held[len(held)-1], held[:len(held)-1]
		if m.Bytes[0] != m.mark {
			t.Fatal("a buffer changed while it was held")
		}
		return m.Segment
	}
	for range 3000 {
		for want := random.IntN(1 + random.IntN(200)); len(held) != want && random.IntN(60) != 0; {
			if len(held) > want {
				p.Put(pick())
			} else {
				buffer, ok := p.Get(reserve)
				if ok {
					hold(buffer)
				} else {
					f.Advance(10 * time.Millisecond)
				}
			}
		}
		if random.IntN(2) == 0 {
			p.Trim(reserve)
		}
		for range len(held) / 2 {
			buffer, _ := p.Relocate(pick())
			hold(buffer)
		}
		before := p.Stats().Buffers
		f.Advance(time.Second)
		s := p.Stats()
		if s.Buffers < before {
			trimmed++
		}
		if s.InUse != len(held) || s.Buffers != slabBuffers*f.Live().Regions || s.Buffers > 0 && p.Free() < reserve {
			t.Fatalf("%d buffers are held and %d slabs registered, but the pool has %+v", len(held), f.Live().Regions, s)
		}
	}
	for len(held) > 0 {
		p.Put(pick())
	}
	p.Trim(reserve)
	p.Trim(reserve)
	// Closing must wait for the slabs that are being released.
	f.Step()
	closes := 0
	p.Close(func() { closes++ })
	f.Advance(time.Second)
	if closes != 1 || f.Live().Regions != 0 || f.Err() != nil || trimmed < 100 {
		t.Errorf("after %d trims and %d closes, %+v are open: %v", trimmed, closes, f.Live(), f.Err())
	}
}

func TestDrainedSlabStaysIfItHoldsTheLastFreeBuffers(t *testing.T) {
	p, f := simulatedPool(t)
	for range 3 {
		bed.Must(t, p.Grow())
		f.Advance(time.Second)
	}
	// With one buffer in use in each slab, one slab has to drain.
	var held, all []verbs.Segment
	for range 2*slabBuffers + 1 {
		buffer, _ := p.Get(0)
		all = append(all, buffer)
	}
	for i, buffer := range all {
		if i%slabBuffers == 0 {
			held = append(held, buffer)
		} else {
			p.Put(buffer)
		}
	}
	p.Trim(reserve)
	if !p.Trim(reserve) {
		t.Fatal("no slab is draining")
	}
	for range 2 * (slabBuffers - 1) {
		p.Get(reserve)
	}
	for _, buffer := range held {
		p.Put(buffer)
	}
	f.Advance(time.Second)
	if p.Free() < reserve {
		t.Errorf("only %d buffers are free: %+v", p.Free(), p.Stats())
	}
}
