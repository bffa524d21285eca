package conn

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v4"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/retry"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// dialer decides when a connection is attempted, and when to give up.
type dialer struct {
	conn   *Conn
	target address.Target
	name   string
	source address.Source
	// route, if not nil, is to be filled in instead of connecting.
	route *Route

	// These are guarded by conn.mu; the loop, their only writer but for
	// settling, reads them freely.
	progress   DialError
	everOpened bool
	unwatch    func() bool
	outcome    *DialError
	settled    chan struct{}

	destination *destination
	delays      backoff.BackOff
	delay       time.Duration
	// remote is the address in use, and untried the host's others.
	remote  netip.AddrPort
	untried []netip.Addr
	// hopeful is the failure, on one of this round's addresses, that is most
	// worth waiting out.
	hopeful  error
	began    time.Time
	openedAt time.Time
	dialling bool
}

func (d *dialer) begin() {
	c := d.conn
	c.join()
	d.began, d.dialling = c.entered, true
	d.joinDestination()
	if c.cfg.NoRetry || d.destination.MayAttempt(d) {
		c.fire(fsm.Dial, nil)
		return
	}
	d.learnOfFailure(0)
	d.delay = follow
	c.fire(fsm.Wait, nil)
}

// attemptOf numbers the attempt that a transition belongs to.
func (d *dialer) attemptOf(t fsm.Transition) int {
	if t.Event == fsm.Dial && len(d.untried) == 0 {
		d.conn.mu.Lock()
		d.progress.Attempts++
		d.conn.mu.Unlock()
	}
	return d.progress.Attempts
}

// failed records why an attempt ended.
func (d *dialer) failed(step tracing.Step) {
	if step.From == fsm.Backoff {
		return
	}
	cancelled, cause := step.Event == fsm.Cancel, step.Cause
	if cancelled {
		cause = nil
	}
	if cancelled && d.conn.link != nil {
		cause = d.conn.link.resolveErr
	}
	if !cancelled {
		status.Dials(d.conn.home.Engine).Add(status.FailedDial{
			At: step.At, Target: d.name, State: step.From, Attempt: step.Attempt, Err: cause,
		})
		if d.hopeful != nil && d.permanent(cause) && !is[*RejectedError](cause) {
			return
		}
	}
	if cause != nil || d.progress.Cause == nil {
		d.report(step.From, step.Device, cause)
	}
	if d.hopeful = nil; cause != nil && !d.permanent(cause) {
		d.hopeful = cause
	}
}

func (d *dialer) report(state fsm.State, device string, cause error) {
	d.conn.mu.Lock()
	defer d.conn.mu.Unlock()
	d.progress.State, d.progress.Device, d.progress.Cause = state, device, cause
}

// permanent reports whether a failure will not pass by itself. A connection that
// is meant to last also waits for a name, an address or a device to appear.
func (d *dialer) permanent(err error) bool {
	if rejected, ok := errors.AsType[*RejectedError](err); ok {
		return rejected.Final
	}
	if errors.Is(err, ErrProtocol) || errors.Is(err, ErrInvalid) || errors.Is(err, verbs.ErrPrivateDataSize) || errors.Is(err, errors.ErrUnsupported) {
		return true
	}
	if d.conn.cfg.Reconnect {
		return false
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return dns.IsNotFound
	}
	if cm, ok := errors.AsType[*verbs.CMError](err); ok && cm.Event == verbs.EventConnectError && errors.Is(cm, syscall.EADDRNOTAVAIL) {
		// The source was good, but its port is still taken. The next id has another.
		return false
	}
	for _, local := range localErrors {
		if errors.Is(err, local) {
			return true
		}
	}
	return is[sourceError](err)
}

var localErrors = []error{
	verbs.ErrLockedMemory, verbs.ErrQueueFull, verbs.ErrNoDevice, ErrPanic,
	syscall.ENODEV, syscall.EADDRNOTAVAIL, syscall.EAFNOSUPPORT, syscall.EACCES, syscall.EPERM,
}

