package resume

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
)

const ticksPerTimeout = 7

// Supervisor decides how long a connection waits for a link that works.
type Supervisor interface {
	// MayResume reports whether this end could take another link.
	MayResume() bool
	// Broken is called at each tick in which no frames flow.
	Broken()
}

// SilenceLimits is how long an open connection bears silence that is no reason to redial.
type SilenceLimits struct {
	// Resting applies to an idle connection whose route is seen to work.
	Resting time.Duration
	// Last applies to a link that no other can follow. Zero means for ever.
	Last time.Duration
}

// TickPeriod returns the longest time between calls of Tick.
func (p *Path) TickPeriod() time.Duration {
	// The peer's timeout may be as short as flow.MinTimeout.
	return min(p.cfg.Timeout/ticksPerTimeout, flow.MinTimeout/flow.BeatsPerTimeout)
}

// Watch makes silence count from now on.
func (p *Path) Watch(by Supervisor, limits SilenceLimits) {
	p.supervisor, p.silenceLimits = by, limits
}

// Silence returns how long the peer has given no sign on the latest link.
func (p *Path) Silence() time.Duration { return p.liveness.Silence() }

// Outage returns how long it is since a break, unless data has got through since.
func (p *Path) Outage() time.Duration { return p.estimate.outage }

// Last reports whether one of the ends can take no other link.
func (p *Path) Last() bool { return p.peer.Last || p.refusesLinks() }

// NoteLast takes the current link for the last, until the peer says otherwise on it.
func (p *Path) NoteLast() { p.peer.Last = true }

func (p *Path) refusesLinks() bool {
	return p.leaving || p.supervisor != nil && !p.supervisor.MayResume()
}

// EverHeard reports whether a frame has come from the peer.
func (p *Path) EverHeard() bool { return p.everHeard }

func (p *Path) heard() {
	p.liveness.Heard()
	if p.estimate.silent {
		p.estimate.silent = false
		p.events.Writable()
	}
}

// Tick implements path.Path. A link that has stalled raises Failed, and so does one that
// falls silent, with cause.ErrPeerSilent. That one may be kept, and can come back.
func (p *Path) Tick(elapsed time.Duration) (alive bool, err error) {
	p.log.trim()
	p.tickCarrier(elapsed)
	p.estimate.advance(elapsed)
	beat := p.tickLiveness(elapsed)
	if p.link != nil {
		p.reviewRest(elapsed)
		if beat {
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
	if p.link == nil || !p.link.below.Sending() {
		return
	}
	alive, err := p.link.below.Tick(elapsed)
	if err != nil {
		p.events.Failed(err)
	} else if alive {
		p.heard()
	}
}

// tickLiveness reports whether a heartbeat is due.
func (p *Path) tickLiveness(elapsed time.Duration) (beat bool) {
	l, now := &p.liveness, p.cfg.Now()
	if !p.sentData {
		// A busy loop drops ticks.
		l.Missed(now.Sub(p.lastTick) - elapsed)
	}
	p.lastTick, p.sentData = now, false
	l.Heartbeat = min(p.announcedTimeout(), p.estimate.peerTimeout)
	if p.resting && !p.cfg.Dialled {
		// Its replies to the dialler's heartbeats then come first, and take the place of its own.
		l.Heartbeat += l.Heartbeat / 2
	}
	beat, _ = l.Tick(elapsed)
	return beat
}

func (p *Path) beat() {
	p.liveness.Sent()
	p.link.below.Announce(p.status)
	p.link.below.SendControl()
	p.events.Writable()
}

// checkSilence returns an error only for a link that no other can follow.
func (p *Path) checkSilence() error {
	limit := p.announcedTimeout()
	if p.resting && p.peer.Resting {
		limit = max(p.estimate.timeout(), min(limit, p.estimate.peerTimeout))
	}
	switch {
	case p.link == nil || p.estimate.silent || p.liveness.Silence() <= min(limit, cmp.Or(p.silenceLimits.Last, limit)):
	case !p.Last():
		p.estimate.fallSilent()
		p.resting = false
		p.raiseAlarm()
		p.events.Failed(silentFor(limit))
	case p.silenceLimits.Last > 0 && p.liveness.Silence() > p.silenceLimits.Last:
		return silentFor(p.silenceLimits.Last)
	}
	return nil
}

func silentFor(limit time.Duration) error {
	return fmt.Errorf("%w: nothing heard for %v", cause.ErrPeerSilent, limit)
}
