package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Request is a call as its handler sees it. It is answered once, by Reply, Fail
// or Respond, before or after the handler returns. Its methods may be called from
// any goroutine, on any copy, and none waits.
//
// A second answer returns ErrAnswered. One that comes after the caller gave up or
// the connection ended is dropped, with an error that wraps the reason; such a
// call needs no answer. An answer that cannot be sent fails the call.
type Request struct {
	task     *task
	use, id  uint64
	method   *method
	body     []byte
	metadata Metadata
	// pipe is nil unless the call is a stream.
	pipe *pipe
}

// Method returns the name that was called.
func (r Request) Method() string { return r.method.name }

// Body returns the request's bytes, which are valid until the handler returns.
func (r Request) Body() []byte { return r.body }

// Conn returns the connection, for its Info, Stats and Value and for lending
// memory to the caller. Its messages belong to this package.
func (r Request) Conn() *conn.Conn { return r.task.session.out.conn }

// Context has the caller's deadline and trace. It ends when the call is answered
// or cancelled or its connection ends; context.Cause tells which.
func (r Request) Context() context.Context {
	s := r.task.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.task.use != r.use {
		return answeredContext
	}
	return r.task.contextLocked()
}

// BufferSize returns the length of the caller's Call.Buffer, which Response.Write
// can fill. It is zero if there is none, and once the call is answered.
func (r Request) BufferSize() int {
	s := r.task.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.task.use != r.use {
		return 0
	}
	return int(min(r.task.buffer.Length, math.MaxInt))
}

// Reply answers with a copy of body.
func (r Request) Reply(body []byte) error {
	f := newFrame(headerRoom + len(body))
	defer f.free()
	f.bytes = wire.AppendReply(f.bytes, r.id, 0, body)
	if err := r.checkSize(len(f.bytes)); err != nil {
		return r.failToSend(err)
	}
	return r.answer(f.bytes, nil)
}

// Fail answers with an error. The caller gets the *RemoteError that err is or
// wraps, context.DeadlineExceeded likewise, and otherwise a *RemoteError with
// err's text.
func (r Request) Fail(err error) error {
	if err == nil {
		return r.failToSend(invalid("Fail needs an error"))
	}
	return r.fail(failureOf(err))
}

func (r Request) fail(failure wire.Failure) error {
	return r.answer(failure.Append(nil, r.id), errorOf(failure))
}

// failToSend tells both the caller and the handler why an answer did not go.
func (r Request) failToSend(err error) error { return cmp.Or(r.fail(sendFailure(err)), err) }

func sendFailure(err error) wire.Failure {
	if errors.Is(err, conn.ErrMessageSize) {
		return wire.Failure{Status: wire.ReplyTooLarge, Text: err.Error()}
	}
	return wire.Failure{Status: wire.Failed, Text: "the reply could not be sent: " + err.Error()}
}

func (r *Request) checkSize(size int) error {
	if limit := r.task.session.maxMessage; size > limit {
		return fmt.Errorf("%w: the reply has %d bytes with its header, and the connection's MaxMessageSize is %d", conn.ErrMessageSize, size, limit)
	}
	return nil
}

func (r *Request) answer(message []byte, outcome error) error {
	s := r.task.session
	s.mu.Lock()
	if err := r.checkLocked(); err != nil {
		s.mu.Unlock()
		return err
	}
	end := r.retireLocked()
	entered := s.direct.long() && len(message) <= smallCall && s.direct.guest.Enter()
	err := s.out.send(message)
	if s.mu.Unlock(); entered {
		s.direct.guest.Leave()
	}
	if err != nil {
		outcome = err
	}
	end.finish(outcome)
	return err
}

func (r *Request) serve() {
	l, name := r.task.session.host.Loop(), slog.String("method", r.method.name)
	handle := func() { r.method.serve(*r) }
	// The panic's value is not sent, because it may be secret.
	failed := func(error) { _ = r.fail(wire.Failure{Status: wire.Panicked}) }
	if r.method.place != onLoop {
		l.GuardOffLoop("a handler", handle, failed, name)
	} else {
		l.Guard("a handler", handle, failed, name)
	}
}

// serveIfWanted is serve for a request that has waited.
func (r Request) serveIfWanted() {
	s := r.task.session
	s.mu.Lock()
	interrupted, deadline := r.task.interruptionLocked(), r.task.deadline
	s.mu.Unlock()
	switch {
	case interrupted != nil:
	case !deadline.IsZero() && time.Until(deadline) <= 0:
		_ = r.fail(wire.Failure{Status: wire.ExpiredInQueue})
	default:
		r.serve()
	}
}