// retries decides whether a link that has ended is followed by another, and
// after what delay.
func (d *dialer) retries(wasOpen bool) bool {
	c := d.conn
	switch {
	case c.stopped() != nil, wasOpen && !c.cfg.Reconnect:
		return false
	case wasOpen:
		if d.delays != nil && c.entered.Sub(d.openedAt) >= c.cfg.HealthyAfter {
			d.delays.Reset()
		}
	case len(d.untried) > 0 && !is[*RejectedError](d.progress.Cause):
		d.delay = 0
		return true
	case c.cfg.NoRetry || d.hopeful == nil:
		return false
	}
	shared := !wasOpen && concernsAll(d.hopeful)
	d.untried, d.hopeful = nil, nil
	if d.delay = d.nextDelay(); d.delay == backoff.Stop {
		if shared {
			d.shareFailure(0)
		}
		return false
	}
	c.home.Metrics().Retried(classOf(c.cause))
	if shared {
		d.shareFailure(d.delay)
	} else if !wasOpen {
		d.shareSuccess()
	}
	return true
}

// concernsAll reports whether other dials to the destination would fail alike.
func concernsAll(err error) bool {
	if rejected, ok := errors.AsType[*RejectedError](err); ok {
		return rejected.cause == wire.Paused || rejected.cause == wire.Full || rejected.cause == wire.Closing
	}
	cm, ok := errors.AsType[*verbs.CMError](err)
	return !ok || cm.Event != verbs.EventRejected || cm.Status != verbs.RejectStale
}

func (d *dialer) nextDelay() (delay time.Duration) {
	c := d.conn
	delay = backoff.Stop
	defer c.survivePanic()
	if d.delays == nil && c.cfg.Backoff == nil {
		d.delays = retry.Redial(c.home.loop.Random())
	} else if d.delays == nil {
		d.delays = c.cfg.Backoff()
		d.delays.Reset()
	}
	if delay = d.delays.NextBackOff(); delay < 0 {
		return backoff.Stop
	}
	return delay
}

// backOff is the action of Backoff.
func (d *dialer) backOff() {
	if stop := d.conn.stopped(); stop != nil {
		d.conn.fire(fsm.Cancel, stop)
		return
	}
	if d.delay == follow {
		d.awaitProbe()
		return
	}
	d.conn.timer.Reset(d.delay)
}

func (d *dialer) delayOver() {
	if len(d.untried) > 0 || d.destination.MayAttempt(d) {
		d.conn.fire(fsm.Dial, nil)
		return
	}
	d.learnOfFailure(0)
	d.awaitProbe()
}

func (d *dialer) connected() {
	c := d.conn
	d.openedAt, d.dialling, d.untried, d.hopeful = c.entered, false, nil, nil
	c.home.Metrics().Connected(c.entered.Sub(d.began))
	d.shareSuccess()
	c.mu.Lock()
	defer c.mu.Unlock()
	d.settleLocked(nil)
}

// lost is told of an open connection's end.
func (d *dialer) lost(redial bool) {
	c := d.conn
	if d.dialling = redial; redial {
		d.began = c.entered
		c.trace.Follow(trace.SpanContext{})
		c.mu.Lock()
		defer c.mu.Unlock()
		d.progress = DialError{Addr: d.name, State: fsm.Established, Device: c.info.Device, Cause: c.cause}
	}
}

// finish is the dialler's part of Closed.
func (d *dialer) finish(step tracing.Step) {
	c := d.conn
	d.leaveDestination()
	if !d.dialling {
		return
	}
	c.mu.Lock()
	err := d.errorLocked()
	// Closing a connection that is between reconnections is no failure.
	failed := !d.everOpened || err.Stop == nil
	if failed {
		c.err = err
	}
	d.settleLocked(err)
	c.mu.Unlock()
	if d.route != nil && errors.Is(err, errRouteFound) {
		c.trace.End(step, nil)
		return
	}
	c.trace.End(step, err)
	if failed && c.cfg.OnDialError != nil {
		c.call(func(c *Conn) { c.cfg.OnDialError(c, err) })
	}
}
