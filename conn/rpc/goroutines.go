package rpc

import (
	"sync"
	"sync/atomic"
)

const (
	// maxIdle is how many goroutines a server keeps between calls. A new one would have
	// to grow its stack again, which costs more than the rest of a small call.
	maxIdle = 128
	// maxHeldBytes bounds the requests of one connection's OnGoroutine handlers, with the
	// unread messages of its streams.
	maxHeldBytes = 1 << 30
	tooMuchHeld  = "this connection's handlers hold 1 GiB of requests and unread messages"
)

func (s *session) hasRoomFor(bytes int) bool { return s.held.Load()+int64(bytes) <= maxHeldBytes }

// goroutines run the OnGoroutine handlers, none of which waits for another.
type goroutines struct {
	running *sync.WaitGroup
	// jobs has no buffer, so it takes a job only while a goroutine waits for one.
	jobs chan job
	idle atomic.Int32
}

// submit is called on the request's loop.
func (g *goroutines) submit(r Request) {
	j, s := newJob(r), r.task.session
	s.handlers.Add(1)
	s.held.Add(int64(len(j.body)))
	select {
	case g.jobs <- j:
	default:
		g.running.Add(1)
		go g.work(j)
	}
	s.host.Loop().Yield()
}

func (g *goroutines) work(j job) {
	defer g.running.Done()
	for more := true; more; g.idle.Add(-1) {
		j.serveAndRelease()
		if more = g.idle.Add(1) <= maxIdle; more {
			j, more = <-g.jobs
		}
	}
}

func (j *job) serveAndRelease() {
	// This is deferred because the handler may call runtime.Goexit.
	defer func() {
		s := j.task.session
		s.handlers.Add(-1)
		s.held.Add(-int64(len(j.body)))
		j.copied.free()
		*j = job{}
	}()
	j.serve()
}
