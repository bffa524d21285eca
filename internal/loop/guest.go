package loop

import (
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// guest is the part of a Guest that says which work it may do.
type guest struct {
	loop *Loop
	// job is that of the guest's connection.
	job     *Job
	stopped atomic.Bool
}

// Init prepares a guest, for a connection whose callbacks are all the library's own.
func (g *guest) Init(l *Loop) { g.loop = l }

// Stop ends the guest's work for good. It comes before the application can add callbacks
// to the connection, and may be called anywhere.
func (g *guest) Stop() { g.stopped.Store(true) }

// Stopped reports whether Stop has been called.
func (g *guest) Stopped() bool { return g.stopped.Load() }

// mayRun reports whether the first entry of a queue is free of the application's code.
// What a provider defers is, since it reaches the application only through events.
func (g *guest) mayRun(queue *fifo.Queue[entry]) bool {
	j := queue.Front().job
	if j != nil {
		return g.mayRunJob(j)
	}
	return queue == &g.loop.jobs[Settle]
}

func (g *guest) mayRunJob(j *Job) bool { return (j == g.job && !g.Stopped()) || j.Internal }
