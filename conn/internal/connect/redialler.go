package connect

import (
	"errors"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// roundPeriod is how soon a round starts beside one that has had no answer, since
	// transports wait ever longer before they ask again.
	roundPeriod = time.Second
	// longestDelay bounds the wait after a round that has failed.
	longestDelay = 500 * time.Millisecond
	// A server counts as gone when its port has been closed for one of these times. The
	// second outlasts a listener's wait for a device that has come back.
	closedAfterDisconnect = time.Second
	closedAfterFailure    = 6 * time.Second

	// The preferred provider is probed probesPerPeriod times in Config.HealthyAfter, and
	// after failures as seldom as once in idlePeriods.
	probesPerPeriod = 4
	idlePeriods     = 3
	// A link that breaks within flapPeriods of a return to it doubles the probes that the
	// next return needs, up to maxProbes.
	flapPeriods = 10
	maxProbes   = 64 * probesPerPeriod
)

var (
	errNoListener = errors.New("nothing listens on its port")
	errUnknown    = errors.New("it has restarted, or has ended the connection")
)

// Resumer is a resumable connection that was dialled.
type Resumer interface {
	// Dial runs a dialer's one round. It ends with a call of Connected or of failed.
	Dial(present func(Owner) *Dialer, failed func()) (cancel func())
	// Gone says that the server no longer has the connection. A nil reason means that it
	// had ended cleanly there.
	Gone(why error)
}

// Redialler gets a resumable connection its links: one after each break, and one on
// the preferred provider when that has been healthy for a while.
type Redialler struct {
	first  *Dialer
	owner  Resumer
	ticket ticket
	timer  verbs.Timer
	redial Redial
	// rounds holds up to two. The older waits out a slow network, and the newer finds
	// one that has come back.
	rounds []*round

	// linkedAt is when the current link came, and zero during a break.
	linkedAt time.Time
	// closedSince is when the server's port was first found closed, and closedFor how
	// long that may last.
	closedSince time.Time
	closedFor   time.Duration

	// goodProbes counts those in a row, of neededProbes.
	goodProbes, neededProbes int
	probeDelay               time.Duration
	// returned means that the current link came from a probe.
	returned bool
}

type round struct {
	dialer *Dialer
	cancel func()
}

// NewRedialler takes the ticket of the dial's link.
func (d *Dialer) NewRedialler(l *Link, tokens Tokens, owner Resumer) *Redialler {
	r := &Redialler{
		first: d, owner: owner, ticket: ticket{id: l.Ticket.ID, tokens: tokens},
		redial: NewRedial(d.network.loop, nil, 0), neededProbes: probesPerPeriod,
	}
	r.timer = d.network.loop.NewTimer(r.due)
	r.use(l)
	return r
}

func (r *Redialler) now() time.Time { return r.first.network.loop.Now() }

func (r *Redialler) use(l *Link) {
	r.stop()
	r.ticket.use(l)
	r.linkedAt, r.goodProbes, r.probeDelay = r.now(), 0, r.first.cfg.HealthyAfter/probesPerPeriod
	if l.provider.Index > 0 && l.network.preferred().Err == nil {
		r.timer.Reset(r.probeDelay)
	}
}

func (r *Redialler) stop() {
	r.timer.Stop()
	for _, round := range r.rounds {
		round.cancel()
	}
	r.rounds = nil
}

// Lost starts to look for another link.
func (r *Redialler) Lost(why error) {
	r.stop()
	lasted := r.now().Sub(r.linkedAt)
	if r.returned && lasted/flapPeriods < r.first.cfg.HealthyAfter {
		r.neededProbes = min(maxProbes, 2*r.neededProbes)
	} else if r.returned {
		r.neededProbes = probesPerPeriod
	}
	r.linkedAt, r.returned, r.closedSince, r.closedFor = time.Time{}, false, time.Time{}, closedAfterFailure
	if errors.Is(why, cause.ErrPeerDisconnected) {
		r.closedFor = closedAfterDisconnect
	}
	if lasted < longestDelay {
		r.retryLater()
		return
	}
	r.redial.Reset()
	r.timer.Reset(0)
}

func (r *Redialler) retryLater() {
	// The default schedule never stops.
	delay, _ := r.redial.Next()
	r.timer.Reset(min(delay, longestDelay))
}

func (r *Redialler) due() {
	if !r.linkedAt.IsZero() {
		r.start(toProbe)
		return
	}
	if len(r.rounds) == 2 {
		r.rounds[1].cancel()
		r.rounds = r.rounds[:1]
	}
	r.timer.Reset(roundPeriod)
	r.start(toResume)
}

func (r *Redialler) start(purpose purpose) {
	next, first := new(round), r.first
	r.rounds = append(r.rounds, next)
	next.cancel = r.owner.Dial(func(owner Owner) *Dialer {
		cfg := *first.cfg
		cfg.NoRetry, cfg.Reconnect = true, false
		next.dialer = first.network.NewDialer(&cfg, owner, first.counters, first.targets, first.Name)
		next.dialer.resuming = resuming{ticket: &r.ticket, purpose: purpose}
		return next.dialer
	}, func() { r.failed(next.dialer) })
}

// take forgets a round, and reports whether it was still wanted.
func (r *Redialler) take(d *Dialer) bool {
	before := len(r.rounds)
	r.rounds = slices.DeleteFunc(r.rounds, func(other *round) bool { return other.dialer == d })
	return len(r.rounds) < before && d.purpose != toAbort
}

func (r *Redialler) failed(d *Dialer) {
	switch {
	case !r.take(d):
	case d.purpose == toProbe:
		r.goodProbes, r.probeDelay = 0, min(2*r.probeDelay, idlePeriods*r.first.cfg.HealthyAfter)
		r.timer.Reset(r.probeDelay)
	case d.verdict == closedCleanly:
		r.owner.Gone(nil)
	case d.verdict == forgotten:
		r.owner.Gone(errUnknown)
	case d.verdict != noListener:
		r.closedSince, r.closedFor = time.Time{}, closedAfterFailure
		r.retryLater()
	case r.closedSince.IsZero():
		r.closedSince = r.now()
		r.retryLater()
	case r.now().Sub(r.closedSince) < r.closedFor:
		r.retryLater()
	default:
		r.owner.Gone(errNoListener)
	}
}

// Connected reports whether the connection is to move to a round's link.
func (r *Redialler) Connected(d *Dialer, l *Link) bool {
	if !r.take(d) {
		return false
	}
	if d.purpose == toProbe && r.goodProbes < r.neededProbes {
		r.goodProbes, r.probeDelay = r.goodProbes+1, r.first.cfg.HealthyAfter/probesPerPeriod
		r.timer.Reset(r.probeDelay)
		return false
	}
	r.use(l)
	r.returned = d.purpose == toProbe
	return true
}

// Close stops. With abort, one last round tells the listener not to wait.
func (r *Redialler) Close(abort bool) {
	if r.stop(); abort {
		r.start(toAbort)
	}
}
