package rpc

import (
	"context"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/trace"
)

// deadlineSkew is how much later than the client's our deadline is expected to be.
const deadlineSkew = time.Second

// Context has the caller's deadline, trace and baggage. It ends when the call is answered
// or cancelled or its connection ends; context.Cause tells which.
func (r Request) Context() context.Context {
	c := &lazyContext{task: r.task, use: r.use, deadline: r.deadline}
	if r.traced {
		return c.cancellable()
	}
	return c
}

// lazyContext spares a handler that never asks whether its call has ended the cost of a
// context that can end, and of its timer.
type lazyContext struct {
	task     *task
	use      uint64
	deadline time.Time
	// inner is set once, under the connection's lock, and then made.
	inner context.Context
	made  atomic.Bool
}

func (c *lazyContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

func (c *lazyContext) Done() <-chan struct{} { return c.cancellable().Done() }

func (c *lazyContext) Err() error { return c.cancellable().Err() }

// Value lets package context find inner, which it looks for only after Done or Err. So a
// child needs no goroutine, and context.Cause works.
func (c *lazyContext) Value(key any) any {
	if c.made.Load() {
		return c.inner.Value(key)
	}
	return c.task.sc.base.Value(key)
}

func (c *lazyContext) cancellable() context.Context {
	if c.made.Load() {
		return c.inner
	}
	s := c.task.sc
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case c.inner != nil:
	case c.task.use == c.use:
		c.inner = c.task.contextLocked()
	default:
		var cancel context.CancelCauseFunc
		c.inner, cancel = withEnd(s.base, c.deadline)
		cancel(ErrAnswered)
	}
	c.made.Store(true)
	return c.inner
}

// contextLocked makes the context, if need be.
func (t *task) contextLocked() context.Context {
	if t.ctx != nil {
		return t.ctx
	}
	t.ctx, t.cancel = withEnd(t.values(), t.deadline)
	if t.interrupted != nil && !t.aboutToExpire() {
		t.cancel(t.interrupted)
	}
	return t.ctx
}

// withEnd returns a context that can be cancelled, and has the deadline unless that is zero.
func withEnd(values context.Context, deadline time.Time) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(values)
	if deadline.IsZero() {
		return ctx, cancel
	}
	ctx, stop := context.WithDeadline(ctx, deadline)
	return ctx, func(cause error) {
		cancel(cause)
		stop()
	}
}

func (t *task) values() context.Context {
	ctx := t.sc.base
	if t.span != nil {
		ctx = trace.ContextWithSpan(ctx, t.span)
	} else if t.trace.IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, t.trace)
	}
	if t.baggage != "" {
		// As in W3C Baggage, what makes no sense is dropped.
		members, _ := baggage.Parse(t.baggage)
		ctx = baggage.ContextWithBaggage(ctx, members)
	}
	return ctx
}

// aboutToExpire reports whether the caller's deadline has passed and ours is about
// to. The context is then left to its own timer, so that its error is
// context.DeadlineExceeded and not context.Canceled.
func (t *task) aboutToExpire() bool {
	return t.interrupted == context.DeadlineExceeded && !t.deadline.IsZero() && time.Until(t.deadline) < deadlineSkew //nolint:errorlint // Only a Cancel sets this very value.
}
