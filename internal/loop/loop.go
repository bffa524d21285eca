// Package loop is the event loop: descriptors, timers, tasks, workers and the
// clock. It knows nothing of RDMA, and is the [verbs.Host] of a provider.
//
// Every ready descriptor starts a turn, which goes through the phases in order
// for a few rounds. Work left over keeps the poller from sleeping, so other
// descriptors are served before it continues.
package loop

import (
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// Phase is a step of a round.
type Phase uint8

// The phases, in the order in which they run.
const (
	// Poll takes completions and runs callbacks. Posted tasks follow it.
	Poll Phase = iota
	// Flush posts what the callbacks sent.
	Flush
	// Settle refills receives and lets the provider write.
	Settle
	phases
)

// Fairness budgets.
const (
	// A turn has roundsPerTurn rounds, and then as many as fit in turnExtension.
	// Going back to the poller costs two system calls, or many small rounds.
	roundsPerTurn = 3
	turnExtension = 20 * time.Microsecond
	// Each phase of a round runs up to jobsPerRound jobs, and stops early after
	// timePerPhase. A short queue never pays for reading the clock.
	jobsPerRound     = 256
	timePerPhase     = 500 * time.Microsecond
	jobsPerClockRead = 8
)

// Config describes a loop. Its zero value is usable.
type Config struct {
	// Spin is how long to poll without sleeping after the last activity.
	Spin time.Duration
	// CPUs, if not empty, are those that the loop's thread may run on.
	CPUs []int
	// Logger is told of stalls and panics. Nil means slog.Default, for warnings and errors.
	Logger *slog.Logger
	// Lag, if not nil, is told how late the loop served its timers.
	Lag func(time.Duration)
	// Simulator, if not nil, replaces the goroutine, clock, workers and random numbers.
	Simulator Simulator
}

// Spinner is work that is polled for, not waited for, while the loop spins.
type Spinner interface {
	// Spin polls briefly. It calls found, once, before acting on anything.
	Spin(found func())
	// Rest is called when the loop stops spinning.
	Rest()
}

// Loop is an event loop. Its methods are for the loop's own goroutine, unless
// they say otherwise.
type Loop struct {
	cfg    Config
	logger *slog.Logger
	random *rand.Rand
	poller *poller

	// held is locked by whoever does the loop's work: its goroutine, or an Assist.
	held   sync.Mutex
	assist *Assist

	jobs      [phases]fifo.Queue[entry]
	tasks     fifo.Queue[entry]
	pastYield fifo.Queue[entry]
	timers    timerHeap
	armedFor  time.Time
	lanes     [laneCount]lane
	working   int
	// running is the Job under way, and exitReported means that a Guard has seen
	// the runtime.Goexit that is ending the loop's goroutine.
	running      *Job
	exitReported bool
	// inner is the Job that has been entered, and entered the budget for those in a round.
	inner   *Job
	entered budget

	spinners []Spinner
	spinning bool
	stopping bool
	// overtime means that a phase of this turn has used up its time.
	overtime bool
	// sent and yield copy the calls of Sent and Yield, until the poller acts on them.
	sent  bool
	yield atomic.Bool
	// goroutine is the number of the goroutine that runs the loop.
	goroutine atomic.Uint64

	// asleep is set while a poster must wake the poller.
	asleep    atomic.Bool
	hasPosted atomic.Bool
	mu        sync.Mutex
	posted    fifo.Queue[entry]
	ended     bool
	done      chan struct{}
}

// New starts a loop.
func New(cfg Config) (*Loop, error) {
	l := &Loop{cfg: cfg, logger: cfg.Logger, done: make(chan struct{})}
	if l.logger == nil {
		l.logger = slog.New(defaultHandler{})
	}
	if cfg.Simulator != nil {
		l.random = cfg.Simulator.Attach(l)
		return l, nil
	}
	l.random = rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))
	err := l.start()
	if err != nil {
		return nil, err
	}
	return l, nil
}

// Logger returns the loop's logger. It may be called anywhere.
func (l *Loop) Logger() *slog.Logger { return l.logger }

