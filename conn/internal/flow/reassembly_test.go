package flow

import (
	"math/rand/v2"
	"slices"
	"testing"
)

type message struct {
	Claim
	woken bool
}

func begin(b *Reassembly, size int) *message {
	m := new(message)
	b.Begin(&m.Claim, size, func() { m.woken = true })
	return m
}

func TestSmallMessagesDoNotOvertakeOneThatNeedsEverything(t *testing.T) {
	b := NewReassembly(100)
	first, large, small := begin(b, 60), begin(b, 100), begin(b, 1)
	if !first.Grow(60) || large.Grow(100) || small.Grow(1) {
		t.Fatal("reservations are not in order of arrival")
	}
	first.End()
	if !large.woken || small.woken || small.Grow(1) || !large.Grow(100) {
		t.Fatal("the large message lost its turn")
	}
	large.End()
	if !small.woken || !small.Grow(1) || b.Used() != 1 {
		t.Fatal("the small message never got its turn")
	}
}

func TestWithdrawingLetsTheNextGo(t *testing.T) {
	b := NewReassembly(10)
	large, small := begin(b, 11), begin(b, 1)
	large.Grow(11)
	small.Grow(1)
	large.End()
	if !small.woken || !small.Grow(1) {
		t.Fatal("the line is stuck behind one that has left")
	}
}

func TestSlowLargeMessagesLeaveRoomForOthers(t *testing.T) {
	const mib = 1 << 20
	for _, senders := range []int{5, 20, 300} {
		b := NewReassembly(256 * mib)
		var slow []*message
		for range senders {
			slow = append(slow, begin(b, 64*mib))
		}
		for arrived := 1; arrived <= 64*mib; arrived += 64 << 10 {
			for _, m := range slow {
				m.Grow(arrived)
			}
			small := begin(b, 64<<10)
			if !small.Grow(64 << 10) {
				t.Fatalf("with %d senders at %d bytes, a small message waits", senders, arrived)
			}
			small.End()
		}
	}
}

// A message tries again only when it has been woken, so a lost wake-up shows too.
func TestEveryMessageFinishesWithinTheLimit(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		limit := 64 << 10 << random.IntN(8)
		b, left := NewReassembly(limit), 200
		var active []*message
		for left > 0 || len(active) > 0 {
			if left > 0 && (len(active) == 0 || random.IntN(4) == 0) {
				active, left = append(active, begin(b, 1+random.IntN(limit>>random.IntN(6)))), left-1
			}
			ready := slices.DeleteFunc(slices.Clone(active), func(m *message) bool { return m.Waiting() && !m.woken })
			if len(ready) == 0 {
				t.Fatalf("seed %d: %d messages wait for each other", seed, len(active))
			}
			m := ready[random.IntN(len(ready))]
			m.woken = false
			if m.Held() < m.size && random.IntN(50) > 0 {
				m.Grow(m.Held() + 1)
			} else {
				m.End()
				active = slices.DeleteFunc(active, func(other *message) bool { return other == m })
			}
			held := 0
			for _, m := range active {
				held += m.Held()
			}
			if held != b.Used() || held > limit {
				t.Fatalf("seed %d: %d bytes are held and %d counted, of %d", seed, held, b.Used(), limit)
			}
		}
	}
}

func TestParkedMessagesMakeWayWithinALimitOfTheirOwn(t *testing.T) {
	b := NewReassembly(100)
	first, second, third := begin(b, 100), begin(b, 100), begin(b, 100)
	if !first.Grow(100) || second.Grow(100) || !first.Park() || !second.woken || !second.Grow(100) {
		t.Fatal("a parked message holds up another")
	}
	if !first.Grow(100) || first.Held() != 100 || second.Park() {
		t.Fatal("a parked message has lost its memory, or does not count")
	}
	first.End()
	if !second.Park() || !third.Grow(100) {
		t.Fatal("a parked message still counts after its end")
	}
}
