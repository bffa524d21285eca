package rpc

import (
	"bytes"
	"runtime"
)

// startGoroutine gives a job a new goroutine, so a thread that the handler has locked and
// changed ends with it. That costs less than to ask whether it has.
func (s *serverConn) startGoroutine(j *job) {
	if j.goroutine == nil {
		j.goroutine = func() {
			growStack(false)
			s.serveJobs(j)
		}
	}
	go j.goroutine()
	s.host.Loop().Yield()
}

// serveJobs serves j, and then direct calls for as long as they come.
func (s *serverConn) serveJobs(j *job) {
	for j != nil && s.serveJob(j) {
		j = s.awaitDirectly()
	}
}

// serveJob reports whether its goroutine is to wait on the connection for the next job.
// Starting another for that would wake a thread, which a direct call is meant to avoid.
func (s *serverConn) serveJob(j *job) (await bool) {
	reusable := false
	// This is deferred because the handler may call runtime.Goexit.
	defer func() {
		await = s.handlerReturned(j)
		if await && !reusable {
			await = false
			go func() {
				growStack(false)
				s.serveJobs(s.awaitDirectly())
			}()
		}
	}()
	j.serveIfWanted()
	reusable = j.awaited && !lockedToThread(j.small[:])
	return false
}

// lockedToThread reads the first line of the goroutine's stack trace, which is the only
// place where the runtime tells.
func lockedToThread(scratch []byte) bool {
	trace := scratch[:runtime.Stack(scratch, false)]
	return bytes.Contains(trace, []byte("locked to thread"))
}

// growStack makes one cheap copy of an empty stack, where a handler would make several of
// a deep one. Having the frame is enough for that, and only using it would clear it.
//
//go:noinline
func growStack(use bool) {
	if use {
		var frame [6 << 10]byte
		keep(frame[:])
	}
}

//go:noinline
func keep([]byte) {}

// handlerReturned reports whether awaitDirectly must follow.
func (s *serverConn) handlerReturned(j *job) (await bool) {
	j.release()
	j.Request, j.buffer = Request{}, nil
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.spareJobs) < maxSpareTasks {
		s.spareJobs = append(s.spareJobs, j)
	}
	s.startWaitingLocked()
	await = s.direct.long() && !s.direct.waiting
	if await {
		s.server.running.Add(1)
	}
	s.handlers--
	if s.handlers == 0 {
		s.server.running.Done()
	}
	return await
}
