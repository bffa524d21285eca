package loop

import (
	"context"
	"fmt"
	"net"
)

// ErrClosed is returned for work that an ended loop will never do.
var ErrClosed = fmt.Errorf("reactor closed: %w", net.ErrClosed)

// Call runs fn on the loop and waits for its result. If ctx ends first, fn may
// still run. It must not be called on the loop.
func Call[T any](ctx context.Context, l *Loop, fn func() (T, error)) (T, error) {
	var (
		result, zero T
		failure      error
		done         = make(chan struct{})
	)
	if !l.Post(func() {
		result, failure = fn()
		close(done)
		l.Yield()
	}) {
		return zero, ErrClosed
	}
	if err := l.Await(ctx, done); err != nil {
		return zero, err
	}
	return result, failure
}
