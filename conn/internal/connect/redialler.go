package connect

import (
	"container/list"
	"errors"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// The wait after a round that has failed doubles from firstDelay to longestDelay.
	firstDelay   = 50 * time.Millisecond
	longestDelay = time.Second
	// A round starts beside one that has had no answer, since transports wait ever longer
	// before they ask again. That takes roundPeriod if the server has none of our requests,
	// and otherwise doubles up to longestPeriod.
	roundPeriod   = time.Second
	longestPeriod = 4 * time.Second
	maxRounds     = 4
	// steadyAfter is how long a link must last for the delays to start again.
	steadyAfter = 500 * time.Millisecond

	// The preferred provider is probed probesPerPeriod times in Config.HealthyAfter, and
	// after failures as seldom as once in idlePeriods.
	probesPerPeriod = 4
	idlePeriods     = 3
	// A link that breaks within flapPeriods of a return to it doubles the probes that the
	// next return needs, up to maxProbes.
	flapPeriods = 10
	maxProbes   = 64 * probesPerPeriod
)

var errUnknown = errors.New("it has restarted, or has ended the connection")

// reason is the argument of Resumer.Gone.
func (v verdict) reason() error {
	if v == closedCleanly {
		return nil
	}
	return errUnknown
}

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
	// rounds holds those under way, oldest first. The older wait out a slow network or
	// server, and the newest finds a network that has come back.
	rounds []*round
	// linkedAt is when the current link came or was heard again, and zero during a break.
	linkedAt time.Time
	// delay is the next wait after a failure, and period the time that the server gets
	// for the round that began at redialledAt.
	delay, period time.Duration
	redialledAt   time.Time
	// err is why the latest round of this break has failed.
	err error

	// recovery is set during a break. The connection waits there at element, or has its turn.
	recovery *recovery
	element  *list.Element
	hasTurn  bool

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
	r := &Redialler{first: d, owner: owner, ticket: ticket{id: l.Ticket.ID, tokens: tokens}, neededProbes: probesPerPeriod}
	r.timer = d.network.loop.NewTimer(r.due)
	r.use(l)
	return r
}

func (r *Redialler) now() time.Time { return r.first.network.loop.Now() }

func (r *Redialler) use(l *Link) {
	r.ticket.use(l)
	r.rest()
}

// rest ends the search for a link, except for a better one.
func (r *Redialler) rest() {
	r.Stop()
	r.linkedAt, r.err = r.now(), nil
	r.goodProbes, r.probeDelay = 0, r.first.cfg.HealthyAfter/probesPerPeriod
	if r.ticket.latest().provider.Index > 0 && r.first.network.preferred().Err == nil {
		r.timer.Reset(r.probeDelay)
	}
}

// Recovered says that frames flow again, perhaps on the link that was silent.
func (r *Redialler) Recovered() {
	if r.linkedAt.IsZero() {
		r.rest()
	}
}

// Err returns why the latest round of this break has failed, if one has.
func (r *Redialler) Err() error { return r.err }

// Stop gives up the rounds that are under way, and starts no more.
func (r *Redialler) Stop() {
	r.timer.Stop()
	for _, round := range r.rounds {
		round.cancel()
	}
	r.rounds = nil
	r.leaveRecovery()
}

// Lost starts to look for another link, unless that has begun.
func (r *Redialler) Lost() {
	if r.recovery != nil {
		return
	}
	r.Stop()
	lasted := r.now().Sub(r.linkedAt)
	if r.returned && lasted/flapPeriods < r.first.cfg.HealthyAfter {
		r.neededProbes = min(maxProbes, 2*r.neededProbes)
	} else if r.returned {
		r.neededProbes = probesPerPeriod
	}
	if lasted >= steadyAfter {
		r.delay = 0
	}
	r.linkedAt, r.returned, r.period = time.Time{}, false, roundPeriod
	r.joinRecovery()
}

// Hurry starts a round now, if it is the connection's turn.
func (r *Redialler) Hurry() {
	if r.hasTurn {
		r.redial()
	}
}

// jitter spreads the redials of many processes, by cutting a wait by up to half.
func (r *Redialler) jitter(d time.Duration) time.Duration {
	return d - time.Duration(r.first.network.loop.Random().Int64N(int64(d/2)+1))
}

// retryLater waits only if the last link or round has come to nothing.
func (r *Redialler) retryLater() {
	delay := r.jitter(r.delay)
	r.delay = min(max(firstDelay, 2*r.delay), longestDelay)
	if delay == 0 {
		r.redial()
	} else {
		r.timer.Reset(delay)
	}
}

func (r *Redialler) due() {
	if !r.linkedAt.IsZero() {
		r.start(toProbe)
		return
	}
	if len(r.rounds) > 0 {
		r.recovery.missed()
	}
	arrived := slices.ContainsFunc(r.rounds, (*round).mayHaveArrived)
	switch {
	case arrived && r.now().Sub(r.redialledAt) < r.period:
		r.timer.Reset(r.jitter(roundPeriod))
	case arrived:
		r.period = min(2*r.period, longestPeriod)
		r.redial()
	case r.recovery.crowded():
		r.Stop()
		r.joinRecovery()
	default:
		r.redial()
	}
}

// redial starts a round. It replaces the newest, unless the server may be working on that.
func (r *Redialler) redial() {
	newest := len(r.rounds) - 1
	if newest > 0 && (newest == maxRounds-1 || !r.rounds[newest].mayHaveArrived()) {
		r.rounds[newest].cancel()
		r.rounds = r.rounds[:newest]
	}
	r.redialledAt = r.now()
	r.timer.Reset(r.jitter(roundPeriod))
	r.start(toResume)
}

// mayHaveArrived reports whether the server may have one of the round's requests.
func (r *round) mayHaveArrived() bool {
	race := r.dialer.race
	return race != nil && slices.ContainsFunc(race.attempts, func(a *attempt) bool {
		return a.link.handshakeSent && !a.link.QP.Undelivered()
	})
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
	case d.verdict == 0:
		r.err = d.progress.Cause
		r.recovery.missed()
		r.retryLater()
	default:
		r.recovery.answered()
		r.Stop()
		r.owner.Gone(d.verdict.reason())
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
	if r.recovery != nil {
		r.recovery.answered()
	}
	r.use(l)
	r.returned = d.purpose == toProbe
	return true
}

// Close stops. With abort, one last round tells the listener not to wait.
func (r *Redialler) Close(abort bool) {
	r.Stop()
	if abort {
		r.start(toAbort)
	}
}
