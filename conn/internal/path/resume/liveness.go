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
	// maxRoundTrip bounds a sample, which a long queue or a pause can stretch.
	maxRoundTrip = 4 * time.Second
	// A link is slow if no round trip on it has been under this fraction of the least
	// timeout, and it must then work for steadyTimeouts to be trusted.
	quickFraction  = 16
	steadyTimeouts = 16
	// maxDoublings bounds how far false alarms raise the timeout.
	maxDoublings = 6
	// provingTrailers is more than a peer can send without hearing from us.
	provingTrailers = 4
)

// liveness decides when a link has been silent for too long. It adds up ticks, not
// the clock, so that a process which was paused blames no link for it.
type liveness struct {
	base, peerTimeout time.Duration
	// roundTrip rises at once and falls slowly, and includes the time in queues.
	roundTrip time.Duration
	// doublings counts the links in a row that went silent before they were trusted.
	doublings int

	linkTimes
}

type linkTimes struct {
	age, sinceHeard, sinceBeat time.Duration
	quick                      bool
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
		sample := min(max(0, time.Duration(int32(now-t.Echo))*time.Millisecond), maxRoundTrip)
		v.roundTrip, v.quick = max(sample, v.roundTrip+(sample-v.roundTrip)/4), v.quick || sample < v.base/quickFraction
	}
}

// tick reports whether a heartbeat is due, and whether the link counts as broken.
func (v *liveness) tick(elapsed time.Duration) (beat, silent bool) {
	v.age, v.sinceHeard, v.sinceBeat = v.age+elapsed, v.sinceHeard+elapsed, v.sinceBeat+elapsed
	trusted := v.proven && (v.quick || v.age > steadyTimeouts*v.timeout())
	if trusted {
		v.doublings = 0
	}
	timeout := v.timeout()
	if v.sinceHeard <= timeout {
		return v.sinceBeat+elapsed > min(timeout, v.peerTimeout)/beatsPerTimeout, false
	}
	if !trusted {
		// The link may only be slow.
		v.doublings = min(maxDoublings, v.doublings+1)
	}
	return false, true
}
