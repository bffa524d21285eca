package loop

import (
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// keptQueueSize is the largest queue whose memory is kept once it is empty.
const keptQueueSize = 16 << 10

// run leaves the jobs that its own jobs add for the next round.
func (l *Loop) run(jobs *fifo.Queue[func()]) {
	if jobs.Len() == 0 {
		return
	}
	var b budget
	for n := jobs.Len(); n > 0 && b.spend(l); n-- {
		jobs.Pop()()
	}
	jobs.Shrink(keptQueueSize)
}

// budget limits one run of jobs, tasks or timers, by number and by time.
type budget struct {
	spent    int
	deadline time.Duration
}

// spend reports whether one more may run. If time is up, it also ends the turn.
func (b *budget) spend(l *Loop) bool {
	b.spent++
	return b.spent == 1 || b.spent%jobsPerClockRead != 1 || b.check(l)
}

func (b *budget) check(l *Loop) bool {
	if b.spent > jobsPerRound {
		return false
	}
	if l.cfg.Simulator != nil {
		return true
	}
	now := time.Since(epoch)
	if b.deadline == 0 {
		b.deadline = now + timePerPhase
	} else if now > b.deadline {
		l.overtime = true
		return false
	}
	return true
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
