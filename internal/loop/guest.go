package loop

import "github.com/rdmareactor/rdmareactor/internal/fifo"

// guest is the part of a Guest that says which work it may do.
type guest struct {
	loop *Loop
	// job is that of the guest's connection.
	job *Job
}

// Init prepares a guest, for a connection whose callbacks are all the library's own.
func (g *guest) Init(l *Loop) { g.loop = l }

// mayRun reports whether the first entry of a queue is free of the application's code.
// What a provider defers is, since it reaches the application only through events.
func (g *guest) mayRun(queue *fifo.Queue[entry]) bool {
	if j := queue.Front().job; j != nil {
		return j == g.job || j.Internal
	}
	return queue == &g.loop.jobs[Settle]
}
