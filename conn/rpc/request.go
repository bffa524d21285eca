package rpc

import (
	"cmp"
	"errors"
	"log/slog"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// Request is a call as its handler sees it. It is answered once, by Reply, ReplyWait, Fail
// or Respond, before or after the handler returns. Its methods may be called from any
// goroutine, on any copy. Only ReplyWait, Push and Pull wait, and so are not for a callback.
//
// A second answer returns ErrAnswered. One that comes after the caller gave up or
// the connection ended is dropped, with an error that wraps the reason; such a
// call needs no answer. An answer that cannot be sent fails the call.
type Request struct {
	task     *task
	use      uint64
	method   *method
	body     []byte
	metadata Metadata
	// pipe is nil unless the call is a stream.
	pipe     *pipe
	deadline time.Time
	// traced means that the call has brought a trace or baggage.
	traced bool
}

// Method returns the name that was called.
func (r Request) Method() string { return r.method.name }

// Body returns the request's bytes, which are valid until the handler returns.
func (r Request) Body() []byte { return r.body }

// Conn returns the connection, for its Info, Stats and Value and for lending
// memory to the caller. Its messages belong to this package.
func (r Request) Conn() *conn.Conn { return r.task.sc.conn }

// Reply answers with a copy of body.
func (r Request) Reply(body []byte) error {
	err := checkBody("reply", len(body), wire.MaxBody)
	if err != nil {
		return r.failToSend(err)
	}
	return r.answer(&mux.Message{Kind: wire.KindReply, Body: body}, nil, false)
}

// ReplyWait is Reply without the copy. It waits until body has left, or the call has ended.
// An OnLoop handler cannot wait, so there it is Reply.
func (r Request) ReplyWait(body []byte) error {
	if len(body) <= mux.MaxInline || len(body) > wire.MaxBody || r.inLoopHandler() {
		return r.Reply(body)
	}
	return r.answer(&mux.Message{Kind: wire.KindReply, Body: body}, nil, true)
}

// inLoopHandler reports whether an OnLoop handler's request is being used on a loop, where a
// wait would never end. Finding the goroutine takes microseconds, so other handlers skip it.
func (r Request) inLoopHandler() bool { return r.method.executor == onLoop && loop.OnAnyLoop() }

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
	return r.answer(&mux.Message{Kind: wire.KindFailure, Flags: uint8(failure.Status), Body: failure.Append(nil)}, errorOf(failure), false)
}

// failToSend tells both the caller and the handler why an answer did not go.
func (r Request) failToSend(err error) error { return cmp.Or(r.fail(sendFailure(err)), err) }

func sendFailure(err error) wire.Failure {
	if errors.Is(err, conn.ErrMessageSize) {
		return wire.Failure{Status: wire.TooLarge, Text: err.Error()}
	}
	return wire.Failure{Status: wire.Failed, Text: "the reply could not be sent: " + err.Error()}
}

// answer keeps the message's body only if it waits.
func (r *Request) answer(msg *mux.Message, outcome error, wait bool) error {
	t, s := r.task, r.task.sc
	if !wait && len(msg.Body) > mux.MaxInline {
		msg.Own()
	}
	s.mu.Lock()
	err := r.checkLocked()
	if err != nil {
		s.mu.Unlock()
		return err
	}
	end := t.retireLocked()
	entered := s.direct.long() && len(msg.Body) <= smallCall && s.direct.assist.Enter()
	if t.written > 0 && msg.Kind == wire.KindReply {
		t.sendWrittenLocked()
	}
	if s.mux.TrySend(&t.flow, msg) {
		t.leaveLocked()
	} else {
		if !wait {
			msg.Own()
		}
		t.answerLocked(msg)
	}
	if wait && !t.left {
		err = t.awaitLeavingLocked()
	} else {
		t.recycleLocked()
	}
	err = cmp.Or(err, s.broken)
	s.mu.Unlock()
	if entered {
		s.direct.assist.Leave()
	}
	end.finish(cmp.Or(err, outcome))
	return err
}

// awaitLeavingLocked releases the lock until the answer has left or been dropped.
func (t *task) awaitLeavingLocked() error {
	t.replied = make(chan struct{})
	t.sc.mu.Unlock()
	<-t.replied
	t.sc.mu.Lock()
	if t.interrupted != nil {
		return t.abandonedLocked()
	}
	return nil
}

func (r *Request) serve() {
	l, name := r.task.sc.host.Loop(), slog.String("method", r.method.name)
	handle := func() { r.method.serve(*r) }
	// The panic's value is not sent, because it may be secret.
	failed := func(error) { _ = r.fail(wire.Failure{Status: wire.Panicked}) }
	if r.method.executor != onLoop {
		l.GuardOffLoop("a handler", handle, failed, name)
	} else {
		l.Guard("a handler", handle, failed, name)
	}
}

// serveIfWanted is serve for a request that has waited.
func (r *Request) serveIfWanted() {
	switch {
	case r.task.unwanted.Load():
	case !r.deadline.IsZero() && time.Until(r.deadline) <= 0:
		_ = r.fail(wire.Failure{Status: wire.ExpiredInQueue})
	default:
		r.serve()
	}
}
