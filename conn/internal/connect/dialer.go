package connect

import (
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Dialer decides when a connection is attempted, and when to give up.
type Dialer struct {
	network *Network
	cfg     *Config
	owner   Owner
	target  address.Target
	source  address.Source
	// Name is what is dialled, and Remote the address in use.
	Name   string
	Remote netip.AddrPort

	link        *Link
	destination *sharedDestination
	redial      Redial
	timer       verbs.Timer
	// delay is that of the next Backoff, unless the dial follows another's probe.
	delay   time.Duration
	follows bool
	// untried holds the host's other addresses.
	untried []netip.Addr
	// retryable is the failure, on one of this round's addresses, that is most worth
	// waiting out, and affectsAll means that other dials would meet it too.
	retryable            error
	affectsAll, rejected bool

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

// NewDialer prepares a dial. It may be called anywhere.
func (n *Network) NewDialer(cfg *Config, owner Owner, target address.Target) *Dialer {
	d := &Dialer{network: n, cfg: cfg, owner: owner, target: target, source: address.ParseSource(cfg.Source), Name: target.String()}
	d.redial, d.timer = NewRedial(n.loop, cfg.Backoff, cfg.HealthyAfter), n.loop.NewTimer(d.delayOver)
	return d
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
	d.joinDestination()
	if d.cfg.NoRetry || d.destination.MayAttempt(d) {
		d.owner.Fire(fsm.Dial, nil)
		return
	}
	d.learnOfFailure(0)
	d.follows = true
	d.owner.Fire(fsm.Wait, nil)
}

// AttemptOf numbers the attempt that a transition belongs to.
func (d *Dialer) AttemptOf(t fsm.Transition) int {
	if t.Event == fsm.Dial && len(d.untried) == 0 {
		p := d.progress
		p.Attempts++
		d.setProgress(p)
	}
	return d.progress.Attempts
}

// Failed records why an attempt ended.
func (d *Dialer) Failed(step tracing.Step) {
	if step.From == fsm.Backoff {
		return
	}
	err, refusal := step.Cause, d.link.refusal
	if step.Event == fsm.Cancel {
		err = d.link.resolveErr
	}
	passes := err != nil && d.mayPass(err)
	if d.rejected = refusal != nil; d.rejected {
		passes = !refusal.Final
	}
	if step.Event != fsm.Cancel {
		status.Dials(d.network.engine).Add(status.FailedDial{At: step.At, Target: d.Name, State: step.From, Attempt: step.Attempt, Err: err})
		if d.retryable != nil && !passes && !d.rejected {
			return
		}
	}
	if err != nil || d.progress.Cause == nil {
		d.report(step.From, step.Device, err)
	}
	if d.retryable = nil; passes {
		d.retryable, d.affectsAll = err, affectsAll(err, refusal)
	}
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
	d.link, d.follows = nil, false
	switch {
	case d.owner.Stopped() != nil, wasOpen && !d.cfg.Reconnect:
		return false
	case wasOpen:
	case len(d.untried) > 0 && !d.rejected:
		d.delay = 0
		return true
	case d.cfg.NoRetry || d.retryable == nil:
		return false
	}
	shared := !wasOpen && d.affectsAll
	d.untried, d.retryable = nil, nil
	var err error
	if d.delay, err = d.redial.Next(); shared {
		d.shareFailure()
	}
	if err != nil {
		return false
	}
	d.network.engine.Metrics().Retried(cause.Class(why))
	if !shared && !wasOpen {
		d.shareSuccess()
	}
	return true
}

// BackOff is the action of Backoff.
func (d *Dialer) BackOff() {
	switch stop := d.owner.Stopped(); {
	case stop != nil:
		d.owner.Fire(fsm.Cancel, stop)
	case d.follows:
		d.awaitProbe()
	default:
		d.timer.Reset(d.delay)
	}
}

func (d *Dialer) delayOver() {
	switch {
	case !d.waiting():
	case len(d.untried) > 0 || d.destination.MayAttempt(d):
		d.owner.Fire(fsm.Dial, nil)
	default:
		d.learnOfFailure(0)
		d.awaitProbe()
	}
}

func (d *Dialer) waiting() bool { return d.owner.State() == fsm.Backoff }

// Connected records an attempt's success.
func (d *Dialer) Connected() {
	d.untried, d.retryable = nil, nil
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
