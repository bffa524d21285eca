package rpc

import (
	"sync"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// workers run the handlers that may block. A worker lives while it has work.
type workers struct {
	limit, maxQueue int
	running         sync.WaitGroup

	mu          sync.Mutex
	busy        int
	queue       fifo.Queue[job]
	queuedBytes int
}

// job is a request with the copy of its body.
type job struct {
	Request
	copied *frame
}

// submit reports whether there was room. It is called on the request's loop.
func (w *workers) submit(r Request) bool {
	j := job{r, newFrame()}
	j.copied.bytes = append(j.copied.bytes, r.body...)
	j.body = j.copied.bytes

	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.busy < w.limit:
		w.busy++
		w.running.Add(1)
		go w.work(j)
		r.task.session.host.Loop().Yield()
	case w.queue.Len() < w.maxQueue && w.queuedBytes+len(j.body) <= maxQueuedBytes:
		w.queue.Push(j)
		w.queuedBytes += len(j.body)
	default:
		j.copied.free()
		return false
	}
	return true
}

func (w *workers) work(j job) {
	more := true
	defer func() {
		// A handler that calls runtime.Goexit must not take the worker with it.
		if more {
			if j, more = w.next(); more {
				go w.work(j)
				return
			}
		}
		w.running.Done()
	}()
	for ; more; j, more = w.next() {
		j.serveIfWanted()
		j.copied.free()
	}
}

// next takes a job, or else retires the worker.
func (w *workers) next() (job, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.queue.Len() == 0 {
		w.busy--
		return job{}, false
	}
	j := w.queue.Pop()
	w.queuedBytes -= len(j.body)
	return j, true
}
