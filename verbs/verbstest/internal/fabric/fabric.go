// Package fabric simulates RDMA machines, and the loops that run on them, on one
// goroutine. Every delay and every choice of what runs next comes from one seed.
package fabric

import (
	"container/heap"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// maxMisuses is how many are kept; the first is the one that matters.
const maxMisuses = 16

// Forever is a deadline that never comes.
var Forever = time.Unix(1<<40, 0)

// Counts mirrors the public type.
type Counts struct {
	Loops, Stacks, IDs, QPs, CQs, SRQs, PDs, Regions, Windows int
}

// Fabric is a network, its clock and its scheduler.
type Fabric struct {
	// Live counts what is open.
	Live Counts
	// MissedReceives counts the messages that found no receive posted.
	MissedReceives int
	// Strays holds the payloads that reached a QP which is connected to another.
	Strays [][]byte

	random    *rand.Rand
	now       time.Time
	schedule  schedule
	scheduled uint64
	loops     []attached
	runnable  []*loop.Loop
	watches   []*watch
	stepping  bool

	devices []*device
	// ports counts those of each network.
	ports      map[string]int
	cuts       map[[2]*Node]bool
	conditions map[[2]*Node]Conditions
	stalled    []*pipe
	misuses    []error
}

type attached struct {
	*loop.Loop
	node *Node
}

// watch is a function that waits for a context.
type watch struct {
	ctx context.Context
	fn  func()
}

// New returns an empty fabric.
func New(seed uint64) *Fabric {
	return &Fabric{
		random:     rand.New(rand.NewPCG(seed, 0)),
		now:        time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC),
		ports:      map[string]int{},
		cuts:       map[[2]*Node]bool{},
		conditions: map[[2]*Node]Conditions{},
	}
}

// Now reads the clock.
func (f *Fabric) Now() time.Time { return f.now }

// Err returns the breaches of the verbs contract so far.
func (f *Fabric) Err() error { return errors.Join(f.misuses...) }

// misuse records a breach, and returns it for the call that made it.
func (f *Fabric) misuse(format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	if len(f.misuses) < maxMisuses {
		f.misuses = append(f.misuses, err)
	}
	return err
}

// Step does one thing that is due by the deadline, or else reports false.
func (f *Fabric) Step(deadline time.Time) bool {
	if f.stepping {
		panic("verbstest: a call that waits was made in a callback, or the fabric is used by two goroutines")
	}
	f.stepping = true
	defer func() { f.stepping = false }()
	f.noticeContexts()
	next := f.findRunnable()
	if next.After(deadline) || next.Equal(Forever) {
		return false
	}
	if next.After(f.now) {
		f.now = next
		f.findRunnable()
	}
	choices := len(f.runnable)
	if len(f.schedule) > 0 && !f.schedule[0].when.After(f.now) {
		choices++
	}
	choice := f.random.IntN(choices)
	if choice < len(f.runnable) {
		f.turn(f.runnable[choice])
	} else {
		heap.Pop(&f.schedule).(*entry).run()
	}
	return true
}

// findRunnable lists the loops that have work now, and returns when anything has.
func (f *Fabric) findRunnable() time.Time {
	next := Forever
	if len(f.schedule) > 0 {
		next = f.schedule[0].when
	}
	f.runnable = f.runnable[:0]
	for _, l := range f.loops {
		when, ok := l.NextStep()
		if !ok || l.node.frozen {
			continue
		}
		if !when.After(f.now) {
			f.runnable = append(f.runnable, l.Loop)
		}
		if when.Before(next) {
			next = when
		}
	}
	return next
}

func (f *Fabric) turn(l *loop.Loop) {
	l.Step()
	// A turn takes time, so that the network moves while a loop is busy.
	f.now = f.now.Add(f.upTo(4 * time.Microsecond))
	select {
	case <-l.Done():
		f.loops = slices.DeleteFunc(f.loops, func(a attached) bool { return a.Loop == l })
		f.Live.Loops--
	default:
	}
}

// RunUntil steps until finished reports true or the clock is at the deadline.
func (f *Fabric) RunUntil(deadline time.Time, finished func() bool) bool {
	for !finished() {
		if f.now.After(deadline) || !f.Step(deadline) {
			if f.now.Before(deadline) && deadline.Before(Forever) {
				f.now = deadline
			}
			return finished()
		}
	}
	return true
}

func (f *Fabric) noticeContexts() {
	for _, w := range f.watches {
		if w.ctx != nil && w.ctx.Err() != nil {
			w.ctx = nil
			f.soon(w.fn)
		}
	}
	f.watches = slices.DeleteFunc(f.watches, func(w *watch) bool { return w.ctx == nil })
}

func (f *Fabric) upTo(d time.Duration) time.Duration { return time.Duration(f.random.Int64N(int64(d))) }

func (f *Fabric) oneIn(n int) bool { return f.random.IntN(n) == 0 }

// latency has a long tail, so that anything can overtake anything else.
func (f *Fabric) latency() time.Duration {
	switch {
	case f.oneIn(128):
		return f.upTo(2 * time.Millisecond)
	case f.oneIn(12):
		return f.upTo(100 * time.Microsecond)
	}
	return f.upTo(6 * time.Microsecond)
}

func (f *Fabric) soon(run func()) { f.after(f.latency(), run) }

func (f *Fabric) after(d time.Duration, run func()) {
	f.scheduled++
	heap.Push(&f.schedule, &entry{f.now.Add(d), f.scheduled, run})
}
