package loop

import (
	"container/list"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// ticksPerStep is how many subscribers are told before other work runs.
const ticksPerStep = 256

// Tickers share one coarse timer among all who want the same period. A loop that is
// held up drops ticks. The zero value is ready for use.
type Tickers struct{ byPeriod map[time.Duration]*ticker }

type ticker struct {
	period      time.Duration
	timer       verbs.Timer
	subscribers list.List
	// next is the first subscriber that has not been told of this tick.
	next *list.Element
	step Job
}

// Subscribe calls tick about once a period until stop is called.
func (ts *Tickers) Subscribe(l *Loop, period time.Duration, tick func(period time.Duration)) (stop func()) {
	t := ts.byPeriod[period]
	if t == nil {
		t = &ticker{period: period}
		t.step.Init(l, Poll, t.tell)
		t.timer = l.NewTimer(t.fire)
		t.timer.Reset(period)
		if ts.byPeriod == nil {
			ts.byPeriod = map[time.Duration]*ticker{}
		}
		ts.byPeriod[period] = t
	}
	// At the front, a newcomer is not told of a tick that is under way.
	place := t.subscribers.PushFront(tick)
	return func() {
		if t.next == place {
			t.next = place.Next()
		}
		t.subscribers.Remove(place)
		if t.subscribers.Len() == 0 {
			t.timer.Stop()
			delete(ts.byPeriod, period)
		}
	}
}

func (t *ticker) fire() {
	t.timer.Reset(t.period)
	if t.next == nil {
		t.next = t.subscribers.Front()
		t.tell()
	}
}

func (t *ticker) tell() {
	for n := 0; t.next != nil; n++ {
		if n == ticksPerStep {
			t.step.Schedule()
			return
		}
		tick := t.next.Value.(func(time.Duration))
		t.next = t.next.Next()
		tick(t.period)
	}
}
