package resume

import (
	"net/netip"
	"time"
)

// The idle connections that a reactor has dialled over one route rest, with few
// heartbeats, while one of them, the monitor, keeps the usual timeout. If that one loses
// the peer, the others probe at once. An accepted connection rests when its dialler does.
const (
	// restAfter is how long a connection has had no data before it rests.
	restAfter = time.Second
	// probeTicks is the least that a connection waits for the answer to its probe.
	probeTicks = 2
)

// Route is the way from a dialler to one listener.
type Route struct {
	Provider string
	Local    netip.Addr
	Remote   netip.AddrPort
}

// route is what the links on one Route know together.
type route struct {
	key     Route
	links   int
	monitor *Path
	// alarms counts the monitors that have lost the peer.
	alarms uint32
	// roundTrip is the latest monitor's.
	roundTrip time.Duration
}

// rest is one connection's part in that.
type rest struct {
	// route is nil on an accepted connection, and during a break.
	route *route
	// alarms is the route's count as last seen.
	alarms uint32
	// idle is how long no data has been on its way.
	idle time.Duration
	// active means that some has moved since the last tick.
	active, resting bool
}

func (p *Path) joinRoute(key Route) {
	s := p.cfg.Shared
	if s.routes == nil {
		s.routes = map[Route]*route{}
	}
	r := s.routes[key]
	if r == nil {
		r = &route{key: key}
		s.routes[key] = r
	}
	r.links++
	p.route, p.alarms = r, r.alarms
}

func (p *Path) leaveRoute() {
	r := p.route
	p.rest = rest{}
	if r == nil {
		return
	}
	if r.monitor == p {
		r.monitor = nil
	}
	r.links--
	if r.links == 0 {
		delete(p.cfg.Shared.routes, r.key)
	}
}

func (p *Path) raiseAlarm() {
	if p.route != nil && p.route.monitor == p {
		p.route.monitor = nil
		p.route.alarms++
	}
}

// announcedTimeout is the one that the peer's heartbeats must keep.
func (p *Path) announcedTimeout() time.Duration {
	if p.resting {
		return max(p.estimate.timeout(), p.silenceLimits.Resting)
	}
	return p.estimate.timeout()
}

func (p *Path) reviewRest(elapsed time.Duration) {
	p.idle, p.active = p.idle+elapsed, false
	if p.log.frames.Len()+p.link.waiting.Len() > 0 {
		p.idle = 0
	}
	covered := p.peer.Resting
	if p.route != nil {
		covered = p.coveredByMonitor()
	}
	mayRest := covered && p.idle >= restAfter && p.supervisor != nil && p.Flowing() && p.estimate.proven && !p.ended
	switch {
	case mayRest && !p.resting:
		p.resting = true
		p.beat()
	case p.resting && !mayRest:
		p.wake()
		p.active = false
		p.beat()
	}
	if p.route != nil {
		p.alarms = p.route.alarms
	}
}

// coveredByMonitor reports whether another connection shows that the route works. If
// there is no monitor, this one takes over.
func (p *Path) coveredByMonitor() bool {
	r := p.route
	if r.monitor == nil && p.Flowing() {
		r.monitor = p
	}
	if r.monitor == p && !p.resting {
		r.roundTrip = p.estimate.roundTrip
	}
	return r.monitor != p && p.alarms == r.alarms
}

// wake returns to the usual timeout. The route's silence counts towards it, so that
// work which comes during a cut is not held up by the rest before it.
func (p *Path) wake() {
	p.idle, p.active = 0, true
	if p.resting {
		p.endRest()
	}
}

func (p *Path) endRest() {
	p.resting = false
	v, r := &p.estimate, p.route
	var doubt time.Duration
	if r != nil {
		v.roundTrip = max(v.roundTrip, r.roundTrip)
		if p.alarms != r.alarms {
			doubt = v.timeout()
		} else if r.monitor != nil && r.monitor != p {
			doubt = r.monitor.liveness.Silence()
		}
	}
	probeTime := max(probeTicks*p.TickPeriod(), tripsPerTimeout*v.roundTrip)
	p.liveness.Forgive(min(doubt, v.timeout()-probeTime))
}
