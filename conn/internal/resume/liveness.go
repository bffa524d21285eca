package resume

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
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
	maxDoublings = 4
	// provingTrailers is more than a peer can send without hearing what followed our replay.
	provingTrailers = 6
)

// Supervisor decides how long a connection waits for a link that works.
type Supervisor interface {
	// MayResume reports whether this end could take another link.
	MayResume() bool
	// Broken is called at each tick in which no frames flow.
	Broken()
}

// Patience is how long an open connection bears silence that is no reason to redial.
type Patience struct {
	// Resting applies to an idle connection whose route is seen to work.
	Resting time.Duration
	// Last applies to a link that no other can follow. Zero means for ever.
	Last time.Duration
}

// liveness decides when a link has been silent for too long. It adds up ticks, not
// the clock, so that a process which was paused blames no link for it.
type liveness struct {
	base, peerTimeout time.Duration
	// roundTrip rises at once and falls slowly, and includes the time in queues.
	roundTrip time.Duration
	// doublings counts the times in a row that a link went silent before it was trusted.
	doublings int
	// outage runs from a break until a link is proven, which a handshake does not do.
	outage   time.Duration
	lastTick time.Time

	linkTimes
}

type linkTimes struct {
	age, sinceHeard, sinceBeat time.Duration
	quick, silent, sentData    bool
	// proven means that what we have sent since the last break is getting through.
	proven   bool
	trailers int
	// clockOffset turns our clock into the peer's, as of its last trailer.
	clockOffset uint32
	hasOffset   bool
}

func (v *liveness) timeout() time.Duration {
	return min(wire.MaxTimeout, max(v.base<<v.doublings, tripsPerTimeout*v.roundTrip))
}

func (v *liveness) trusted() bool {
	return v.proven && (v.quick || v.age > steadyTimeouts*v.timeout())
}

func (v *liveness) stamp(t *wire.Trailer, now uint32) {
	t.Clock, t.Echo, t.HasEcho = now, now+v.clockOffset, v.hasOffset
	v.sinceBeat = 0
}

// note takes in a trailer. Delivered means that it acknowledges more, or all.
func (v *liveness) note(t *wire.Trailer, now uint32, delivered bool) {
	v.peerTimeout, v.clockOffset, v.hasOffset = max(MinTimeout, t.Timeout), t.Clock-now, true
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

func (v *liveness) advance(elapsed time.Duration, now time.Time) {
	v.age += elapsed
	v.sinceHeard += elapsed
	if !v.proven {
		v.outage += elapsed
	}
	if v.trusted() {
		v.doublings = 0
	}
	// A busy loop drops ticks, and the peer's timeout does not wait for them.
	if v.sentData {
		v.sinceBeat += elapsed
	} else {
		v.sinceBeat += max(elapsed, now.Sub(v.lastTick))
	}
	v.lastTick, v.sentData = now, false
}

func (v *liveness) fallSilent() {
	if !v.trusted() {
		// The link may only be slow.
		v.doublings = min(maxDoublings, v.doublings+1)
	}
	v.silent, v.proven, v.trailers = true, false, 0
}

// TickPeriod returns the longest time between calls of Tick.
func (p *Path) TickPeriod() time.Duration {
	// The peer's timeout may be as short as MinTimeout.
	return min(p.cfg.Timeout/ticksPerTimeout, MinTimeout/beatsPerTimeout)
}

// Watch makes silence count from now on.
func (p *Path) Watch(by Supervisor, patience Patience) { p.supervisor, p.patience = by, patience }

// Silence returns how long the peer has given no sign on the latest link.
func (p *Path) Silence() time.Duration { return p.live.sinceHeard }

// Outage returns how long it is since a break, unless data has got through since.
func (p *Path) Outage() time.Duration { return p.live.outage }

// Last reports whether one of the ends can take no other link.
func (p *Path) Last() bool { return p.peer.Last || p.refusesLinks() }

// NoteLast takes the current link for the last, until the peer says otherwise on it.
func (p *Path) NoteLast() { p.peer.Last = true }

func (p *Path) refusesLinks() bool {
	return p.leaving || p.supervisor != nil && !p.supervisor.MayResume()
}

func (p *Path) heard() {
	p.live.sinceHeard = 0
	if p.live.silent {
		p.live.silent = false
		p.events.Writable()
	}
}

// Tick implements path.Path. A link that has stalled raises Failed, and so does one that
// falls silent, with cause.ErrPeerSilent. That one may be kept, and can come back.
func (p *Path) Tick(elapsed time.Duration) (alive bool, err error) {
	p.log.trim()
	p.tickCarrier(elapsed)
	p.live.advance(elapsed, p.cfg.Now())
	if p.leg != nil {
		p.reviewRest(elapsed)
		if p.live.sinceBeat+elapsed > p.beatPeriod() {
			p.beat()
		}
	}
	if p.supervisor == nil {
		return true, nil
	}
	if !p.Flowing() {
		p.supervisor.Broken()
	}
	return true, p.checkSilence()
}

func (p *Path) tickCarrier(elapsed time.Duration) {
	if p.leg == nil || !p.leg.carrier.Sending() {
		return
	}
	alive, err := p.leg.carrier.Tick(elapsed)
	if err != nil {
		p.events.Failed(err)
	} else if alive {
		p.heard()
	}
}

func (p *Path) beatPeriod() time.Duration {
	timeout := min(p.announcedTimeout(), p.live.peerTimeout)
	if p.resting && !p.cfg.Dialled {
		// Its replies to the dialler's heartbeats then come first, and take the place of its own.
		return timeout / (beatsPerTimeout - 1)
	}
	return timeout / beatsPerTimeout
}

func (p *Path) beat() {
	p.live.sinceBeat = 0
	p.leg.carrier.Announce(p.status)
	p.leg.carrier.SendControl()
	p.events.Writable()
}

// checkSilence returns an error only for a link that no other can follow.
func (p *Path) checkSilence() error {
	limit := p.announcedTimeout()
	if p.resting && p.peer.Resting {
		limit = max(p.live.timeout(), min(limit, p.live.peerTimeout))
	}
	switch {
	case p.leg == nil || p.live.silent || p.live.sinceHeard <= min(limit, cmp.Or(p.patience.Last, limit)):
	case !p.Last():
		p.live.fallSilent()
		p.resting = false
		p.raiseAlarm()
		p.events.Failed(silentFor(limit))
	case p.patience.Last > 0 && p.live.sinceHeard > p.patience.Last:
		return silentFor(p.patience.Last)
	}
	return nil
}

func silentFor(limit time.Duration) error {
	return fmt.Errorf("%w: nothing heard for %v", cause.ErrPeerSilent, limit)
}
