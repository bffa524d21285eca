package loop

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Simulator runs loops step by step on its caller's goroutine, so that a whole
// schedule follows from one seed.
type Simulator interface {
	// Attach hands over a new loop, and returns its random numbers.
	Attach(*Loop) *rand.Rand
	// Now reads the simulated clock.
	Now() time.Time
	// Go runs a worker at some later step.
	Go(worker func())
	// AfterFunc is context.AfterFunc, with fn run as a step.
	AfterFunc(ctx context.Context, fn func()) (stop func() bool)
	// RunUntil steps all loops until finished reports true or nothing is left
	// that could happen.
	RunUntil(finished func() bool)
}

// Simulated is a provider whose loops are run by a Simulator, if it has one.
type Simulated interface {
	verbs.Provider
	Simulator() Simulator
}

// Step runs the due timers and one turn of a simulated loop.
func (l *Loop) Step() {
	if l.ended {
		return
	}
	l.resume()
	l.fireTimers()
	if !l.turn() && l.tryEnd() {
		close(l.done)
	}
}

// NextStep tells when a simulated loop next has work, if ever.
func (l *Loop) NextStep() (when time.Time, ok bool) {
	switch {
	case l.ended:
		return time.Time{}, false
	case l.Busy():
		return l.Now(), true
	case len(l.timers) > 0:
		return l.timers[0].when, true
	}
	return time.Time{}, false
}

// AfterFunc is context.AfterFunc, whose goroutine would escape a simulation. It
// may be called anywhere, and fn runs off the loop.
func (l *Loop) AfterFunc(ctx context.Context, fn func()) (stop func() bool) {
	if l.cfg.Simulator != nil {
		return l.cfg.Simulator.AfterFunc(ctx, fn)
	}
	return context.AfterFunc(ctx, fn)
}

// Await waits until signal is closed or ctx ends, stepping the simulator if
// there is one. It must not be called on the loop.
func (l *Loop) Await(ctx context.Context, signal <-chan struct{}) error {
	if l.cfg.Simulator != nil {
		l.cfg.Simulator.RunUntil(func() bool { return closed(signal) || ctx.Err() != nil })
	}
	select {
	case <-signal:
	case <-ctx.Done():
		if !closed(signal) {
			return ctx.Err()
		}
	}
	return nil
}

func closed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
