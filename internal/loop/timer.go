package loop

import (
	"container/heap"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Now reads the loop's clock. It may be called anywhere.
func (l *Loop) Now() time.Time {
	if l.cfg.Simulator != nil {
		return l.cfg.Simulator.Now()
	}
	return time.Now()
}

// Elapsed is a clock for durations, at half the cost of Now.
func (l *Loop) Elapsed() time.Duration {
	if l.cfg.Simulator != nil {
		return l.cfg.Simulator.Now().Sub(time.Unix(0, 0))
	}
	return time.Since(epoch)
}

// NewTimer implements [verbs.Host]. It may be called anywhere.
func (l *Loop) NewTimer(fire func()) verbs.Timer { return &timer{loop: l, fire: fire, index: -1} }

type timer struct {
	loop  *Loop
	fire  func()
	when  time.Time
	index int
}

func (t *timer) Reset(d time.Duration) {
	l := t.loop
	t.when = l.Now().Add(d)
	if t.index < 0 {
		heap.Push(&l.timers, t)
	} else {
		heap.Fix(&l.timers, t.index)
	}
	l.armTimer()
}

func (t *timer) Stop() {
	if t.index >= 0 {
		heap.Remove(&t.loop.timers, t.index)
	}
}

// armTimer only ever makes the timerfd fire sooner. Most timers are deadlines that
// get stopped, and one early wake-up costs less than a system call for each.
func (l *Loop) armTimer() {
	if l.poller == nil || len(l.timers) == 0 {
		return
	}
	next := l.timers[0].when
	if l.armedFor.IsZero() || next.Before(l.armedFor) {
		l.armedFor = next
		l.poller.setTimer(time.Until(next))
	}
}

func (l *Loop) fireTimers() {
	now := l.Now()
	for b := (budget{}); len(l.timers) > 0 && !l.timers[0].when.After(now) && b.spend(l); {
		t := l.timers[0]
		if b.spent == 1 && l.cfg.Lag != nil {
			l.cfg.Lag(now.Sub(t.when))
		}
		t.Stop()
		t.fire()
	}
	l.armedFor = time.Time{}
	l.armTimer()
}

type timerHeap []*timer

func (h *timerHeap) Len() int           { return len(*h) }
func (h *timerHeap) Less(i, j int) bool { return (*h)[i].when.Before((*h)[j].when) }

func (h *timerHeap) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].index, s[j].index = i, j
}

func (h *timerHeap) Push(x any) {
	t := x.(*timer)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *timerHeap) Pop() any {
	s := *h
	t := s[len(s)-1]
	s[len(s)-1], t.index = nil, -1
	*h = s[:len(s)-1]
	return t
}
