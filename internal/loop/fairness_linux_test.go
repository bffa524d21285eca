package loop

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// longestRun starts n pieces of work, and returns the most that ran between two
// looks at the loop's descriptors.
func longestRun(t *testing.T, n int, work func(), start func(l *Loop, fn func())) (longest int) {
	l, done := startLoop(t, Config{}), make(chan struct{})
	l.Post(func() {
		ran, run := 0, 0
		// This descriptor is always ready.
		always, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
		if err == nil {
			t.Cleanup(func() { _ = unix.Close(always) })
			_, err = l.Watch(always, verbs.Readable, func(verbs.Readiness) { run = 0 })
		}
		if err != nil {
			t.Error(err)
		}
		for range n {
			start(l, func() {
				work()
				run++
				longest = max(longest, run)
				ran++
				if ran == n {
					close(done)
				}
			})
		}
	})
	await(t, l, done)
	return longest
}

func TestLongQueuesGiveWay(t *testing.T) {
	for name, start := range map[string]func(*Loop, func()){
		"jobs":   func(l *Loop, fn func()) { l.Schedule(Flush, fn) },
		"tasks":  func(l *Loop, fn func()) { l.Post(fn) },
		"timers": func(l *Loop, fn func()) { l.NewTimer(fn).Reset(0) },
	} {
		t.Run(name, func(t *testing.T) {
			got := longestRun(t, 100_000, func() {}, start)
			if got > 40*jobsPerRound {
				t.Errorf("%d quick ones ran without a break", got)
			}
			got = longestRun(t, 200, func() { time.Sleep(timePerPhase) }, start)
			if got > 10*jobsPerClockRead {
				t.Errorf("%d slow ones ran without a break", got)
			}
		})
	}
}

func TestJobThatAlwaysGivesWayLetsDescriptorsIn(t *testing.T) {
	const runs = 1000
	var job Job
	got := longestRun(t, runs, func() {}, func(l *Loop, fn func()) {
		if job.loop != nil {
			return
		}
		left := runs
		job.Init(l, Poll, func() {
			fn()
			left--
			if left > 0 {
				l.Yield()
				if !job.GiveWay() {
					t.Error("the job was not told of the woken goroutine")
				}
			}
		})
		job.Schedule()
	})
	if got > 10*yieldsPerTurn {
		t.Errorf("it ran %d times without a break", got)
	}
}
