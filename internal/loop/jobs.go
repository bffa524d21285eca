package loop

import (
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// keptQueueSize is the largest queue whose memory is kept once it is empty.
const keptQueueSize = 16 << 10

// entry is a function to call, or else a job. Among the tasks, a job is to be scheduled.
type entry struct {
	fn  func()
	job *Job
}

func (l *Loop) run(jobs *fifo.Queue[entry]) {
	if jobs.Len() > 0 {
		l.runAll(jobs)
	}
}

// runAll leaves the jobs that its own jobs add for the next round.
func (l *Loop) runAll(jobs *fifo.Queue[entry]) {
	var b budget
	for n := jobs.Len(); n > 0 && b.spend(l); n-- {
		if l.assist != nil && !l.assist.mayRun(jobs) {
			l.overtime = true
			return
		}
		e := jobs.Pop()
		switch {
		case e.job == nil:
			e.fn()
		case jobs == &l.tasks:
			e.job.Schedule()
		default:
			e.job.queued, l.running = false, e.job
			e.job.run()
			l.running = nil
		}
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

func (b *budget) check(l *Loop) bool { return b.spent <= jobsPerRound && b.checkTime(l) }

func (b *budget) checkTime(l *Loop) bool {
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
	// Internal means that the job never runs the application's code, so any Assist may run it.
	Internal bool
}

// Init prepares a job, which must not be copied afterwards.
func (j *Job) Init(l *Loop, p Phase, fn func()) { j.loop, j.phase, j.run = l, p, fn }

// Queued reports whether the job is going to run.
func (j *Job) Queued() bool { return j.queued }

// Enter reports whether the caller may do the job's work now, in place of scheduling it,
// which saves a message its way through the queue. If so, Leave must follow unless the work
// does not return. The caller must itself be at the top of a job or a Spinner, and be able
// to go on after that.
func (j *Job) Enter() bool {
	l := j.loop
	l.entered.spent++
	if j.queued || l.overtime || ((l.assist != nil || l.entered.spent%jobsPerClockRead == 0) && !l.mayEnter(j)) {
		return false
	}
	l.inner = j
	return true
}

func (l *Loop) mayEnter(j *Job) bool {
	if l.assist != nil && !l.assist.mayRunJob(j) {
		return false
	}
	return l.entered.spent%jobsPerClockRead != 0 || l.entered.checkTime(l)
}

// Leave follows Enter.
func (j *Job) Leave() { j.loop.inner = nil }

// Post is Schedule for any goroutine. Callers bound what they post.
func (j *Job) Post() { j.loop.post(entry{job: j}) }

// GiveWay reports whether goroutines have been woken. If so the job is to return, and is
// scheduled again when they have had a chance to run.
func (j *Job) GiveWay() bool {
	l := j.loop
	if l.poller == nil || l.assist != nil || !l.yield.Load() {
		return false
	}
	l.pastYield.Push(entry{job: j})
	return true
}

// Schedule queues the job unless it is queued already.
func (j *Job) Schedule() {
	if !j.queued {
		j.queued = true
		j.loop.jobs[j.phase].Push(entry{job: j})
	}
}
