package loop

import (
	"context"
	"fmt"
	"net"
	"runtime"
	"sync"
)

// ErrClosed is returned for work that an ended loop will never do.
var ErrClosed = fmt.Errorf("reactor closed: %w", net.ErrClosed)

// Call runs fn on the loop and waits for its result. If ctx ends first, fn may
// still run. It must not be called on the loop.
func Call[T any](ctx context.Context, l *Loop, fn func() (T, error)) (T, error) {
	return CallAsync(ctx, l, func(finish func(T, error)) { finish(fn()) })
}

// CallAsync is Call for work that reports its result later, once and on the loop.
func CallAsync[T any](ctx context.Context, l *Loop, start func(finish func(T, error))) (T, error) {
	var (
		result, zero T
		failure      error
		done         = make(chan struct{})
	)
	if !l.Post(func() {
		start(func(value T, err error) {
			result, failure = value, err
			close(done)
			l.Yield()
		})
	}) {
		return zero, ErrClosed
	}
	err := l.Await(ctx, done)
	if err != nil {
		return zero, err
	}
	return result, failure
}

// OnLoop reports whether the caller is the loop's goroutine, which in a simulation
// it always is. It may be called anywhere, and takes microseconds.
func (l *Loop) OnLoop() bool {
	return l.cfg.Simulator != nil || l.goroutine.Load() == goroutineNumber()
}

// loopGoroutines has the numbers of those that run a loop.
var loopGoroutines sync.Map

// OnAnyLoop reports whether the caller is the goroutine of some loop, and so must not
// wait. It takes microseconds.
func OnAnyLoop() bool {
	_, found := loopGoroutines.Load(goroutineNumber())
	return found
}

// goroutineNumber reads the start of a stack trace, "goroutine 12 [running]:".
func goroutineNumber() (n uint64) {
	var trace [40]byte
	for _, digit := range trace[len("goroutine "):runtime.Stack(trace[:], false)] {
		if digit < '0' || digit > '9' {
			break
		}
		n = 10*n + uint64(digit-'0')
	}
	return n
}
