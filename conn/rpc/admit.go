package rpc

import (
	"context"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

const (
	// maxSpareTasks bounds what a connection keeps after a burst.
	maxSpareTasks = 64
	tooMuchHeld   = "the server holds MaxHeld bytes of requests, unread messages and unsent answers"
)

// admission is a call that has arrived whole, on its way out of the connection's lock.
type admission struct {
	Request
	// job is nil for an OnLoop handler that can use the frame itself.
	job *job
	// waits means that the job is among those that the connection has waiting.
	waits bool
	// parent, if it is sampled, is what the server's span is to be the child of.
	parent trace.SpanContext
}

// calledLocked takes the start of a call, or all of it.
func (s *serverConn) calledLocked(a *mux.Arrival, admitted *admission) error {
	if a.Call == nil {
		s.acceptLocked(a)
	}
	t := a.Call.Owner.(*task)
	if a.Partial {
		t.began = time.Now()
		refusal := s.refusalLocked(t, a.Size-wire.MaxHead, len(a.Body))
		if refusal.Status != 0 {
			t.cutShortLocked(refusal, errorOf(refusal))
		} else {
			s.mux.Assemble(a, nil)
		}
		return nil
	}
	var call wire.Call
	name, body, err := call.Parse(a.Flags, a.Body)
	if err != nil {
		return err
	}
	m, size := s.server.lookUp(name), len(body)+a.Size-len(a.Body)
	t.admitLocked(&call, m)
	// What has been put together already counts as held, and an OnLoop handler holds nothing.
	held := size
	if a.Buffer != nil || m != nil && m.executor == onLoop && !s.blocked {
		held = 0
	}
	var refusal wire.Failure
	switch {
	case m == nil:
		refusal = wire.Failure{Status: wire.UnknownMethod}
	case t.stream && m.executor != onGoroutine:
		refusal = wire.Failure{Status: wire.UnknownMethod, Text: "its handler takes no streams"}
	default:
		refusal = s.refusalLocked(t, size, held)
	}
	if refusal.Status != 0 {
		// A refusal waits for no turn, or a client that takes none could pile them up.
		t.cutShortLocked(refusal, errorOf(refusal))
		return nil
	}
	admitted.Request = Request{task: t, use: t.use, method: m, body: body, metadata: Metadata(call.Metadata), pipe: t.pipe}
	admitted.deadline, admitted.traced, admitted.parent = t.deadline, call.Trace.IsValid() || call.Baggage != "", call.Trace
	s.assignLocked(admitted, a, size)
	return nil
}

func (s *serverConn) acceptLocked(a *mux.Arrival) {
	if !s.called {
		s.conn.AllowDisconnect(false)
	}
	var t *task
	last := len(s.spare) - 1
	if last >= 0 {
		t, s.spare = s.spare[last], s.spare[:last]
	} else {
		t = &task{sc: s}
	}
	s.mux.Accept(&t.flow, a, t)
	s.called, t.stream = true, a.Flags&wire.IsStream != 0
	*t.counter()++
}

// refusalLocked returns the zero Failure for a call that may go on, with a body of at least
// size bytes, for which it needs so much memory. Streams are counted apart, so that however
// many stay open, other calls go on.
func (s *serverConn) refusalLocked(t *task, size, memory int) wire.Failure {
	cfg := &s.server.cfg
	switch {
	case size > cfg.MaxRequestSize:
		text := fmt.Sprintf("the request has %d bytes or more, and the server's MaxRequestSize is %d", size, cfg.MaxRequestSize)
		return wire.Failure{Status: wire.RequestTooLarge, Text: text}
	case *t.counter() > cfg.MaxCalls:
		return overloaded("this connection has %d such calls unanswered", cfg.MaxCalls)
	case memory > 0 && !s.mux.Account.Fits(memory):
		return wire.Failure{Status: wire.Overloaded, Text: tooMuchHeld}
	}
	return wire.Failure{}
}

func (t *task) admitLocked(call *wire.Call, m *method) {
	s := t.sc
	t.admitted, t.buffer, t.source, t.trace, t.baggage = true, call.Buffer, call.Source, call.Trace, call.Baggage
	t.timing, t.method = s.server.metrics.Start(), m
	if call.Timeout > 0 {
		if t.began.IsZero() {
			t.began = time.Now()
		}
		t.deadline = t.began.Add(call.Timeout)
	}
	if t.stream {
		t.pipe = &pipe{transport: &s.transport, maxSend: wire.MaxBody}
		t.pipe.init(s.host, &s.mu, &t.flow)
	}
}

// assignLocked decides whether a call starts now, and keeps its body if it must.
func (s *serverConn) assignLocked(admitted *admission, a *mux.Arrival, size int) {
	r := &admitted.Request
	admitted.waits = s.waiting.Len() > 0 || !s.mayStartLocked(r.method)
	if r.method.executor == onLoop && !admitted.waits && a.Buffer == nil {
		return
	}
	j := s.newJobLocked(r, size, a.Buffer)
	admitted.job, a.Buffer = j, nil
	if admitted.waits {
		r.task.waiting = s.waiting.PushBack(j)
	} else {
		s.countStartLocked(j)
	}
	if s.server.cfg.Direct {
		s.noteLocked(j)
	}
}

// dispatch acts on an admission, on the loop.
func (s *serverConn) dispatch(admitted *admission) {
	if admitted.parent.IsSampled() {
		s.startServerSpan(&admitted.Request, admitted.parent)
	}
	switch {
	case admitted.job == nil:
		admitted.serve()
	case !admitted.waits:
		s.start(admitted.job)
	}
}

// startServerSpan keeps the application's tracer away from the connection's lock.
func (s *serverConn) startServerSpan(r *Request, parent trace.SpanContext) {
	ctx := trace.ContextWithSpanContext(context.Background(), parent)
	span := s.host.startSpan(ctx, callmetrics.ServerSpan, r.method.label(), "client", s.remote)
	s.mu.Lock()
	err := r.checkLocked()
	if err == nil {
		r.task.span = span
	}
	s.mu.Unlock()
	if err != nil {
		endSpan(span, err)
	}
}
