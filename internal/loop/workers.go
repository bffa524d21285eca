package loop

import (
	"math"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// LaneResolver is for name lookup. It has no limit, because any limit lets that many
	// unanswered queries hold up a good one. A query costs a goroutine, as in package net.
	LaneResolver = verbs.LaneLookup + 1
	// LaneHandshake is for the steps of TLS handshakes.
	LaneHandshake = LaneResolver + 1
	laneCount     = LaneHandshake + 1
)

// laneWorkers is how many calls of each lane run at once. The calls that wait
// behind them are bounded by the ids, regions and destinations that exist.
var laneWorkers = [laneCount]int{
	verbs.LaneDial:     64,
	verbs.LaneTeardown: 8,
	verbs.LaneMemory:   2,
	verbs.LaneLookup:   8,
	LaneResolver:       math.MaxInt,
	LaneHandshake:      16,
}

type offload struct{ work, done func() }

type lane struct {
	running int
	waiting fifo.Queue[offload]
}

// Offload implements [verbs.Host].
func (l *Loop) Offload(which verbs.Lane, work, done func()) {
	l.working++
	l.lanes[which].waiting.Push(offload{work, done})
	l.startWorker(which)
}

func (l *Loop) startWorker(which verbs.Lane) {
	lane := &l.lanes[which]
	if lane.running == laneWorkers[which] || lane.waiting.Len() == 0 {
		return
	}
	lane.running++
	call := lane.waiting.Pop()
	worker := func() {
		call.work()
		l.Post(func() {
			lane.running--
			l.working--
			l.startWorker(which)
			call.done()
		})
	}
	if l.cfg.Simulator != nil {
		l.cfg.Simulator.Go(worker)
		return
	}
	go worker()
	l.Yield()
}
