package reactor

import (
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// timedTask counts against maxTasks until it has run or been stopped.
type timedTask struct {
	reactor  *Reactor
	task     func()
	timer    verbs.Timer
	finished atomic.Bool
}

func (t *timedTask) fire() {
	if !t.reactor.engine().Closed() && !t.finished.Swap(true) {
		t.reactor.run(t.task)
	}
}

func (t *timedTask) stop() {
	if t.finished.Swap(true) {
		return
	}
	e := t.reactor.engine()
	e.Loop().Post(func() {
		t.timer.Stop()
		e.Tasks().Add(-1)
	})
}
