package flow

import (
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// link is a bottleneck that a pacer keeps supplied, on a clock of its own.
type link struct {
	Pacer
	now, freeAt time.Time
	queue       fifo.Queue[slice]
}

type slice struct {
	size int
	done time.Time
}

// run returns the share of the rate that was used, and the longest wait in the queue.
func (l *link) run(rate float64, rtt, d time.Duration) (used float64, wait time.Duration) {
	clock, moved := func() time.Time { return l.now }, 0
	for until := l.now.Add(d); l.now.Before(until); {
		for size, ok := l.Allow(1 << 30); ok; size, ok = l.Allow(1 << 30) {
			if l.freeAt.Before(l.now) {
				l.freeAt = l.now
			}
			l.freeAt = l.freeAt.Add(time.Duration(float64(size) / rate * float64(time.Second)))
			l.queue.Push(slice{size, l.freeAt.Add(rtt)})
			l.Posted(size, clock)
			wait = max(wait, l.freeAt.Sub(l.now))
		}
		oldest := l.queue.Pop()
		l.now, moved = oldest.done, moved+oldest.size
		l.Completed(oldest.size, clock)
	}
	return float64(moved) / rate / d.Seconds(), wait
}

func TestPacerFillsALinkWithoutALongQueue(t *testing.T) {
	for _, c := range []struct {
		name          string
		rate          float64
		rtt, mostWait time.Duration
	}{
		{"100 kbit/s", 12_500, 20 * time.Millisecond, 3 * time.Second},
		{"100 Mbit/s", 12.5e6, time.Millisecond, 60 * time.Millisecond},
		{"1 Gbit/s, far away", 125e6, 50 * time.Millisecond, 200 * time.Millisecond},
		{"400 Gbit/s", 50e9, 10 * time.Microsecond, time.Millisecond},
	} {
		l := link{Pacer: NewPacer(time.Second)}
		used, wait := l.run(c.rate, c.rtt, 500*c.mostWait)
		if used < 0.9 || wait > c.mostWait {
			t.Errorf("%s: used %.2f of the link, with a queue of up to %v", c.name, used, wait)
		}
	}
}

func TestPacerFollowsALinkThatChanges(t *testing.T) {
	l := link{Pacer: NewPacer(time.Second)}
	l.run(1e9, 10*time.Microsecond, time.Second)
	l.run(1e7, 10*time.Microsecond, 5*time.Second)
	_, wait := l.run(1e7, 10*time.Microsecond, 5*time.Second)
	if wait > 60*time.Millisecond {
		t.Errorf("after a slowdown, the queue is %v long", wait)
	}
	l.run(1e8, 40*time.Millisecond, 5*time.Second)
	used, _ := l.run(1e8, 40*time.Millisecond, 5*time.Second)
	if used < 0.9 {
		t.Errorf("on a longer route, %.2f of the link is used", used)
	}
}
