package rpc

import (
	"sync"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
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

// goroutines run the OnGoroutine handlers. Whenever calls are queued, one goroutine that
// runs no handler is on its way to them, so no call waits for another's handler. A burst of
// quick calls is thus served by one or two goroutines, and not by one each.
type goroutines struct {
	running *sync.WaitGroup

	mu    sync.Mutex
	queue fifo.Queue[job]
	// summoned means that a goroutine is on its way to the queue.
	summoned bool
	// idle has the latest last, since its stack is still in the cache.
	idle   []chan struct{}
	closed bool
}

// submit is called on the request's loop.
func (g *goroutines) submit(r Request) {
	j, s := newJob(r), r.task.session
	s.handlers.Add(1)
	s.held.Add(int64(len(j.body)))
	if s.handOver(&j) {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.queue.Push(j)
	g.summonLocked()
	s.host.Loop().Yield()
}

func (g *goroutines) summonLocked() {
	if g.summoned || g.queue.Len() == 0 {
		return
	}
	g.summoned = true
	if last := len(g.idle) - 1; last >= 0 {
		g.idle[last] <- struct{}{}
		g.idle = g.idle[:last]
	} else {
		g.running.Go(g.work)
	}
}

func (g *goroutines) work() {
	var j job
	wake := make(chan struct{}, 1)
	for summoned := true; g.next(&j, wake, summoned); summoned = false {
		for more := true; more; {
			s := j.task.session
			j.serveAndRelease()
			more = s.awaitDirectly(&j)
		}
	}
}

// next waits for a job, and reports false if the goroutine is to end.
func (g *goroutines) next(j *job, wake chan struct{}, summoned bool) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	for ; ; summoned = true {
		if g.summoned = g.summoned && !summoned; g.queue.Len() > 0 {
			*j = g.queue.Pop()
			g.queue.Shrink(maxIdle)
			g.summonLocked()
			return true
		}
		if g.closed || len(g.idle) == maxIdle {
			return false
		}
		g.idle = append(g.idle, wake)
		g.mu.Unlock()
		<-wake
		g.mu.Lock()
	}
}

// close ends the goroutines once they have served the queue. No call may follow.
func (g *goroutines) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, wake := range g.idle {
		close(wake)
	}
	g.idle, g.closed = nil, true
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
