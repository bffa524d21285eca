package rpc

import (
	"container/list"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// task is a call on a server, from its first byte until its answer has left. A plain one
// whose answer leaves at once is used again. serverConn.mu guards it.
type task struct {
	sc *serverConn
	// use counts the answers, so that an old Request cannot reach a new call.
	use  uint64
	flow mux.Call
	// unwanted copies whether interrupted is set, and needs no lock. Such a task is not used again.
	unwanted atomic.Bool
	taskState
}

type taskState struct {
	// admitted means that the call has arrived whole, and left that it is over.
	stream, admitted, left bool
	began, deadline        time.Time
	trace                  trace.SpanContext
	baggage                string
	observation
	// waiting is its place among the connection's jobs that may not start yet.
	waiting *list.Element
	// pipe is nil unless the call is a stream.
	pipe                    *pipe
	sentHeader, sentTrailer bool

	buffer, source wire.Memory
	// written is how far the buffer has been filled.
	written int
	pull    *pull
	// usedMemory means that operations refer to the task.
	usedMemory bool

	// ctx is made when it is first asked for.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// interrupted is why nobody waits for an answer any more.
	interrupted error
	// unsent counts the bytes of its metadata and answer that had to wait for their turns.
	unsent int
	// replied, if not nil, is closed when the call is over.
	replied chan struct{}
}

func (t *task) counter() *int {
	if t.stream {
		return &t.sc.streams
	}
	return &t.sc.calls
}

// checkLocked tells why the request cannot be answered, if it cannot.
func (r *Request) checkLocked() error {
	t := r.task
	switch {
	case t.use != r.use:
		return ErrAnswered
	case t.interruptionLocked() != nil:
		return t.abandonedLocked()
	}
	return nil
}

func (t *task) abandonedLocked() error {
	return fmt.Errorf("the caller of %q no longer waits: %w", t.method.label(), t.interruptionLocked())
}

// interruptionLocked also covers a task that its connection's close has yet to reach.
func (t *task) interruptionLocked() error {
	if t.interrupted != nil {
		return t.interrupted
	}
	return t.sc.closed
}

// ending is what is left to do for an answered call, without the lock.
type ending struct {
	observation
	cancel context.CancelCauseFunc
}

func (e *ending) finish(err error) {
	if e.cancel != nil {
		e.cancel(ErrAnswered)
	}
	e.end(err)
}

// retireLocked marks a task as answered. Its answer is yet to be sent.
func (t *task) retireLocked() ending {
	e := ending{t.observation, t.cancel}
	t.use++
	t.span, t.timing, t.cancel = nil, callmetrics.Timing{}, nil
	t.stopWorkLocked(ErrAnswered)
	return e
}

// stopWorkLocked ends what the handler is waiting for.
func (t *task) stopWorkLocked(cause error) {
	if t.pipe != nil {
		t.sc.mux.Discard(&t.flow)
		t.pipe.endLocked(cause, cause)
	}
	if t.pull != nil {
		t.sc.stopPullLocked(t.pull, cause)
	}
}

// answerLocked sends the call's last message, whose memory it may borrow until the task has left.
func (t *task) answerLocked(msg *mux.Message) {
	s := t.sc
	if s.mux.Send(&t.flow, msg) {
		t.leaveLocked()
		return
	}
	s.mux.StopReceiving(&t.flow)
	t.holdUnsentLocked(len(msg.Body))
	// The rest waits for the client's confirmations, which somebody must read.
	s.endDirectLocked()
}

func (t *task) holdUnsentLocked(bytes int) {
	t.sc.mux.Account.Hold(bytes)
	t.sc.weighUnsentLocked(t.unsent, t.unsent+bytes)
	t.unsent += bytes
}

// Sent implements mux.Owner.
func (t *task) Sent(kind wire.Kind) {
	switch kind {
	case wire.KindData:
		t.pipe.sentLocked()
	case wire.KindReply, wire.KindFailure:
		t.leaveLocked()
	default:
	}
}

// leaveLocked takes a task off its connection.
func (t *task) leaveLocked() {
	if t.left {
		return
	}
	t.left = true
	t.sc.mux.Close(&t.flow)
	*t.counter()--
	if t.unsent > 0 {
		t.holdUnsentLocked(-t.unsent)
	}
	if t.replied != nil {
		close(t.replied)
		t.sc.host.Loop().Yield()
	}
}

// recycleLocked is for a task that has just been answered.
func (t *task) recycleLocked() {
	s := t.sc
	if t.left && t.pipe == nil && !t.usedMemory && len(s.spare) < maxSpareTasks {
		t.taskState = taskState{}
		s.spare = append(s.spare, t)
	}
}

// cutShortLocked answers in the handler's place, or in that of an answer that has not all
// left. The connection sends this after what has been written into the call's memory or
// read from it, so the client then knows that no byte will move.
func (t *task) cutShortLocked(failure wire.Failure, cause error) {
	if !t.left {
		t.interruptLocked(cause)
		t.sendFailureNowLocked(failure)
	}
}

func (t *task) sendFailureNowLocked(failure wire.Failure) {
	t.sc.mux.SendNow(wire.Header{Kind: wire.KindFailure, Flags: uint8(failure.Status), ID: t.flow.ID}, failure.Append(nil))
}

// exhaustLocked ends a call for which there is no memory.
func (t *task) exhaustLocked() {
	failure := wire.Failure{Status: wire.Overloaded, Text: tooMuchHeld}
	if t.admitted {
		failure.Status = wire.Exhausted
	}
	t.cutShortLocked(failure, errorOf(failure))
}

func (t *task) interruptLocked(cause error) {
	s := t.sc
	t.interrupted = cause
	t.unwanted.Store(true)
	t.stopWorkLocked(cause)
	t.leaveLocked()
	if t.waiting != nil {
		s.waiting.Remove(t.waiting).(*job).release()
		t.waiting = nil
	}
	if t.cancel != nil && !t.aboutToExpire() {
		t.cancel(cause)
	}
	if t.observed() {
		observed := t.observation
		s.laterCounted(func() { observed.end(cause) })
	}
}
