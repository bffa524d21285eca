package rpc

const tooMuchHeld = "the server's handlers hold MaxHeld bytes of requests and unread messages"

// hasRoomFor keeps the last eighth of the server's limit for connections that hold little.
func (s *session) hasRoomFor(bytes int) bool {
	limit := int64(s.server.cfg.MaxHeld)
	if s.held.Load() >= limit/8 {
		limit -= limit / 8
	}
	return s.server.held.Load()+int64(bytes) <= limit
}

func (s *session) hold(bytes int) {
	s.held.Add(int64(bytes))
	s.server.held.Add(int64(bytes))
}

// startGoroutine gives a call a goroutine that serves no other, so that a thread which
// its handler has locked and changed ends with it. It is called on the request's loop.
func (s *session) startGoroutine(r Request) {
	j := newJob(r)
	s.handlers.Add(1)
	s.hold(len(j.body))
	if s.handOver(&j) {
		return
	}
	s.server.workers.running.Go(j.serveAndRelease)
	s.host.Loop().Yield()
}

func (j *job) serveAndRelease() {
	s := j.task.session
	// This is deferred because the handler may call runtime.Goexit.
	defer func() {
		s.handlers.Add(-1)
		s.hold(-len(j.body))
		j.copied.free()
		if s.direct.on.Load() {
			s.server.workers.running.Go(s.serveDirectly)
		}
	}()
	j.serve()
}

func (s *session) serveDirectly() {
	var j job
	if s.awaitDirectly(&j) {
		j.serveAndRelease()
	}
}
