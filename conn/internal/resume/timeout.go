package resume

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

const (
	// tripsPerTimeout leaves a round trip room to vary.
	tripsPerTimeout = 4
	// maxRoundTrip bounds a sample, which a long queue or a pause can stretch.
	maxRoundTrip = 4 * time.Second
	// A link is slow if no round trip on it has been under this fraction of the least
	// timeout, and it must then work for steadyTimeouts to be trusted.
	quickFraction  = 16
	steadyTimeouts = 16
	// maxDoublings bounds how far false alarms raise the timeout.
	maxDoublings = 4
	// provingTrailers is more than a peer can send without hearing what followed our replay.
	provingTrailers = 6
)

// estimate is what the links have shown of the way to the peer, and so how long one may be silent.
type estimate struct {
	base, peerTimeout time.Duration
	// roundTrip rises at once and falls slowly, and includes the time in queues.
	roundTrip time.Duration
	// doublings counts the times in a row that a link went silent before it was trusted.
	doublings int
	// outage runs from a break until a link is proven, which a handshake does not do.
	outage time.Duration

	linkTimes
}

type linkTimes struct {
	age           time.Duration
	quick, silent bool
	// proven means that what we have sent since the last break is getting through.
	proven   bool
	trailers int
	// clockOffset turns our clock into the peer's, as of its last trailer.
	clockOffset uint32
	hasOffset   bool
}

func (v *estimate) timeout() time.Duration {
	return min(wire.MaxTimeout, max(v.base<<v.doublings, tripsPerTimeout*v.roundTrip))
}

func (v *estimate) trusted() bool {
	return v.proven && (v.quick || v.age > steadyTimeouts*v.timeout())
}

func (v *estimate) stamp(t *wire.Trailer, now uint32) {
	t.Clock, t.Echo, t.HasEcho = now, now+v.clockOffset, v.hasOffset
}

// note takes in a trailer. Delivered means that it acknowledges more, or all.
func (v *estimate) note(t *wire.Trailer, now uint32, delivered bool) {
	v.peerTimeout, v.clockOffset, v.hasOffset = max(flow.MinTimeout, t.Timeout), t.Clock-now, true
	v.trailers++
	if delivered || v.trailers >= provingTrailers {
		v.proven, v.outage = true, 0
	}
	if t.HasEcho {
		sample := min(max(0, time.Duration(int32(now-t.Echo))*time.Millisecond), maxRoundTrip)
		v.roundTrip = max(sample, v.roundTrip+(sample-v.roundTrip)/4)
		v.quick = v.quick || sample < v.base/quickFraction
	}
}

func (v *estimate) advance(elapsed time.Duration) {
	v.age += elapsed
	if !v.proven {
		v.outage += elapsed
	}
	if v.trusted() {
		v.doublings = 0
	}
}

func (v *estimate) fallSilent() {
	if !v.trusted() {
		// The link may only be slow.
		v.doublings = min(maxDoublings, v.doublings+1)
	}
	v.silent, v.proven, v.trailers = true, false, 0
}
