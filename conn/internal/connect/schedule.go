package connect

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// AttemptDelay is how long an attempt runs before the next one starts beside it
	// (RFC 8305, section 5).
	AttemptDelay = 250 * time.Millisecond
	// setUpAllowance is how much of our own time in the driver is not held against the
	// first provider. The first queue pair on a device also pays for its pool.
	setUpAllowance = 500 * time.Millisecond
)

// schedule says which of a race's attempts starts when.
type schedule struct {
	// lanes has one for each provider that is open. The second starts when the first
	// has nothing left to try, or has had its head start.
	lanes []*lane
	// afterPairing is the fallback's lane if pairing has taken its place among those. It
	// gets each address at which pairing fails. Pairing needs no head start, since it has
	// limits of its own and waits for the same TCP port.
	afterPairing *lane
	// known has the host that led to each address.
	known map[netip.AddrPort]string
	// headStart ends at headStartEnds, which is zero before the first attempt.
	headStart     verbs.Timer
	headStartEnds time.Time
	// allowed means that the head start has been extended, and secondStarted that
	// it is over.
	allowed, secondStarted bool
	// remembered is the fallback that puts the preferred provider second, if any.
	remembered *fallback
	// insists means that the fallback gets only the addresses which no device reaches.
	insists bool
	// unavailable is why the preferred provider has no lane.
	unavailable error
}

// lane is the attempts on one provider.
type lane struct {
	provider *device.Provider
	queue    []netip.AddrPort
	last     netip.AddrPort
	running  int
	// delayed holds back the next attempt, until timer fires or one fails.
	delayed bool
	timer   verbs.Timer
}

func (ln *lane) String() string {
	if ln.provider.Paired {
		return "pairing"
	}
	return ln.provider.Name
}

func (r *race) plan() {
	d := r.dialer
	r.known = map[netip.AddrPort]string{}
	hub := d.network.engine.Hub()
	paired, stack := hub.Pairing()
	if d.cfg.Options.PortPair != 0 {
		r.planPortPair(paired)
		return
	}
	for _, p := range hub.Providers() {
		if p.Err != nil {
			r.unavailable = p.Err
			continue
		}
		// The fallback has no immediate data, and is asked only in order to say so.
		if p.Index > 0 && (d.purpose == toProbe || (d.cfg.Immediate && len(r.lanes) > 0)) {
			break
		}
		r.lanes = append(r.lanes, r.newLane(p))
	}
	// A raw peer is likely another RDMA program, whose TCP port is something else.
	r.insists = len(r.lanes) > 1 && d.cfg.Raw != nil
	f := d.network.fallbacks.recall(d.place(), d.network.loop.Now())
	slow := f != nil && f.slow && d.purpose != toProbe
	switch {
	case paired == nil || d.cfg.Raw != nil || !stack.HasPorts() || (slow && !f.paired):
	case len(r.lanes) == 1:
		r.lanes = append(r.lanes, r.newLane(paired))
	default:
		r.afterPairing, r.lanes[1] = r.lanes[1], r.newLane(paired)
	}
	if len(r.lanes) == 1 || r.insists {
		return
	}
	r.headStart = d.network.loop.NewTimer(func() {
		r.secondStarted = true
		r.advance()
	})
	if slow {
		r.remembered = f
		slices.Reverse(r.lanes)
	}
}

// planPortPair is plan for a dial that may only pair.
func (r *race) planPortPair(paired *device.Provider) {
	if paired == nil {
		r.failures = append(r.failures, failure{event: fsm.Fail, state: fsm.ResolvingAddr, err: errNoPairing})
		return
	}
	r.lanes = []*lane{r.newLane(paired)}
}

var errNoPairing = fmt.Errorf("PortPair is set, but the reactor has no RDMA device or does not pair: %w", errors.ErrUnsupported)

func (r *race) newLane(p *device.Provider) *lane {
	ln := &lane{provider: p}
	ln.timer = r.dialer.network.loop.NewTimer(func() {
		ln.delayed = false
		r.advance()
	})
	return ln
}

