package flow

import (
	"math/rand/v2"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// side follows the rules that a managed connection does.
type side struct {
	Credits
	peer *side
	// inbound are the frames on their way here, and posted the receives for them.
	inbound           []wire.Header
	posted            int
	toSend, delivered int
	mustTell          bool
}

func (s *side) send(t *testing.T, kind wire.Kind) {
	s.peer.inbound = append(s.peer.inbound, *stamped(&s.Credits, kind))
	s.posted, s.mustTell = s.Promised(), false
	if len(s.peer.inbound) > s.peer.posted {
		t.Fatalf("%d frames are in flight to %d receives", len(s.peer.inbound), s.peer.posted)
	}
}

func (s *side) flush(t *testing.T) bool {
	if s.toSend > 0 && s.Available() > 0 {
		s.toSend--
		s.send(t, wire.Packed)
		return true
	}
	kind, may := s.ControlKind()
	may = may && (s.mustTell || s.ShouldGrant() || (s.toSend > 0 && s.OwesReply()))
	if may {
		s.send(t, kind)
	}
	return may
}

func (s *side) receive(t *testing.T) bool {
	if len(s.inbound) == 0 {
		return false
	}
	shrunk, err := s.Receive(&s.inbound[0])
	if err != nil {
		t.Fatalf("%+v: %v", s.inbound[0], err)
	}
	s.inbound, s.posted = s.inbound[1:], s.posted-1
	if shrunk > 0 {
		s.posted = s.Promised()
	}
	return true
}

func (s *side) deliver() bool {
	if s.held == 0 {
		return false
	}
	s.Release()
	s.delivered++
	return true
}

func TestRandomSchedulesNeverOverrunDeadlockOrChatter(t *testing.T) {
	for seed := range uint64(3000) {
		random := rand.New(rand.NewPCG(seed, 0))
		a, b := &side{Credits: NewCredits(1 + random.IntN(4))}, &side{Credits: NewCredits(1 + random.IntN(4))}
		a.peer, b.peer = b, a
		for _, s := range []*side{a, b} {
			s.posted = s.Promised()
			s.peer.Start(s.Outstanding())
		}
		for _, s := range []*side{a, b} {
			// Start just short of where the counts wrap.
			const offset = 1<<32 - 5
			s.limit, s.spent, s.granted, s.used = s.limit+offset, offset, s.granted+offset, offset
			s.updatesSent, s.updatesAcked, s.updatesSeen, s.updatesTold = 254, 254, 254, 254
		}
		sent := 0
		for range 200 {
			s := []*side{a, b}[random.IntN(2)]
			switch random.IntN(12) {
			case 0, 1:
				s.toSend++
				sent++
			case 2:
				s.mustTell = true
			case 3:
				s.mustTell = s.HandBack(MinWindow) || s.mustTell
			case 4:
				s.Grow(random.IntN(3))
			case 5:
				s.deliver()
			case 6, 7, 8:
				s.receive(t)
			default:
				s.flush(t)
			}
		}
		for steps := 0; a.flush(t) || b.flush(t) || a.receive(t) || b.receive(t) || a.deliver() || b.deliver(); steps++ {
			if steps > 1000 {
				t.Fatalf("seed %d: the sides never fall silent", seed)
			}
		}
		if a.delivered+b.delivered != sent {
			t.Fatalf("seed %d: deadlock after %d of %d frames", seed, a.delivered+b.delivered, sent)
		}
	}
}

func TestWindowShrinksOnlyWhenThePeerHandsCreditsBack(t *testing.T) {
	sender, receiver := NewCredits(1), NewCredits(8)
	sender.Start(8)
	shrunk, _ := receiver.Receive(stamped(&sender, wire.Packed))
	if shrunk != 0 {
		t.Errorf("a data frame shrank the window by %d", shrunk)
	}
	receiver.Release()
	sender.HandBack(MinWindow)
	shrunk, _ = receiver.Receive(stamped(&sender, wire.Update))
	if shrunk != 7 || receiver.Window() != MinWindow || sender.Available() != MinWindow {
		t.Errorf("shrank by %d to %d, and the sender keeps %d", shrunk, receiver.Window(), sender.Available())
	}
}

func TestSecondUnacknowledgedUpdateIsAViolation(t *testing.T) {
	f := NewCredits(1)
	for i, want := range []error{nil, ErrNoCredit} {
		_, err := f.Receive(&wire.Header{Kind: wire.Update})
		if err != want { //nolint:errorlint // It is returned bare.
			t.Errorf("update %d: got %v", i, err)
		}
	}
}

func stamped(c *Credits, kind wire.Kind) *wire.Header {
	h := &wire.Header{Kind: kind}
	if kind.IsData() {
		c.StampData(h)
	} else {
		c.StampControl(h)
	}
	return h
}
