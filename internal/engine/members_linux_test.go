package engine_test

import (
	"container/list"
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

type member struct {
	element      *list.Element
	evict, drain func()
}

func (m *member) Evict() { m.evict() }
func (m *member) Drain() { m.drain() }

func onLoop(t *testing.T, e *engine.Engine, fn func()) {
	t.Helper()
	_, err := loop.Call(testbed.Context(t), e.Loop(), func() (bool, error) {
		fn()
		return true, nil
	})
	testbed.Must(t, err)
}

func TestManyMembersAreVisitedAndEndedInSteps(t *testing.T) {
	for name, finish := range map[string]func(*reactor.Reactor, context.Context) error{
		"Shutdown": (*reactor.Reactor).Shutdown, "Drain": (*reactor.Reactor).Drain,
	} {
		t.Run(name, func(t *testing.T) {
			r := testbed.Reactor(t, reactor.Config{})
			e, all := (*engine.Engine)(r), make([]member, 100_000)
			total, run, longest := 0, 0, 0
			count := func() {
				total++
				run++
				if run == 1 {
					e.Loop().Schedule(loop.Poll, func() { run = 0 })
				}
				longest = max(longest, run)
			}
			walked := make(chan struct{})
			onLoop(t, e, func() {
				for i := range all {
					m := &all[i]
					m.evict = func() {
						count()
						e.Leave(m.element)
					}
					m.drain, m.element = m.evict, e.Join(m)
				}
				// Each visit removes the member that the walk would come to next.
				e.Walk(func(m engine.Member) {
					count()
					e.Leave(m.(*member).element.Next())
				}, func() { close(walked) })
			})
			testbed.Receive(t, walked)
			testbed.Must(t, finish(r, testbed.Context(t)))
			if total != len(all) || longest > 2048 {
				t.Errorf("%d visits and ends, and up to %d without a break", total, longest)
			}
		})
	}
}

func TestDrainGoesStageByStageAndReportsFailures(t *testing.T) {
	r := testbed.Reactor(t, reactor.Config{})
	e, lost := (*engine.Engine)(r), errors.New("lost")
	var steps []engine.Stage
	onLoop(t, e, func() {
		e.NoteFailure(errors.New("this was before the drain"))
		for _, stage := range []engine.Stage{engine.Transports, engine.Servers, engine.Clients} {
			m := new(member)
			m.drain = func() {
				steps = append(steps, stage)
				if e.JoinAt(stage, m) != nil {
					t.Errorf("stage %d still takes members", stage)
				}
				e.Loop().Post(func() {
					steps = append(steps, stage)
					e.NoteFailure(lost)
					e.Leave(m.element)
				})
			}
			m.element = e.JoinAt(stage, m)
		}
	})
	err := r.Drain(testbed.Context(t))
	if !errors.Is(err, lost) || !slices.Equal(steps, []engine.Stage{0, 0, 1, 1, 2, 2}) {
		t.Errorf("got %v after %v", err, steps)
	}
}

func TestDrainThatRunsOutOfTimeEvicts(t *testing.T) {
	r := testbed.Reactor(t, reactor.Config{})
	e := (*engine.Engine)(r)
	ctx, cancel := context.WithCancel(testbed.Context(t))
	defer cancel()
	onLoop(t, e, func() {
		m := &member{drain: cancel}
		m.evict, m.element = func() { e.Leave(m.element) }, e.JoinAt(engine.Servers, m)
	})
	err := r.Drain(ctx)
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	err = r.Drain(testbed.Context(t))
	if !errors.Is(err, reactor.ErrClosed) {
		t.Errorf("a second Drain gave %v", err)
	}
}