func (s *schedule) allLanes() []*lane {
	if s.afterPairing == nil {
		return s.lanes
	}
	return append(slices.Clip(s.lanes), s.afterPairing)
}

// passOn gives the fallback an address that an attempt has failed at, if it waits for that.
func (s *schedule) passOn(a *attempt, f failure) {
	switch {
	case s.releases(a, f.err):
		s.lanes[1].queue = append(s.lanes[1].queue, a.remote)
	case s.passedOn(f):
		s.afterPairing.queue = append(s.afterPairing.queue, a.remote)
	}
}

// passedOn reports whether a failure is one of pairing that the fallback follows.
func (s *schedule) passedOn(f failure) bool {
	return s.afterPairing != nil && f.lane != nil && f.lane.provider.Paired && f.refusal == nil
}

func (s *schedule) add(addr netip.AddrPort, host string) {
	if s.known[addr] != "" {
		return
	}
	s.known[addr] = host
	for i, ln := range s.lanes {
		if i == 0 || !s.insists {
			ln.queue = append(ln.queue, addr)
		}
	}
}

// releases reports whether an attempt's failure lets the fallback have its address.
func (s *schedule) releases(a *attempt, err error) bool {
	return s.insists && a.lane == s.lanes[0] && a.state != fsm.Connecting && matchesAny(err, noDeviceErrors)
}

var noDeviceErrors = []error{syscall.ENODEV, syscall.EADDRNOTAVAIL, errors.ErrUnsupported}

// skip drops the attempts on an address that have not started.
func (s *schedule) skip(addr netip.AddrPort) {
	for _, ln := range s.allLanes() {
		ln.queue = slices.DeleteFunc(ln.queue, func(other netip.AddrPort) bool { return other == addr })
	}
}

func (s *schedule) queued() (n int) {
	for _, ln := range s.allLanes() {
		n += len(ln.queue)
	}
	return n
}

// dueLane returns a lane whose next attempt should start now, or nil.
func (s *schedule) dueLane() *lane {
	for i, ln := range s.allLanes() {
		first := s.lanes[0]
		if len(ln.queue) > 0 && !ln.delayed && (i != 1 || s.secondStarted || first.running+len(first.queue) == 0) {
			return ln
		}
	}
	return nil
}

// next takes an address off the queue. It changes family if it can, so that a family
// which is broken costs one delay. It does not start with notFirst.
func (ln *lane) next(notFirst netip.AddrPort) netip.AddrPort {
	i := 0
	if ln.last.IsValid() {
		i = max(0, slices.IndexFunc(ln.queue, func(addr netip.AddrPort) bool { return addr.Addr().Is4() != ln.last.Addr().Is4() }))
	} else if len(ln.queue) > 1 && ln.queue[0] == notFirst {
		i = 1
	}
	ln.last = ln.queue[i]
	ln.queue = slices.Delete(ln.queue, i, i+1)
	return ln.last
}

func (r *race) started(ln *lane) {
	ln.delayed = true
	ln.timer.Reset(AttemptDelay)
	if r.headStart != nil && r.headStartEnds.IsZero() {
		r.headStartEnds = r.dialer.network.loop.Now().Add(AttemptDelay)
		r.headStart.Reset(AttemptDelay)
	}
}

func (*schedule) ended(ln *lane) { ln.running, ln.delayed = ln.running-1, false }

// pauseForSetUp stops the clock of the head start, once, while a queue pair is made.
func (r *race) pauseForSetUp(ln *lane) (resume func()) {
	if r.headStart == nil || r.allowed || r.secondStarted || ln != r.lanes[0] {
		return func() {}
	}
	r.allowed = true
	on := r.dialer.network.loop
	left := r.headStartEnds.Sub(on.Now())
	r.headStart.Reset(left + setUpAllowance)
	return func() { r.headStart.Reset(min(left, r.headStartEnds.Add(setUpAllowance).Sub(on.Now()))) }
}

func (s *schedule) stopSchedule() {
	for _, ln := range s.allLanes() {
		ln.timer.Stop()
	}
	if s.headStart != nil {
		s.headStart.Stop()
	}
}