// Random is the loop's source of jitter.
func (l *Loop) Random() *rand.Rand { return l.random }

// Schedule runs fn in the given phase of this round or a later one.
func (l *Loop) Schedule(p Phase, fn func()) { l.jobs[p].Push(entry{fn: fn}) }

// Defer implements [verbs.Host].
func (l *Loop) Defer(fn func()) { l.Schedule(Settle, fn) }

// DeferPastYield is Defer, after the goroutines that this turn wakes have had a chance to
// run. What they send at once can then share a write with what fn sends.
func (l *Loop) DeferPastYield(fn func()) {
	if l.poller == nil || l.assist != nil {
		l.Defer(fn)
	} else {
		l.pastYield.Push(entry{fn: fn})
	}
}

// Post runs fn on the loop, in order with other posts, and reports false if the
// loop has ended. It may be called anywhere. Callers bound what they post.
func (l *Loop) Post(fn func()) bool { return l.post(entry{fn: fn}) }

func (l *Loop) post(e entry) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return false
	}
	l.posted.Push(e)
	if l.posted.Len() == 1 {
		l.hasPosted.Store(true)
		if l.asleep.Load() && l.asleep.CompareAndSwap(true, false) {
			l.poller.wake()
		}
	}
	return true
}

// Yield tells the loop that a goroutine was woken, which might otherwise wait for
// another processor to steal it. It may be called anywhere.
func (l *Loop) Yield() {
	if !l.yield.Load() {
		l.yield.Store(true)
	}
}

// Sent says that this turn has sent a message. Unless Yield is called too, the loop then
// expects more work from the peer and none from other goroutines.
func (l *Loop) Sent() { l.sent = true }

// Assisted reports whether the caller is an [Assist], on whose goroutine the application's
// code must not run.
func (l *Loop) Assisted() bool { return l.assist != nil }

// HasPosts reports whether posted tasks are waiting.
func (l *Loop) HasPosts() bool { return l.hasPosted.Load() }

// AddSpinner adds work to poll for while the loop spins.
func (l *Loop) AddSpinner(s Spinner) { l.spinners = append(l.spinners, s) }

// Spinning reports whether the spinners will be polled, or told to rest, before
// the loop sleeps.
func (l *Loop) Spinning() bool { return l.spinning }

// Stop ends the loop once its jobs, tasks and workers have finished. Timers do
// not hold it up.
func (l *Loop) Stop() { l.stopping = true }

// Done is closed when the loop has ended. It may be called anywhere.
func (l *Loop) Done() <-chan struct{} { return l.done }

// turn runs the phases and reports whether work is left.
func (l *Loop) turn() bool {
	l.overtime = false
	more := l.rounds()
	if !more || l.overtime || l.cfg.Simulator != nil {
		return more
	}
	for limit := time.Since(epoch) + turnExtension; l.rounds(); {
		if l.overtime || time.Since(epoch) > limit {
			return true
		}
	}
	return false
}

// epoch lets time.Since serve as a clock, at half the cost of time.Now.
var epoch = time.Now()

func (l *Loop) rounds() bool {
	for range roundsPerTurn {
		l.entered = budget{}
		l.run(&l.jobs[Poll])
		if l.tasks.Len() == 0 && l.hasPosted.Load() {
			l.takePosted()
		}
		l.run(&l.tasks)
		l.run(&l.jobs[Flush])
		l.run(&l.jobs[Settle])
		more := l.Busy()
		if !more || l.overtime {
			return more
		}
	}
	return true
}

// Busy reports whether any job or task is waiting.
func (l *Loop) Busy() bool {
	return l.jobs[Poll].Len()+l.jobs[Flush].Len()+l.jobs[Settle].Len()+l.tasks.Len() > 0 || l.hasPosted.Load()
}

// takePosted swaps the queues, so its cost does not depend on their length.
func (l *Loop) takePosted() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tasks, l.posted = l.posted, l.tasks
	l.hasPosted.Store(false)
}

// tryEnd refuses further posts if the loop is stopping and has nothing to do.
func (l *Loop) tryEnd() bool {
	if !l.stopping || l.working > 0 {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ended = !l.Busy()
	return l.ended
}
