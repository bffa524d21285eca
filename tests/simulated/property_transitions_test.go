package simulated

import (
	"fmt"
	"testing"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/transitions"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// life is one connection that is accepted late, on a reactor beside its
// listener's, carries a message each way and closes.
type life struct {
	*world
	listener *listener
	host     *process
	dial     *dial
}

var interruptions = map[string]func(life){
	"cut":            func(l life) { l.setCut(true) },
	"frozen server":  func(l life) { l.setFrozen(l.machines[0], true) },
	"frozen client":  func(l life) { l.setFrozen(l.machines[1], true) },
	"server removal": func(l life) { l.raise(l.machines[0], l.machines[0].devices[0], verbs.DeviceRemoved) },
	"client removal": func(l life) { l.raise(l.machines[1], l.machines[1].devices[0], verbs.DeviceRemoved) },
	"server exit":    func(l life) { l.closeProcess(l.host) },
	"client exit":    func(l life) { l.closeProcess(l.dial.process) },
	"shutdown":       func(l life) { l.shutDown(l.listener, 0) },
	"stop":           func(l life) { l.stop(l.chance, l.dial) },
}

// interruptAt reports false if the life was over before the step.
func (w *world) interruptAt(step int, interrupt func(life)) bool {
	l := life{world: w, host: w.startProcess(w.machines[0], smallBuffers, 0)}
	cfg := baseConfig()
	cfg.Spread = []*reactor.Reactor{l.host.Reactor}
	cfg.OnRequest = func(r *conn.Request) { w.requests = append(w.requests, r) }
	l.listener = w.serve(cfg)
	l.dial = w.call(l.listener, baseConfig())
	for ; step > 0; step-- {
		w.takeSteps(1)
		if w.failure != nil || isClosed(l.dial.Done()) {
			return false
		}
		if step > 1 {
			l.goOn()
		}
	}
	interrupt(l)
	w.advance(2 * stallTimeout)
	return true
}

func (l life) goOn() {
	for _, r := range l.requests {
		l.note("%v is accepted: %v", r.RemoteAddr(), r.Accept(nil))
	}
	l.requests = nil
	for _, s := range l.sessions {
		if len(s.outgoing().sent) == 0 {
			_ = l.send(s, l.content(3000))
		} else if s.incoming().arrived > 0 && !s.closing {
			l.close(s)
		}
	}
}

func interruptEverywhere(t *testing.T, tracers trace.TracerProvider) {
	for _, transport := range []verbs.Transport{verbs.RoCE, verbs.IWARP} {
		for name, interrupt := range interruptions {
			t.Run(fmt.Sprint(transport, "/", name), func(t *testing.T) {
				for step, alive := 0, true; alive; step++ {
					w := newWorld(1, transport, tracers)
					w.play(func() { alive = w.interruptAt(step, interrupt) })
					w.check(t)
				}
			})
		}
	}
}

// TestEveryTransitionIsReached interrupts a connection at each step of its life,
// and leaves to random schedules the transitions that they often take.
func TestEveryTransitionIsReached(t *testing.T) {
	const mostSchedules = 3000
	u, tracers := transitions.New(false)
	interruptEverywhere(t, tracers)
	t.Logf("left to chance: %v", u.Left)
	for number := uint64(0); number < mostSchedules && len(u.Left) > 0; number++ {
		numberedSchedule(number).play(tracers).check(t)
	}
	if len(u.Left) > 0 {
		t.Errorf("never reached, so test them or take them from the table: %v", u.Left)
	}
}
