package connect

import (
	"cmp"
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// ErrNoMoreRetries means that the application's schedule has stopped.
var ErrNoMoreRetries = errors.New("no more retries")

// Redial spaces out the attempts to get a connection, a listener, a device or a
// multicast group. It is for the loop alone.
type Redial struct {
	loop         *loop.Loop
	custom       func() backoff.BackOff
	healthyAfter time.Duration

	schedule backoff.BackOff
	// started is false while the schedule must be reset before its next use.
	started bool
	// connectedAt is zero unless the last attempt succeeded.
	connectedAt time.Time
}

// NewRedial returns a policy with the delays of custom. If that is nil, they
// double from 100 ms to 5 s without end, and each is cut by up to half at random.
// They start again after a success that lasted for healthyAfter; zero means 10 s.
func NewRedial(l *loop.Loop, custom func() backoff.BackOff, healthyAfter time.Duration) Redial {
	return Redial{loop: l, custom: custom, healthyAfter: cmp.Or(healthyAfter, 10*time.Second)}
}

// Connected records that an attempt has just succeeded.
func (r *Redial) Connected() { r.connectedAt = r.loop.Now() }

// Reset makes the delays start again.
func (r *Redial) Reset() { r.started = false }

// Next returns the delay before the next attempt. Its error is ErrNoMoreRetries,
// or wraps loop.ErrPanic if the application's schedule failed.
func (r *Redial) Next() (time.Duration, error) {
	if !r.connectedAt.IsZero() && r.loop.Now().Sub(r.connectedAt) >= r.healthyAfter {
		r.Reset()
	}
	r.connectedAt = time.Time{}
	if r.custom == nil {
		delay := r.advance(func() backoff.BackOff { return doubling(100*time.Millisecond, 5*time.Second) })
		// The loop's own random numbers let a simulation repeat.
		return delay - time.Duration(r.loop.Random().Int64N(int64(delay/2))), nil
	}
	var delay time.Duration
	err := r.loop.Isolate("a callback", func() { delay = r.advance(r.custom) })
	if err != nil {
		return 0, err
	}
	if delay < 0 {
		return 0, ErrNoMoreRetries
	}
	return delay, nil
}

func (r *Redial) advance(create func() backoff.BackOff) time.Duration {
	if r.schedule == nil {
		r.schedule = create()
	}
	if !r.started {
		r.started = true
		r.schedule.Reset()
	}
	return r.schedule.NextBackOff()
}

// ResolutionDelays doubles from 250 ms to 3,125 ms, for address and route
// resolution within one attempt, whose deadline ends it.
func ResolutionDelays() backoff.BackOff { return doubling(250*time.Millisecond, 3125*time.Millisecond) }

func doubling(first, most time.Duration) backoff.BackOff {
	return backoff.NewExponentialBackOff(backoff.WithInitialInterval(first), backoff.WithMaxInterval(most),
		backoff.WithMultiplier(2), backoff.WithRandomizationFactor(0), backoff.WithMaxElapsedTime(0))
}

// Action is what to do after a failed attempt.
type Action uint8

const (
	// Retry is for a failure that may pass by itself.
	Retry Action = iota
	// RetryIfReconnecting is for a missing name, address, device or resource. Only
	// a connection that is meant to last waits for it to appear.
	RetryIfReconnecting
	// GiveUp is for a failure that every attempt would meet.
	GiveUp
)

// Retries reports whether a dial, with or without Config.Reconnect, tries again.
func (a Action) Retries(reconnect bool) bool {
	return a == Retry || a == RetryIfReconnecting && reconnect
}

// OnFailure classifies the failure of an attempt. It knows the errors of the
// providers, the resolver and the system. The caller adds its own: err counts as
// final if it matches one of final.
func OnFailure(err error, final ...error) Action {
	if matchesAny(err, final) || errors.Is(err, verbs.ErrPrivateDataSize) || errors.Is(err, errors.ErrUnsupported) {
		return GiveUp
	}
	dns, ok := errors.AsType[*net.DNSError](err)
	if ok {
		if dns.IsNotFound {
			return RetryIfReconnecting
		}
		return Retry
	}
	cm, ofCM := errors.AsType[*verbs.CMError](err)
	if ofCM && cm.Event == verbs.EventConnectError && errors.Is(cm, syscall.EADDRNOTAVAIL) {
		// The source was good, but its port is still taken. The next ID has another.
		return Retry
	}
	_, ofSource := errors.AsType[SourceError](err)
	if ofSource || matchesAny(err, localErrors) {
		return RetryIfReconnecting
	}
	return Retry
}

// SourceError marks a Config.Source that cannot be used.
type SourceError struct{ Err error }

func (e SourceError) Error() string { return e.Err.Error() }
func (e SourceError) Unwrap() error { return e.Err }

var localErrors = []error{
	cause.ErrTLS, verbs.ErrLockedMemory, verbs.ErrQueueFull, verbs.ErrNoDevice, loop.ErrPanic,
	syscall.ENODEV, syscall.EADDRNOTAVAIL, syscall.EAFNOSUPPORT, syscall.EACCES, syscall.EPERM,
	// Another kind of server has the port.
	syscall.EPROTO,
}

func matchesAny(err error, targets []error) bool {
	for _, target := range targets {
		if errors.Is(err, target) {
			return true
		}
	}
	return false
}
