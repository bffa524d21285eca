package flow

import (
	"cmp"
	"time"
)

const (
	// MinTimeout is the shortest time that a peer may be silent, so that none can make us spin.
	MinTimeout = 300 * time.Millisecond
	// BeatsPerTimeout is how many heartbeats there are in that time.
	BeatsPerTimeout = 3
	ticksPerTimeout = 15
)

// Liveness decides when to send a heartbeat, and when a peer has been silent for too
// long. It adds up ticks, not the clock, so that a loop which was held up blames no peer.
type Liveness struct {
	// Timeout is the longest time without a sign of the peer, and Heartbeat the shorter
	// of that and the peer's own. Zero means that there is none.
	Timeout, Heartbeat time.Duration

	sinceHeard, sinceSent time.Duration
}

// TickPeriod returns the time between calls of Tick, which is at most longest.
func (l *Liveness) TickPeriod(longest time.Duration) time.Duration {
	return min(longest, cmp.Or(l.Heartbeat/ticksPerTimeout, longest))
}

// MaxDelay returns how long a heartbeat may wait behind other work.
func (l *Liveness) MaxDelay() time.Duration {
	return min(time.Second, cmp.Or(l.Heartbeat/BeatsPerTimeout, time.Second))
}

// Stagger brings the first heartbeat forward by a fraction of its period, which keeps
// thousands of them out of one tick.
func (l *Liveness) Stagger(fraction float64) {
	l.sinceSent = time.Duration(fraction * float64(l.Heartbeat/BeatsPerTimeout))
}

// Heard records a sign of the peer.
func (l *Liveness) Heard() { l.sinceHeard = 0 }

// Sent records a frame of ours, which stands for a heartbeat.
func (l *Liveness) Sent() { l.sinceSent = 0 }

// Missed records time that no tick will count. It brings the next heartbeat forward, because
// the peer's timeout does not wait for our ticks.
func (l *Liveness) Missed(d time.Duration) { l.sinceSent += max(0, d) }

// Forgive shortens the silence to at most d.
func (l *Liveness) Forgive(d time.Duration) { l.sinceHeard = min(l.sinceHeard, max(0, d)) }

// Silence returns the time since Heard.
func (l *Liveness) Silence() time.Duration { return l.sinceHeard }

// Tick reports whether a heartbeat is due, and whether the peer's time would be over
// before the next tick.
func (l *Liveness) Tick(elapsed time.Duration) (beat, silent bool) {
	l.sinceHeard += elapsed
	l.sinceSent += elapsed
	beat = l.Heartbeat > 0 && l.sinceSent+elapsed/2 >= l.Heartbeat/BeatsPerTimeout
	if beat {
		l.sinceSent = 0
	}
	return beat, l.Timeout > 0 && l.sinceHeard+elapsed >= l.Timeout
}
