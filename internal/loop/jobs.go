package loop

import "github.com/rdmareactor/rdmareactor/internal/fifo"

type jobQueue struct{ queue fifo.Queue[func()] }

func (q *jobQueue) push(fn func()) { q.queue.Push(fn) }
func (q *jobQueue) len() int       { return q.queue.Len() }

// run leaves the jobs that its own jobs add for the next round.
func (q *jobQueue) run() {
	for n := min(q.len(), jobsPerRound); n > 0; n-- {
		q.queue.Pop()()
	}
}

// Job is work that is scheduled many times and queued at most once.
type Job struct {
	loop   *Loop
	run    func()
	phase  Phase
	queued bool
}

// Init prepares a job, which must not be copied afterwards.
func (j *Job) Init(l *Loop, p Phase, fn func()) {
	j.loop, j.phase = l, p
	j.run = func() {
		j.queued, l.running = false, j
		fn()
		l.running = nil
	}
}

// Schedule queues the job unless it is queued already.
func (j *Job) Schedule() {
	if !j.queued {
		j.queued = true
		j.loop.Schedule(j.phase, j.run)
	}
}
