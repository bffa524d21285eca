package rpc

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/loop"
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
	// for the session, and ended that OnClose has run.
	counted, ended bool
	violation      error
	member         member
	flushing       loop.Job

	// workers.mu guards queue.
	queue jobQueue

	mu    sync.Mutex
	out   outbox
	tasks map[uint64]*task
	spare []*task
	// closed is why the session takes no more calls. Only the loop sets it.
	closed     error
	sentGoAway bool
}

func newSession(server *Server, c *conn.Conn) *session {
	info := c.Info()
	s := &session{
		server: server, host: hostOf(c.Reactor()), remote: info.Remote.String(), maxMessage: info.MaxMessageSize,
		tasks: make(map[uint64]*task),
	}
	s.out = outbox{conn: c, holding: s.setBlocked}
	s.flushing.Init(s.host.Loop(), loop.Poll, s.flush)
	return s
}

// setBlocked starts no more handlers while replies are waiting behind a full
// backlog, which bounds them.
func (s *session) setBlocked(blocked bool) {
	if blocked {
		s.out.conn.Pause()
	} else {
		s.out.conn.Resume()
	}
	s.server.workers.setBlocked(&s.queue, blocked)
}

func (s *session) receive(message []byte) {
	if s.closed != nil || s.server.aborted.Err() != nil {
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
	} else {
		s.server.workers.submit(r)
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
	t.interrupt(cause)
}

// close interrupts the unanswered calls, and ends our direction.
func (s *session) close(cause error) {
	s.mu.Lock()
	tasks := s.tasks
	s.tasks, s.closed = nil, cmp.Or(s.closed, cause)
	s.mu.Unlock()
	_ = s.out.conn.Close()
	s.server.workers.discard(&s.queue)
	interrupt := func() {
		for _, t := range tasks {
			t.interrupt(cause)
		}
	}
	if len(tasks) > stepSize {
		s.server.workers.running.Go(interrupt)
	} else {
		interrupt()
	}
	// The job finishes the flush if a Response.Done calls runtime.Goexit.
	s.flushing.Schedule()
	s.flush()
}

// goAway tells the client to send no more calls.
func (s *session) goAway() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.sentGoAway {
		s.sentGoAway = true
		_ = s.out.send(wire.AppendGoAway(nil))
	}
}

// send is for frames that can fail only if the connection is ending.
func (s *session) send(message []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.out.send(message)
}

// flush empties the outbox as far as it can, and then releases a session that has
// ended. It is for the loop.
func (s *session) flush() {
	for range stepSize {
		s.mu.Lock()
		moved, done, err := s.out.postNext()
		s.mu.Unlock()
		if done != nil {
			done(err)
		} else if !moved {
			s.releaseIfEnded()
			return
		}
	}
	s.flushing.Schedule()
}

func (s *session) releaseIfEnded() {
	if s.ended && s.counted {
		s.counted = false
		s.member.leave()
		s.server.open.Done()
	}
}
