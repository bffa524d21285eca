package rpc

import (
	"context"
	"fmt"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// maxSpareTasks bounds what a connection keeps after a burst.
const maxSpareTasks = 64

// session is a server's side of one connection.
type session struct {
	server     *Server
	host       host
	remote     string
	maxMessage int

	// The loop alone uses these. counted means that the server's shutdown waits
	// for the session.
	counted, closed bool
	violation       error

	mu    sync.Mutex
	out   outbox
	tasks map[uint64]*task
	spare []*task
}

func newSession(s *Server, c *conn.Conn) *session {
	info := c.Info()
	return &session{
		server: s, host: hostOf(c.Reactor()), remote: info.Remote.String(), maxMessage: info.MaxMessageSize,
		out: outbox{conn: c}, tasks: make(map[uint64]*task),
	}
}

func (s *session) receive(message []byte) {
	if s.closed {
		return
	}
	h, rest, err := wire.Parse(message)
	switch {
	case err != nil:
	case h.Kind == wire.KindCall:
		err = s.called(h, rest)
	case h.Kind == wire.KindCancel:
		s.cancelled(h)
	default:
		err = fmt.Errorf("a client sent a frame of kind %d", h.Kind)
	}
	if err != nil {
		s.violation = violation(err)
		s.host.Loop().Logger().Warn("closing a connection", "remote", s.remote, "error", s.violation)
		s.send(wire.AppendFatal(nil, err.Error()))
		s.close(&conn.ClosedError{Cause: s.violation})
	}
}

func (s *session) called(h wire.Header, rest []byte) error {
	var call wire.Call
	name, body, err := call.Parse(h, rest)
	if err != nil {
		return err
	}
	cfg, m := &s.server.cfg, s.server.methods[string(name)]
	var (
		request Request
		refusal wire.Failure
	)
	s.mu.Lock()
	switch {
	case s.tasks[h.ID] != nil:
		err = fmt.Errorf("two calls have the id %d", h.ID)
	case m == nil:
		refusal.Status = wire.UnknownMethod
	case len(body) > cfg.MaxRequestSize:
		refusal = wire.Failure{Status: wire.RequestTooLarge, Text: requestTooLarge(len(body), cfg.MaxRequestSize)}
	case len(s.tasks) >= cfg.MaxCalls:
		refusal = wire.Failure{Status: wire.Overloaded, Text: fmt.Sprintf("this connection has %d calls unanswered", cfg.MaxCalls)}
	default:
		request = s.admitLocked(&call, m, body)
	}
	s.mu.Unlock()
	if refusal.Status != 0 {
		s.send(refusal.Append(nil, h.ID))
	} else if err == nil {
		s.dispatch(request, &call)
	}
	return err
}

func requestTooLarge(size, limit int) string {
	return fmt.Sprintf("the request has %d bytes, and the server's MaxRequestSize is %d", size, limit)
}

func (s *session) admitLocked(call *wire.Call, m *method, body []byte) Request {
	var t *task
	if last := len(s.spare) - 1; last >= 0 {
		t, s.spare = s.spare[last], s.spare[:last]
	} else {
		t = &task{session: s}
	}
	t.buffer, t.trace = call.Buffer, call.Trace
	if call.Timeout > 0 {
		t.deadline = time.Now().Add(call.Timeout)
	}
	s.tasks[call.ID] = t
	return Request{task: t, use: t.use, id: call.ID, method: m, body: body}
}

func (s *session) dispatch(r Request, call *wire.Call) {
	if call.Trace.IsSampled() {
		// Nobody else can reach the task before its handler starts.
		r.task.span = s.host.startSpan(trace.ContextWithSpanContext(context.Background(), call.Trace), trace.SpanKindServer, r.method.name, s.remote)
	}
	if !r.method.onWorker {
		r.serve()
	} else if !s.server.workers.submit(r) {
		_ = r.fail(wire.Failure{Status: wire.Overloaded, Text: "every worker is busy and their queue is full"})
	}
}

// cancelled confirms a Cancel, unless the answer is on its way. Either tells the
// client that nothing more will be written into the call's buffer.
func (s *session) cancelled(h wire.Header) {
	cause, status := context.Canceled, wire.Cancelled
	if h.Expired() {
		cause, status = context.DeadlineExceeded, wire.Expired
	}
	s.mu.Lock()
	t := s.tasks[h.ID]
	if t == nil {
		s.mu.Unlock()
		return
	}
	delete(s.tasks, h.ID)
	t.interrupted = cause
	s.mu.Unlock()
	s.send(wire.Failure{Status: status}.Append(nil, h.ID))
	t.interrupt()
}

// close interrupts the unanswered calls, and ends our direction.
func (s *session) close(cause error) {
	s.closed = true
	s.mu.Lock()
	tasks := s.tasks
	s.tasks = nil
	for _, t := range tasks {
		t.interrupted = cause
	}
	s.mu.Unlock()
	_ = s.out.conn.Close()
	for _, t := range tasks {
		t.interrupt()
	}
	s.flush()
}

// send is for frames that can fail only if the connection is ending.
func (s *session) send(message []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.out.send(message)
}

func (s *session) flush() {
	s.mu.Lock()
	reports := s.out.flush()
	s.mu.Unlock()
	for _, report := range reports {
		report()
	}
}
