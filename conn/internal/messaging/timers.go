package messaging

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// How many ticks and heartbeats there are in the time that a peer may be silent.
const (
	ticksPerTimeout = 15
	beatsPerTimeout = 3
)

// timers add up the ticks, not the clock, so that a loop which was held up blames
// no peer for it.
type timers struct {
	// The time since the peer showed life, since we sent a frame, and since our
	// data last moved.
	sinceHeard, sinceSent, sinceData time.Duration
	// deadlocked is how long both sides have been blocked.
	deadlocked time.Duration
	// sinceGain is the time since a large message last grew, and gained is the bytes
	// that they have all gained in the time measured.
	sinceGain, measured time.Duration
	gained              int
}

// TickPeriod returns the time between calls of Tick, which is at most longest.
func (s *Session) TickPeriod(longest time.Duration) time.Duration {
	return min(longest, cmp.Or(s.cfg.Heartbeat/ticksPerTimeout, longest))
}

// MaxDelay returns how long a heartbeat may wait behind other work on the path.
func (c *Config) MaxDelay() time.Duration {
	return min(time.Second, cmp.Or(c.Heartbeat/beatsPerTimeout, time.Second))
}

// Stagger brings the first heartbeat forward by a fraction of its period, which
// keeps thousands of them out of one tick.
func (s *Session) Stagger(fraction float64) {
	s.sinceSent = time.Duration(fraction * float64(s.cfg.Heartbeat/beatsPerTimeout))
}

// Tick advances the session's clock. An error is a timeout that ends it.
func (s *Session) Tick(elapsed time.Duration) error {
	alive, err := s.path.Tick(elapsed)
	if err != nil {
		return err
	}
	if alive {
		s.sinceHeard = 0
	}
	s.sinceHeard, s.sinceSent, s.sinceData = s.sinceHeard+elapsed, s.sinceSent+elapsed, s.sinceData+elapsed
	if limit := s.cfg.PeerTimeout; limit > 0 && s.sinceHeard+elapsed >= limit {
		return fmt.Errorf("%w: nothing heard for %v", cause.ErrPeerSilent, limit)
	}
	if s.cfg.Heartbeat > 0 && s.sinceSent+elapsed/2 >= s.cfg.Heartbeat/beatsPerTimeout {
		s.sinceSent = 0
		s.announce()
	}
	if s.sinceHeard > time.Second {
		s.arrived.Trim()
		s.ready.Trim()
	}
	if err := s.checkDeadlock(elapsed); err != nil {
		return err
	}
	return s.checkReassembly(elapsed)
}

// checkDeadlock ends a connection on which each side has paused and waits for the
// other. A peer that is merely slow is never dropped.
func (s *Session) checkDeadlock(elapsed time.Duration) error {
	blocked := (s.starved || s.lent > 0) && s.sinceData > elapsed && s.gate.Any() && !s.cfg.AllowMutualPause
	if blocked != (s.status.Flags&wire.Blocked != 0) {
		s.status.Flags ^= wire.Blocked
		s.announce()
	}
	if !blocked || s.peerFlags&wire.Blocked == 0 {
		s.deadlocked = 0
	} else if s.deadlocked += elapsed; s.deadlocked >= s.cfg.StallTimeout {
		return s.stalled("both sides have been paused with a backlog")
	}
	return nil
}

// checkReassembly frees the memory of a peer that has stopped in the middle of a
// message, or that is too slow while others wait.
func (s *Session) checkReassembly(elapsed time.Duration) error {
	if len(s.unfinished) == 0 || s.unfinished[0].claim.Waiting() {
		s.sinceGain, s.measured, s.gained = 0, 0, 0
		return nil
	}
	if s.sinceGain += elapsed; s.sinceGain >= s.cfg.StallTimeout {
		return s.stalled("a large message has made no progress")
	}
	if s.measured += elapsed; s.measured < s.cfg.StallTimeout {
		return nil
	}
	slow := float64(s.gained) < path.MinRate*s.measured.Seconds()
	if s.measured, s.gained = 0, 0; slow && s.shared.Reassembly.Contended() {
		return s.stalled("others need the memory of a large message that has been arriving at under 100 kbit/s")
	}
	return nil
}

func (s *Session) stalled(how string) error {
	return fmt.Errorf("%w: %s for %v", cause.ErrStalled, how, s.cfg.StallTimeout)
}
