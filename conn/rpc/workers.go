package rpc

import (
	"container/list"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// workers run the handlers that may block. A worker lives while it has work.
//
// The connections that have calls waiting take turns. One that is not taking its
// replies gets no turn, so at most one more reply for each worker is kept for it.
type workers struct {
	limit, maxQueue int
	running         *sync.WaitGroup

	mu   sync.Mutex
	busy int
	// Each *jobQueue that is not empty is in one of these lists.
	ready, blocked      list.List
	queued, queuedBytes int
}

// jobQueue is one connection's calls that wait for a worker. workers.mu guards it.
type jobQueue struct {
	jobs    fifo.Queue[*job]
	bytes   int
	blocked bool
	element *list.Element
}

// submit runs, queues or refuses a request. It is called on the request's loop.
func (w *workers) submit(j *job) {
	s := j.task.sc
	var refused []*job
	w.mu.Lock()
	if w.busy < w.limit && s.queue.jobs.Len() == 0 {
		w.startLocked(j)
		s.host.Loop().Yield()
	} else {
		refused = w.enqueueLocked(&s.queue, j)
	}
	w.mu.Unlock()
	for _, j := range refused {
		_ = j.fail(wire.Failure{Status: wire.Overloaded, Text: "every worker is busy and their queue is full"})
		j.release()
	}
}

// enqueueLocked makes room, if need be, at the expense of blocked connections.
func (w *workers) enqueueLocked(q *jobQueue, j *job) (refused []*job) {
	for w.queued >= w.maxQueue || w.queuedBytes+j.size > maxQueuedBytes {
		if w.blocked.Len() == 0 || q.blocked || len(refused) == stepSize {
			return append(refused, j)
		}
		refused = append(refused, w.popLocked(&w.blocked))
	}
	q.jobs.Push(j)
	w.countLocked(q, 1, j.size)
	if q.element == nil {
		q.element = w.listOf(q).PushBack(q)
	}
	return refused
}

// popLocked takes a job from the first queue of a list, which then goes last.
func (w *workers) popLocked(from *list.List) *job {
	q := from.Front().Value.(*jobQueue)
	j := q.jobs.Pop()
	w.countLocked(q, -1, -j.size)
	if q.jobs.Len() > 0 {
		from.MoveToBack(q.element)
	} else {
		from.Remove(q.element)
		q.element = nil
		q.jobs.Shrink(maxSpareTasks)
	}
	return j
}

func (w *workers) countLocked(q *jobQueue, jobs, bytes int) {
	w.queued += jobs
	w.queuedBytes += bytes
	q.bytes += bytes
}

func (w *workers) listOf(q *jobQueue) *list.List {
	if q.blocked {
		return &w.blocked
	}
	return &w.ready
}

// setBlocked holds back a connection's calls, or lets them run again.
func (w *workers) setBlocked(q *jobQueue, blocked bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	before := w.listOf(q)
	q.blocked = blocked
	if q.element != nil {
		before.Remove(q.element)
		q.element = w.listOf(q).PushBack(q)
	}
	for w.busy < w.limit && w.ready.Len() > 0 {
		w.startLocked(w.popLocked(&w.ready))
	}
}

// discard drops the calls of a connection that has ended.
func (w *workers) discard(q *jobQueue) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if q.element != nil {
		w.listOf(q).Remove(q.element)
		w.countLocked(q, -q.jobs.Len(), -q.bytes)
		for q.jobs.Len() > 0 {
			q.jobs.Pop().release()
		}
		q.element = nil
	}
}

func (w *workers) startLocked(j *job) {
	w.busy++
	w.running.Add(1)
	go w.work(j)
}

// work serves one job. The next gets a new goroutine, in case the handler has locked and
// changed its thread, or has called runtime.Goexit.
func (w *workers) work(j *job) {
	defer func() {
		j.release()
		next := w.next()
		if next != nil {
			go w.work(next)
		} else {
			w.running.Done()
		}
	}()
	j.serveIfWanted()
}

// next takes a job, or else retires the worker.
func (w *workers) next() *job {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ready.Len() == 0 {
		w.busy--
		return nil
	}
	return w.popLocked(&w.ready)
}
