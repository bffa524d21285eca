package rpc

import (
	"context"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
)

// deadlineSkew is how much later than the client's our deadline is expected to be.
const deadlineSkew = time.Second

// task is an unanswered call on a server. It is used again once answered, and
// never after an interruption. session.mu guards it.
type task struct {
	session *session
	// use counts the answers, so that an old Request cannot reach a new call.
	use uint64
	taskState
}

type taskState struct {
	deadline time.Time
	buffer   conn.Descriptor
	trace    trace.SpanContext
	observation
	// pipe is nil unless the call is a stream that goes on.
	pipe                    *pipe
	sentHeader, sentTrailer bool
	// ctx is made when it is first asked for.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// interrupted is why nobody waits for an answer any more.
	interrupted error
}

// observation is a call's telemetry.
type observation struct {
	span   trace.Span
	timing callmetrics.Timing
	method *method
}

func (o *observation) end(err error) {
	recordServed(o.timing, o.method, err)
	endSpan(o.span, err)
}

// checkLocked tells why the request cannot be answered, if it cannot.
func (r *Request) checkLocked() error {
	switch t := r.task; {
	case t.use != r.use:
		return ErrAnswered
	case t.interruptionLocked() != nil:
		return fmt.Errorf("the caller of %q no longer waits: %w", r.method.name, t.interruptionLocked())
	}
	return nil
}

// interruptionLocked also covers a task that its session's close has yet to reach.
func (t *task) interruptionLocked() error {
	if t.interrupted != nil {
		return t.interrupted
	}
	return t.session.closed
}

// ending is what is left to do for an answered call, without the lock.
type ending struct {
	observation
	cancel context.CancelCauseFunc
}

// retireLocked marks a request that passed checkLocked as answered.
func (r *Request) retireLocked() ending {
	t, s := r.task, r.task.session
	e := ending{t.observation, t.cancel}
	t.endStreamLocked(ErrAnswered)
	delete(s.tasks, r.id)
	t.use, t.taskState = t.use+1, taskState{}
	if len(s.spare) < maxSpareTasks {
		s.spare = append(s.spare, t)
	}
	return e
}

func (e ending) finish(err error) {
	if e.cancel != nil {
		e.cancel(ErrAnswered)
	}
	e.end(err)
}

// contextLocked makes the context, if need be.
func (t *task) contextLocked() context.Context {
	if t.ctx != nil {
		return t.ctx
	}
	ctx := t.session.base
	if t.span != nil {
		ctx = trace.ContextWithSpan(ctx, t.span)
	} else if t.trace.IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, t.trace)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	t.ctx, t.cancel = ctx, cancel
	if t.deadline.IsZero() {
		if t.interrupted != nil {
			cancel(t.interrupted)
		}
		return ctx
	}
	ctx, stop := context.WithDeadline(ctx, t.deadline)
	t.ctx = ctx
	t.cancel = func(cause error) {
		cancel(cause)
		stop()
	}
	if t.interrupted != nil && !t.aboutToExpire() {
		cancel(t.interrupted)
	}
	return ctx
}

// aboutToExpire reports whether the caller's deadline has passed and ours is about
// to. The context is then left to its own timer, so that its error is
// context.DeadlineExceeded and not context.Canceled.
func (t *task) aboutToExpire() bool {
	return t.interrupted == context.DeadlineExceeded && !t.deadline.IsZero() && time.Until(t.deadline) < deadlineSkew //nolint:errorlint // Only a Cancel sets this very value.
}

// interrupt ends a task that has been taken out of its session's table.
func (t *task) interrupt(cause error) {
	t.session.mu.Lock()
	t.interrupted = cause
	t.endStreamLocked(cause)
	cancel := t.cancel
	t.session.mu.Unlock()
	if cancel != nil && !t.aboutToExpire() {
		cancel(t.interrupted)
	}
	t.end(t.interrupted)
}

// answeredContext is the context of every call that has been answered.
var answeredContext = func() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	cancel(ErrAnswered)
	return ctx
}()
