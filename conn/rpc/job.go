package rpc

import "github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"

// handlersPerCall bounds a connection's OnGoroutine handlers, which a client could
// otherwise pile up by cancelling. Beside the calls and the streams that MaxCalls allows,
// as many again may be on their way out.
const handlersPerCall = 4

// unsentBacklogs is how many times Conn.MaxBacklog of a client's answers may wait to be sent.
const unsentBacklogs = 4

// smallBody is the size up to which a job holds a body itself. MaxCalls bounds such jobs,
// so they do not count against MaxHeld.
const smallBody = 256

// job is a request with the memory of its body, which is in small, or else is the last
// size bytes of buffer. Those of OnGoroutine handlers are used again.
type job struct {
	Request
	buffer          *mux.Buffer
	size, footprint int
	// awaited means that a goroutine was waiting on the connection when the job could start.
	awaited bool
	// goroutine is kept with the job, so that starting it allocates nothing.
	goroutine func()
	small     [smallBody]byte
}

// newJobLocked takes the buffer of a body that was put together, and copies any other.
func (s *serverConn) newJobLocked(r *Request, size int, buffer *mux.Buffer) (j *job) {
	last := len(s.spareJobs) - 1
	if last >= 0 && r.method.executor == onGoroutine {
		j, s.spareJobs = s.spareJobs[last], s.spareJobs[:last]
	} else {
		j = new(job)
	}
	j.Request, j.size, j.buffer = *r, size, buffer
	if buffer == nil && size <= smallBody {
		j.body = append(j.small[:0], r.body...)
		return j
	}
	if buffer == nil {
		j.buffer = mux.Copy(r.body)
	}
	j.footprint = j.buffer.Footprint()
	s.mux.Account.Hold(j.footprint)
	return j
}

func (j *job) serveIfWanted() {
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
		j.task.sc.mux.Account.Hold(-j.footprint)
	}
}

// countStartLocked comes before start. The server counts all of a connection's handlers as one,
// which keeps each call off a counter that every core shares.
func (s *serverConn) countStartLocked(j *job) {
	if j.method.executor != onGoroutine {
		return
	}
	j.awaited = s.direct.waiting
	s.handlers++
	if s.handlers == 1 {
		s.server.running.Add(1)
	}
}

func (s *serverConn) mayStartLocked(m *method) bool {
	return !s.blocked && (m.executor != onGoroutine || s.handlers/handlersPerCall < s.server.cfg.MaxCalls)
}

// start is for the loop.
func (s *serverConn) start(j *job) {
	switch j.method.executor {
	case onLoop:
		defer j.release()
		j.serveIfWanted()
	case onWorker:
		s.server.workers.submit(j)
	case onGoroutine:
		if !j.awaited || !s.handOver(j) {
			s.startGoroutine(j)
		}
	}
}

// weighUnsentLocked starts no more of a client's calls while its answers wait, which bounds
// them. It takes several to do that, however large one is.
func (s *serverConn) weighUnsentLocked(before, after int) {
	most := s.server.cfg.Conn.MaxBacklog
	s.unsent += min(after, most) - min(before, most)
	blocked := s.unsent/unsentBacklogs >= most
	if blocked != s.blocked {
		s.blocked = blocked
		s.server.workers.setBlocked(&s.queue, blocked)
		s.startWaitingLocked()
	}
}

func (s *serverConn) startWaitingLocked() {
	if s.waiting.Len() > 0 && !s.starting {
		s.starting = true
		s.laterCounted(s.startNext)
	}
}

// startNext starts the oldest waiting call, if it may, and has the loop come back for more.
func (s *serverConn) startNext() {
	j := s.takeWaiting()
	if j != nil {
		s.start(j)
	}
}

func (s *serverConn) takeWaiting() *job {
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
	s.countStartLocked(j)
	s.startWaitingLocked()
	return j
}
