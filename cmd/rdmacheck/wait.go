package main

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// minRate is the slowest link, in bytes a second, that the waits allow for.
const minRate = 1 << 20

var errNoAnswer = errors.New("no answer")

// limit is how long to wait for something that moves this many bytes.
func (s settings) limit(bytes int) time.Duration {
	return s.timeout + time.Duration(bytes/minRate)*time.Second
}

func (s settings) within(ctx context.Context, bytes int) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, s.limit(bytes), fmt.Errorf("%w within %v", errNoAnswer, s.limit(bytes)))
}

// await calls wait within the limit, and tells the limit if that was the cause.
func (s settings) await(ctx context.Context, bytes int, wait func(context.Context) error) error {
	ctx, cancel := s.within(ctx, bytes)
	defer cancel()
	err := wait(ctx)
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return context.Cause(ctx)
	}
	return err
}

// awaitDone waits within the limit for a channel to be closed.
func (s settings) awaitDone(ctx context.Context, done <-chan struct{}) error {
	return s.await(ctx, 0, func(ctx context.Context) error {
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}
