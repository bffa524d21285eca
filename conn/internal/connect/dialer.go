package connect

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Dialer decides when a connection is attempted, and when to give up.
type Dialer struct {
	network  *Network
	cfg      *Config
	owner    Owner
	counters *endpoint.Counters
	targets  []address.Target
	source   address.Source
	// Name is what is dialled, and Remote the address in use.
	Name   string
	Remote netip.AddrPort

	// race is the current round of attempts, until its link has ended.
	race   *race
	redial Redial
	timer  verbs.Timer
	sharing
	resuming
	// retryable means that the round's failure is worth waiting out, and affectsAll
	// that other dials would meet it too.
	retryable, affectsAll bool

	mu       sync.Mutex
	progress Progress
}

// Progress is how far a dial has come. The fields are those of conn.DialError.
type Progress struct {
	State    fsm.State
	Attempts int
	Device   string
	Cause    error
}

// NewDialer prepares a dial to HOST:PORT, or to a list of those. It may be called anywhere.
func (n *Network) NewDialer(cfg *Config, owner Owner, counters *endpoint.Counters, targets []address.Target, name string) *Dialer {
	d := &Dialer{network: n, cfg: cfg, owner: owner, counters: counters, targets: targets, source: address.ParseSource(cfg.Source), Name: name}
	d.redial, d.timer = NewRedial(n.loop, cfg.Backoff, cfg.HealthyAfter), n.loop.NewTimer(d.delayOver)
	return d
}

func (d *Dialer) newLink(owner Owner) *Link {
	l := d.network.NewLink(d.cfg, owner, d.counters)
	l.dialled = true
	return l
}

// Progress may be called anywhere.
func (d *Dialer) Progress() Progress {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.progress
}

func (d *Dialer) setProgress(p Progress) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.progress = p
}

func (d *Dialer) report(state fsm.State, device string, cause error) {
	d.setProgress(Progress{state, d.progress.Attempts, device, cause})
}

// Begin starts the first attempt, or waits for another dial's.
func (d *Dialer) Begin() {
	if d.joinDestination() {
		d.owner.Fire(fsm.Dial, nil)
	} else {
		d.owner.Fire(fsm.Wait, nil)
	}
}

// Attempt is the action of ResolvingAddr. It gives the owner a link and raises every
// event up to Establish, or one that ends the round. Each round looks names up again.
func (d *Dialer) Attempt() {
	d.race = &race{dialer: d}
	d.race.show(nil)
	stop := d.owner.Stopped()
	if stop != nil {
		d.owner.Fire(fsm.Cancel, stop)
		return
	}
	d.race.start()
}

// AttemptOf numbers the round that a transition belongs to.
func (d *Dialer) AttemptOf(t fsm.Transition) int {
	if t.Event == fsm.Dial {
		p := d.progress
		p.Attempts++
		d.setProgress(p)
	}
	return d.progress.Attempts
}

// Failed records why a round ended, and stops what is left of it.
func (d *Dialer) Failed(step tracing.Step) {
	r := d.race
	if step.From == fsm.Backoff {
		return
	}
	f := failure{err: step.Cause, state: step.From, device: step.Device}
	switch {
	case r.outcome != nil:
		f = *r.outcome
	case step.Event != fsm.Cancel:
	case len(r.failures) > 0 && step.From != fsm.Securing:
		f = r.mostTelling()
	case r.shown != nil:
		f.err = r.shown.link.resolveErr
	default:
		f.err = nil
	}
	r.end(step.Cause)
	if step.Event != fsm.Cancel {
		status.Dials(d.network.engine).Add(status.FailedDial{At: step.At, Target: d.Name, State: f.state, Attempt: step.Attempt, Err: f.err})
	}
	if f.err != nil || d.progress.Cause == nil {
		d.report(f.state, f.device, f.err)
	}
	d.retryable, d.affectsAll = f.err != nil && d.passes(f), affectsAll(f.err, f.refusal)
}

// passes reports whether a failure is worth another round.
func (d *Dialer) passes(f failure) bool {
	if f.refusal != nil {
		return !f.refusal.Final
	}
	return d.mayPass(f.err)
}

// mayPass reports whether a failure other than a refusal is worth another attempt.
func (d *Dialer) mayPass(err error) bool {
	return OnFailure(err, cause.ErrProtocol, cause.ErrInvalid).Retries(d.cfg.Reconnect)
}

func affectsAll(err error, refusal *wire.Refusal) bool {
	if refusal != nil {
		return refusal.Cause == wire.Paused || refusal.Cause == wire.Full || refusal.Cause == wire.Closing
	}
	cm, ok := errors.AsType[*verbs.CMError](err)
	return !ok || cm.Event != verbs.EventRejected || cm.Status != verbs.RejectStale
}

// Retries decides whether a link that has ended is followed by another.
func (d *Dialer) Retries(wasOpen bool, why error) bool {
	d.race = nil
	switch {
	case d.owner.Stopped() != nil, wasOpen && !d.cfg.Reconnect:
		return false
	case wasOpen:
	case d.cfg.NoRetry || !d.retryable:
		return false
	case d.affectsAll:
		d.shareFailure()
	default:
		d.shareSuccess()
	}
	if !d.planNext(d.network.loop.Now()) {
		return false
	}
	d.network.engine.Metrics().Retried(cause.Class(why))
	return true
}

// BackOff is the action of Backoff.
func (d *Dialer) BackOff() {
	stop := d.owner.Stopped()
	if stop != nil {
		d.owner.Fire(fsm.Cancel, stop)
	} else {
		d.timer.Reset(d.due.Sub(d.network.loop.Now()))
	}
}

func (d *Dialer) waiting() bool { return d.owner.State() == fsm.Backoff }

// Connected records an attempt's success.
func (d *Dialer) Connected() {
	d.race = nil
	d.report(fsm.Established, d.progress.Device, d.progress.Cause)
	d.redial.Connected()
	d.shareSuccess()
}

// Restart begins the count anew, after the end of a connection that was open.
func (d *Dialer) Restart(device string, cause error) {
	d.setProgress(Progress{State: fsm.Established, Device: device, Cause: cause})
}

// Close is the dialer's part of Closed.
func (d *Dialer) Close() {
	d.timer.Stop()
	d.leaveDestination()
}
