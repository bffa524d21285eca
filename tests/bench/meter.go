//go:build linux

package main

import (
	"fmt"
	"log"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// stall is how long a round waits for one operation before it gives up.
const stall = 30 * time.Second

// meter counts a client's operations, from any goroutine.
type meter struct {
	done   atomic.Int64
	failed chan error
}

func newMeter() *meter { return &meter{failed: make(chan error, 1)} }

func (m *meter) check(err error) bool {
	if err != nil {
		select {
		case m.failed <- err:
		default:
		}
	}
	return err == nil
}

// repeat runs op over and over in each of width goroutines.
func (m *meter) repeat(width int, op func() error) *meter {
	for range width {
		go func() {
			for m.check(op()) {
				m.done.Add(1)
			}
		}()
	}
	return m
}

// measure lets the work warm up, and then times it. The time begins and ends just after an
// operation, and spans whole sets of those in flight, which may finish in bursts. So a round
// of a few slow ones is still exact.
func (m *meter) measure(j job) (outcome, error) {
	err := m.waitForOperations(j.warmUp(), max(1, j.Width))
	if err != nil {
		return outcome{}, err
	}
	start, before := j.stopwatch(), m.done.Load()
	err = m.waitForOperations(j.Length, max(1, j.Width))
	return start.outcome(int(m.done.Load() - before)), err
}

// waitForOperations waits for d, and then until the operations since the call reach the next
// multiple of step.
func (m *meter) waitForOperations(d time.Duration, step int) error {
	before := m.done.Load()
	err := m.wait(d)
	steps := (m.done.Load()-before)/int64(step) + 1
	deadline := time.Now().Add(stall)
	for err == nil && m.done.Load() < before+steps*int64(step) {
		if time.Now().After(deadline) {
			return fmt.Errorf("the operations in flight have not finished within %v", stall)
		}
		err = m.wait(200 * time.Microsecond)
	}
	return err
}

func (m *meter) wait(d time.Duration) error {
	select {
	case err := <-m.failed:
		return err
	case <-time.After(d):
		return nil
	}
}

// stopwatch is a moment, and the CPU time that client and server had used by then.
type stopwatch struct {
	serverPID int
	at        time.Time
	cpu       time.Duration
}

func (j job) stopwatch() stopwatch {
	return stopwatch{j.ServerPID, time.Now(), cpuTime(os.Getpid()) + cpuTime(j.ServerPID)}
}

func (s stopwatch) outcome(operations int) outcome {
	took, cpu := time.Since(s.at), cpuTime(os.Getpid())+cpuTime(s.serverPID)-s.cpu
	return outcome{PerSecond: float64(operations) / took.Seconds(), CPUEach: cpu.Seconds() / float64(operations)}
}

// cpuTime is the user and system time of all of a process's threads.
func cpuTime(pid int) time.Duration {
	// This is the clock that clock_getcpuclockid(3) gives.
	const schedulerClock = 2
	var now unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &now)
	if err != nil {
		log.Fatalf("cannot read the CPU time of process %d: %v", pid, err)
	}
	return time.Duration(now.Nano())
}
