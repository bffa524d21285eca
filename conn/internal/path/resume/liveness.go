package resume

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

const (
	// MinTimeout is the shortest timeout, so that no peer can make us spin.
	MinTimeout = 300 * time.Millisecond

	beatsPerTimeout = 3
	ticksPerTimeout = 7
	// tripsPerTimeout leaves a round trip room to vary.
	tripsPerTimeout = 4
	// maxDoublings bounds how far false alarms raise the timeout.
	maxDoublings = 6
	// provingTrailers is more than a peer can send without hearing from us.
	provingTrailers = 4
)

// liveness decides when a link has been silent for too long. It adds up ticks, not
// the clock, so that a process which was paused blames no link for it.
type liveness struct {
	base, peerTimeout time.Duration
	// roundTrip is smoothed, and includes the time in queues.
	roundTrip time.Duration
	// doublings counts the links in a row that went silent before they were proven.
	doublings int

	linkTimes
}

type linkTimes struct {
	sinceHeard, sinceBeat time.Duration
	// proven means that the link has carried a data frame, or enough trailers.
	proven   bool
	trailers int
	// clockOffset turns our clock into the peer's, as of its last trailer.
	clockOffset uint32
	hasOffset   bool
}

func (v *liveness) timeout() time.Duration {
	return min(wire.MaxTimeout, max(v.base<<v.doublings, tripsPerTimeout*v.roundTrip))
}

func (v *liveness) stamp(t *wire.Trailer, now uint32) {
	t.Timeout, t.Clock, t.Echo, t.HasEcho = v.timeout(), now, now+v.clockOffset, v.hasOffset
}

func (v *liveness) note(t *wire.Trailer, now uint32) {
	v.peerTimeout, v.clockOffset, v.hasOffset = max(MinTimeout, t.Timeout), t.Clock-now, true
	v.trailers++
	v.proven = v.proven || v.trailers >= provingTrailers
	if t.HasEcho {
		// A longer sample is that of a pause, and a negative one of rounding.
		sample := min(max(0, time.Duration(int32(now-t.Echo))*time.Millisecond), v.timeout())
		v.roundTrip += (sample - v.roundTrip) / 4
	}
}

// tick reports whether a heartbeat is due, and whether the link counts as broken.
func (v *liveness) tick(elapsed time.Duration) (beat, silent bool) {
	v.sinceHeard, v.sinceBeat = v.sinceHeard+elapsed, v.sinceBeat+elapsed
	if v.proven {
		v.doublings = 0
	}
	timeout := v.timeout()
	if v.sinceHeard <= timeout {
		return v.sinceBeat+elapsed > min(timeout, v.peerTimeout)/beatsPerTimeout, false
	}
	if !v.proven {
		// Perhaps one frame takes longer than the timeout.
		v.doublings = min(maxDoublings, v.doublings+1)
	}
	return false, true
}
