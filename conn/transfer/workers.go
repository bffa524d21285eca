package transfer

import (
	"sync"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// maxQueuedJobs is more than a client that keeps its limits can ask of one connection.
const maxQueuedJobs = 1 << 14

// workers runs jobs that may block, in order, on up to limit goroutines. It has none
// while it has no job.
type workers struct {
	limit int

	mu      sync.Mutex
	running int
	waiting fifo.Queue[func()]
}

// add reports false if too many jobs are waiting.
func (w *workers) add(job func()) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.running < w.limit:
		w.running++
		go w.run(job)
	case w.waiting.Len() < maxQueuedJobs:
		w.waiting.Push(job)
	default:
		return false
	}
	return true
}

func (w *workers) run(job func()) {
	for ; job != nil; job = w.next() {
		job()
	}
}

func (w *workers) next() func() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.waiting.Len() > 0 {
		return w.waiting.Pop()
	}
	w.running--
	w.waiting.Trim()
	return nil
}
