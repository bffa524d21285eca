package rpc

import "github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"

// handlersPerCall bounds a connection's OnGoroutine handlers, which a client could
// otherwise pile up by cancelling. Beside the calls and the streams that MaxCalls allows,
// as many again may be on their way out.
const handlersPerCall = 4

// unsentBacklogs is how many times Conn.MaxBacklog of a client's answers may wait to be sent.
const unsentBacklogs = 4

// job is a request with the memory of its body, which is the last size bytes of buffer.
type job struct {
	Request
	buffer          *mux.Buffer
	size, footprint int
}

func (j *job) serveIfWanted() {
	j.body = nil
	if j.buffer != nil {
		j.buffer.Join()
		j.body = j.buffer.Bytes[len(j.buffer.Bytes)-j.size:]
	}
	j.Request.serveIfWanted()
}

// release needs no lock.
func (j *job) release() {
	if j.buffer != nil {
		j.buffer.Free()
		j.task.session.mux.Account.Hold(-j.footprint)
	}
}

func (s *session) mayStartLocked(m *method) bool {
	return !s.blocked && (m.place != onGoroutine || s.handlers/handlersPerCall < s.server.cfg.MaxCalls)
}

// start is for the loop.
func (s *session) start(j *job) {
	switch j.method.place {
	case onLoop:
		defer j.release()
		j.serveIfWanted()
	case onWorker:
		s.server.workers.submit(j)
	case onGoroutine:
		if !s.handOver(j) {
			s.server.running.Add(1)
			go s.serveOnGoroutine(j)
			s.host.Loop().Yield()
		}
	}
}

// serveOnGoroutine is all that a goroutine does, so a thread that the handler has locked
// and changed ends with it. Without a job it first waits on the connection for one.
func (s *session) serveOnGoroutine(j *job) {
	defer s.server.running.Done()
	growStack()
	if j == nil {
		j = s.awaitDirectly()
	}
	if j != nil {
		// This is deferred because the handler may call runtime.Goexit.
		defer s.handlerReturned(j)
		j.serveIfWanted()
	}
}

// growStack makes one cheap copy of an empty stack, where a handler would make several of
// a deep one.
//
//go:noinline
func growStack() {
	var frame [6 << 10]byte
	keep(frame[:0])
}

//go:noinline
func keep([]byte) {}

func (s *session) handlerReturned(j *job) {
	j.release()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handlers--
	s.startWaitingLocked()
	if s.direct.long() && !s.direct.waiting {
		s.server.running.Add(1)
		go s.serveOnGoroutine(nil)
	}
}

// weighUnsentLocked starts no more of a client's calls while its answers wait, which bounds
// them. It takes several to do that, however large one is.
func (s *session) weighUnsentLocked(before, after int) {
	most := s.server.cfg.Conn.MaxBacklog
	s.unsent += min(after, most) - min(before, most)
	blocked := s.unsent/unsentBacklogs >= most
	if blocked != s.blocked {
		s.blocked = blocked
		s.server.workers.setBlocked(&s.queue, blocked)
		s.startWaitingLocked()
	}
}

func (s *session) startWaitingLocked() {
	if s.waiting.Len() > 0 && !s.starting {
		s.starting = true
		s.laterCounted(s.startNext)
	}
}

// startNext starts the oldest waiting call, if it may, and has the loop come back for more.
func (s *session) startNext() {
	j := s.takeWaiting()
	if j != nil {
		s.start(j)
	}
}

func (s *session) takeWaiting() *job {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.starting = false
	if s.waiting.Len() == 0 || s.closed != nil {
		return nil
	}
	j := s.waiting.Front().Value.(*job)
	if !s.mayStartLocked(j.method) {
		return nil
	}
	s.waiting.Remove(j.task.waiting)
	j.task.waiting = nil
	if j.method.place == onGoroutine {
		s.handlers++
	}
	s.startWaitingLocked()
	return j
}
