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
	// tracks has one for each provider that is open. The second starts when the first
	// has nothing left to try, or has had its head start.
	tracks []*track
	// afterPairing is the fallback's track if pairing has taken its place among those. It
	// gets each address at which pairing fails. Pairing needs no head start, since it has
	// limits of its own and waits for the same TCP port.
	afterPairing *track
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
	// unavailable is why the preferred provider has no track.
	unavailable error
}

// track is the attempts on one provider.
type track struct {
	provider *device.Provider
	queue    []netip.AddrPort
	last     netip.AddrPort
	running  int
	// delayed holds back the next attempt, until timer fires or one fails.
	delayed bool
	timer   verbs.Timer
}

func (tr *track) String() string {
	if tr.provider.Paired {
		return "pairing"
	}
	return tr.provider.Name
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
		if p.Index > 0 && (d.purpose == toProbe || (d.cfg.Immediate && len(r.tracks) > 0)) {
			break
		}
		r.tracks = append(r.tracks, r.newTrack(p))
	}
	// A raw peer is likely another RDMA program, whose TCP port is something else.
	r.insists = len(r.tracks) > 1 && d.cfg.Raw != nil
	f := d.network.fallbacks.recall(d.dialTarget(), d.network.loop.Now())
	slow := f != nil && f.slow && d.purpose != toProbe
	switch {
	case paired == nil || d.cfg.Raw != nil || !stack.HasPorts() || (slow && !f.paired):
	case len(r.tracks) == 1:
		r.tracks = append(r.tracks, r.newTrack(paired))
	default:
		r.afterPairing, r.tracks[1] = r.tracks[1], r.newTrack(paired)
	}
	if len(r.tracks) == 1 || r.insists {
		return
	}
	r.headStart = d.network.loop.NewTimer(func() {
		r.secondStarted = true
		r.advance()
	})
	if slow {
		r.remembered = f
		slices.Reverse(r.tracks)
	}
}

// planPortPair is plan for a dial that may only pair.
func (r *race) planPortPair(paired *device.Provider) {
	if paired == nil {
		r.failures = append(r.failures, failure{event: fsm.Fail, state: fsm.ResolvingAddr, err: errNoPairing})
		return
	}
	r.tracks = []*track{r.newTrack(paired)}
}

var errNoPairing = fmt.Errorf("PortPair is set, but the reactor has no RDMA device or does not pair: %w", errors.ErrUnsupported)

func (r *race) newTrack(p *device.Provider) *track {
	tr := &track{provider: p}
	tr.timer = r.dialer.network.loop.NewTimer(func() {
		tr.delayed = false
		r.advance()
	})
	return tr
}

func (s *schedule) allTracks() []*track {
	if s.afterPairing == nil {
		return s.tracks
	}
	return append(slices.Clip(s.tracks), s.afterPairing)
}

// passOn gives the fallback an address that an attempt has failed at, if it waits for that.
func (s *schedule) passOn(a *attempt, f failure) {
	switch {
	case s.releases(a, f.err):
		s.tracks[1].queue = append(s.tracks[1].queue, a.remote)
	case s.passedOn(f):
		s.afterPairing.queue = append(s.afterPairing.queue, a.remote)
	}
}

// passedOn reports whether a failure is one of pairing that the fallback follows.
func (s *schedule) passedOn(f failure) bool {
	return s.afterPairing != nil && f.track != nil && f.track.provider.Paired && f.refusal == nil
}

func (s *schedule) add(addr netip.AddrPort, host string) {
	if s.known[addr] != "" {
		return
	}
	s.known[addr] = host
	for i, tr := range s.tracks {
		if i == 0 || !s.insists {
			tr.queue = append(tr.queue, addr)
		}
	}
}

// releases reports whether an attempt's failure lets the fallback have its address.
func (s *schedule) releases(a *attempt, err error) bool {
	return s.insists && a.track == s.tracks[0] && a.state != fsm.Connecting && matchesAny(err, noDeviceErrors)
}

var noDeviceErrors = []error{syscall.ENODEV, syscall.EADDRNOTAVAIL, errors.ErrUnsupported}

// skip drops the attempts on an address that have not started.
func (s *schedule) skip(addr netip.AddrPort) {
	for _, tr := range s.allTracks() {
		tr.queue = slices.DeleteFunc(tr.queue, func(other netip.AddrPort) bool { return other == addr })
	}
}

func (s *schedule) queued() (n int) {
	for _, tr := range s.allTracks() {
		n += len(tr.queue)
	}
	return n
}

// dueTrack returns a track whose next attempt should start now, or nil.
func (s *schedule) dueTrack() *track {
	for i, tr := range s.allTracks() {
		first := s.tracks[0]
		if len(tr.queue) > 0 && !tr.delayed && (i != 1 || s.secondStarted || first.running+len(first.queue) == 0) {
			return tr
		}
	}
	return nil
}

// next takes an address off the queue. It changes family if it can, so that a family
// which is broken costs one delay. It does not start with notFirst.
func (tr *track) next(notFirst netip.AddrPort) netip.AddrPort {
	i := 0
	if tr.last.IsValid() {
		i = max(0, slices.IndexFunc(tr.queue, func(addr netip.AddrPort) bool { return addr.Addr().Is4() != tr.last.Addr().Is4() }))
	} else if len(tr.queue) > 1 && tr.queue[0] == notFirst {
		i = 1
	}
	tr.last = tr.queue[i]
	tr.queue = slices.Delete(tr.queue, i, i+1)
	return tr.last
}

func (r *race) started(tr *track) {
	tr.delayed = true
	tr.timer.Reset(AttemptDelay)
	if r.headStart != nil && r.headStartEnds.IsZero() {
		r.headStartEnds = r.dialer.network.loop.Now().Add(AttemptDelay)
		r.headStart.Reset(AttemptDelay)
	}
}

func (*schedule) ended(tr *track) { tr.running, tr.delayed = tr.running-1, false }

// pauseForSetUp stops the clock of the head start, once, while a queue pair is made.
func (r *race) pauseForSetUp(tr *track) (resume func()) {
	if r.headStart == nil || r.allowed || r.secondStarted || tr != r.tracks[0] {
		return func() {}
	}
	r.allowed = true
	on := r.dialer.network.loop
	left := r.headStartEnds.Sub(on.Now())
	r.headStart.Reset(left + setUpAllowance)
	return func() { r.headStart.Reset(min(left, r.headStartEnds.Add(setUpAllowance).Sub(on.Now()))) }
}

func (s *schedule) stopSchedule() {
	for _, tr := range s.allTracks() {
		tr.timer.Stop()
	}
	if s.headStart != nil {
		s.headStart.Stop()
	}
}
