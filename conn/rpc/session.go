package rpc

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// maxSpareTasks bounds what a connection keeps after a burst.
const maxSpareTasks = 64

// handlersPerCall bounds a connection's OnGoroutine handlers, which a client could
// otherwise pile up by cancelling. Beside the calls and the streams that MaxCalls allows,
// as many again may be on their way out.
const handlersPerCall = 4

// session is a server's side of one connection.
type session struct {
	server     *Server
	host       host
	remote     string
	maxMessage int
	// base is what the contexts of calls derive from.
	base context.Context
	// handlers counts the running OnGoroutine handlers, and held the bytes of their
	// requests and unread messages.
	handlers atomic.Int32
	held     atomic.Int64

	// The loop alone uses these. counted means that the server's shutdown waits
	// for the session, and ended that OnClose has run.
	counted, ended bool
	violation      error
	member         member
	flushing       loop.Job

	// workers.mu guards queue.
	queue jobQueue

	mu     sync.Mutex
	out    outbox
	tasks  map[uint64]*task
	spare  []*task
	direct directSession
	// streams counts those among the tasks.
	streams int
	// closed is why the session takes no more calls. Only the loop sets it.
	closed     error
	sentGoAway bool
}

func newSession(server *Server, c *conn.Conn) *session {
	info := c.Info()
	s := &session{
		server: server, host: hostOf(c.Reactor()), remote: info.Remote.String(), maxMessage: info.MaxMessageSize,
		tasks: make(map[uint64]*task), base: context.Background(),
	}
	s.direct.guest.Init(s.host.Loop())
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
	case h.Kind == wire.KindData || h.Kind == wire.KindEnd || h.Kind == wire.KindCredit:
		err = s.continued(h, rest)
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
	m, timing := s.server.lookUp(name), s.server.metrics.Start()
	s.mu.Lock()
	if s.tasks[h.ID] != nil {
		s.mu.Unlock()
		return fmt.Errorf("two calls have the id %d", h.ID)
	}
	if refusal := s.refusalLocked(&call, m, len(body)); refusal.Status != 0 {
		_ = s.out.send(refusal.Append(nil, h.ID))
		s.mu.Unlock()
		recordServed(timing, m, errorOf(refusal))
		return nil
	}
	t := s.admitLocked(&call)
	t.timing, t.method = timing, m
	request := Request{task: t, use: t.use, id: call.ID, method: m, body: body, metadata: Metadata(call.Metadata), pipe: t.pipe}
	if s.server.cfg.Direct {
		s.noteLocked(&request)
	}
	s.mu.Unlock()
	s.dispatch(&request, &call)
	return nil
}

// refusalLocked returns the zero Failure for a call that may run. Streams are counted
// apart, so that however many stay open, other calls go on.
func (s *session) refusalLocked(call *wire.Call, m *method, size int) wire.Failure {
	overloaded := func(format string, n int) wire.Failure {
		return wire.Failure{Status: wire.Overloaded, Text: fmt.Sprintf(format, n)}
	}
	switch cfg := &s.server.cfg; {
	case m == nil:
		return wire.Failure{Status: wire.UnknownMethod}
	case call.Stream && m.place != onGoroutine:
		return wire.Failure{Status: wire.UnknownMethod, Text: "its handler takes no streams"}
	case size > cfg.MaxRequestSize:
		return wire.Failure{Status: wire.RequestTooLarge, Text: requestTooLarge(size, cfg.MaxRequestSize)}
	case call.Stream && s.streams >= cfg.MaxCalls:
		return overloaded("this connection has %d streams open", s.streams)
	case !call.Stream && len(s.tasks)-s.streams >= cfg.MaxCalls:
		return overloaded("this connection has %d calls unanswered", cfg.MaxCalls)
	case m.place != onGoroutine:
	case int(s.handlers.Load())/handlersPerCall >= cfg.MaxCalls:
		return overloaded("this connection has %d handlers running", handlersPerCall*cfg.MaxCalls)
	case !s.hasRoomFor(size):
		return wire.Failure{Status: wire.Overloaded, Text: tooMuchHeld}
	}
	return wire.Failure{}
}

func requestTooLarge(size, limit int) string {
	return fmt.Sprintf("the request has %d bytes, and the server's MaxRequestSize is %d", size, limit)
}

func (s *session) admitLocked(call *wire.Call) *task {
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
	if call.Stream {
		t.pipe = s.newPipeLocked(call.ID)
	}
	s.tasks[call.ID] = t
	return t
}

func (s *session) dispatch(r *Request, call *wire.Call) {
	if call.Trace.IsSampled() {
		// Nobody else can reach the task before its handler starts.
		r.task.span = s.host.startSpan(trace.ContextWithSpanContext(context.Background(), call.Trace), trace.SpanKindServer, r.method.label(), s.remote)
	}
	switch r.method.place {
	case onLoop:
		r.serve()
	case onWorker:
		s.server.workers.submit(*r)
	case onGoroutine:
		s.startGoroutine(*r)
	}
}

// cancelled confirms a Cancel, unless the answer is on its way. Either tells the
// client that nothing more will be written into the call's buffer.
func (s *session) cancelled(h wire.Header) {
	cause, status := context.Canceled, wire.Cancelled
	if h.Expired() {
		cause, status = context.DeadlineExceeded, wire.Expired
	}
	s.cutShort(h.ID, wire.Failure{Status: status}, cause)
}

// cutShort answers a call in its handler's place, if it is still unanswered.
func (s *session) cutShort(id uint64, failure wire.Failure, cause error) {
	s.mu.Lock()
	t := s.tasks[id]
	if t == nil {
		s.mu.Unlock()
		return
	}
	delete(s.tasks, id)
	t.interrupted = cause
	t.endStreamLocked(cause)
	s.mu.Unlock()
	s.send(failure.Append(nil, id))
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
