package loop

import (
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// assist is the part of an Assist that says which work it may do.
type assist struct {
	loop *Loop
	// job is that of the assist's connection.
	job     *Job
	stopped atomic.Bool
}

// Init prepares an assist, for a connection whose callbacks are all the library's own.
func (a *assist) Init(l *Loop) { a.loop = l }

// Stop ends the assist's work for good. It comes before the application can add callbacks
// to the connection, and may be called anywhere.
func (a *assist) Stop() { a.stopped.Store(true) }

// Stopped reports whether Stop has been called.
func (a *assist) Stopped() bool { return a.stopped.Load() }

// mayRun reports whether the first entry of a queue is free of the application's code.
// What a provider defers is, since it reaches the application only through events.
func (a *assist) mayRun(queue *fifo.Queue[entry]) bool {
	j := queue.Front().job
	if j != nil {
		return a.mayRunJob(j)
	}
	return queue == &a.loop.jobs[Settle]
}

func (a *assist) mayRunJob(j *Job) bool { return (j == a.job && !a.Stopped()) || j.Internal }
