package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
)

const (
	fullConns, quickConns = 256, 32
	// lockedPerConn is well above what any known adapter pins for a connection, so
	// that a limit which is merely low does not fail the check.
	lockedPerConn = 256 << 10
	dialers       = 16
)

func (c *client) checkConnections(ctx context.Context) (string, error) {
	count, reason := fullConns, ""
	if c.quick {
		count = quickConns
	}
	room := min(c.local.LockedMemory, c.remote.LockedMemory) / lockedPerConn
	if c.form == formBoth {
		room /= 2
	}
	if room < uint64(count) {
		count, reason = max(2, int(room)), "; with more locked memory it would try more"
	}
	conns := make([]*clientConn, count)
	defer func() {
		for _, l := range conns {
			if l != nil {
				l.drop()
			}
		}
	}()
	// Each step is done on every connection before the next begins.
	for _, step := range []func(ctx context.Context, i int) error{
		func(ctx context.Context, i int) (err error) {
			conns[i], err = c.dial(ctx, servicePing, nil)
			return err
		},
		func(ctx context.Context, i int) error { return conns[i].echo(ctx, pattern(200, uint64(i))) },
		func(ctx context.Context, i int) error { return conns[i].close(ctx) },
	} {
		err := forEach(ctx, count, step)
		if err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%d open at once, each echoed and closed%s", count, reason), nil
}

// forEach calls step for each connection, several at a time, until one fails.
func forEach(ctx context.Context, count int, step func(context.Context, int) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var all sync.WaitGroup
	for first := range dialers {
		all.Go(func() {
			for i := first; i < count && ctx.Err() == nil; i += dialers {
				err := step(ctx, i)
				if err != nil {
					fail(fmt.Errorf("connection %d of %d: %w", i+1, count, err))
				}
			}
		})
	}
	all.Wait()
	return context.Cause(ctx)
}

// end opens a connection, has finish end it, and returns the failure that the
// server saw, which is empty after a clean close.
func (c *client) end(ctx context.Context, finish func(*clientConn) error) (string, error) {
	l, err := c.dial(ctx, servicePing, nil)
	if err != nil {
		return "", err
	}
	defer l.drop()
	// After an echo the server has the connection for certain.
	err = l.echo(ctx, pattern(64, l.id))
	if err != nil {
		return "", err
	}
	_, err = c.control.call(ctx, request{Op: opWatch, ID: l.id})
	if err != nil {
		return "", err
	}
	err = finish(l)
	if err != nil {
		return "", err
	}
	a, err := c.control.call(ctx, request{Op: opEnded})
	return a.Failure, wrap("waiting for the server to notice", err)
}

func (c *client) checkClose(ctx context.Context) (string, error) {
	const count = 200
	failure, err := c.end(ctx, func(l *clientConn) error {
		for i := range count {
			err := l.Send(pattern(maxPing, uint64(i)))
			if err != nil {
				return err
			}
		}
		_ = l.Close()
		for i := range count {
			err := l.expect(ctx, pattern(maxPing, uint64(i)))
			if err != nil {
				return fmt.Errorf("message %d of %d before the close: %w", i+1, count, err)
			}
		}
		return l.close(ctx)
	})
	if err == nil && failure != "" {
		err = fmt.Errorf("the server saw no clean close, but: %s", failure)
	}
	return fmt.Sprintf("%d messages sent just before it came back, and both ends closed cleanly", count), err
}

func (c *client) checkAbort(ctx context.Context) (string, error) {
	failure, err := c.end(ctx, func(l *clientConn) error {
		err := l.Send(pattern(maxPing, l.id))
		if err != nil {
			return err
		}
		l.Abort()
		err = c.awaitDone(ctx, l.Done())
		if err != nil {
			return err
		}
		if !errors.Is(l.Err(), conn.ErrAborted) {
			return fmt.Errorf("the connection ended otherwise: %w", l.ended())
		}
		return nil
	})
	if err == nil && failure == "" {
		err = errors.New("the server took it for a clean close")
	}
	return "the server saw: " + failure, err
}
