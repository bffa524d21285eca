//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const floodWidth = 10_000

// driveIdle opens connections that echo once and then rest. With a Width it times
// one more connection's round trips among them, and otherwise what they cost.
func driveIdle(j job) (outcome, error) {
	r, err := j.reactor()
	if err != nil {
		return outcome{}, err
	}
	m, start, heap, goroutines := newMeter(), time.Now(), heapInUse(), runtime.NumGoroutine()
	message, echoed := make([]byte, j.Size), make(chan struct{}, 1)
	onOpen, onMessage := func(c *conn.Conn) { m.check(c.Send(message)) }, func(*conn.Conn, conn.Message) { echoed <- struct{}{} }
	for range j.Idle {
		_, err := j.dial(r, m, onOpen, onMessage)
		if err != nil {
			return outcome{}, err
		}
		<-echoed
	}
	if j.Width > 0 {
		return j.timeRoundTrips(r, m)
	}
	got := outcome{Connect: time.Since(start), Goroutines: runtime.NumGoroutine() - goroutines}
	before := cpuTime(os.Getpid())
	err = m.wait(j.Length)
	if err != nil {
		return got, err
	}
	got.CPU = (cpuTime(os.Getpid()) - before).Seconds() / j.Length.Seconds()
	usage, err := r.Usage(context.Background())
	if err != nil {
		return got, err
	}
	pool := usage[0].Pool.Buffers * usage[0].Pool.BufferSize
	got.BytesEach, got.LockedKiBAll = (heapInUse()-heap+float64(pool))/float64(j.Idle), pinnedKiB()
	return got, nil
}

func (j job) timeRoundTrips(r *reactor.Reactor, m *meter) (outcome, error) {
	if j.Flood {
		flood := j
		flood.Width = floodWidth
		err := flood.startEchoes(r, &meter{failed: m.failed})
		if err != nil {
			return outcome{}, err
		}
	}
	var (
		mu    sync.Mutex
		times = make([]time.Duration, 0, 1<<18)
		sent  time.Time
	)
	message := make([]byte, j.Size)
	send := func(c *conn.Conn) {
		sent = time.Now()
		m.check(c.Send(message))
	}
	_, err := j.dial(r, m, send, func(c *conn.Conn, _ conn.Message) {
		mu.Lock()
		times = append(times, time.Since(sent))
		mu.Unlock()
		m.done.Add(1)
		send(c)
	})
	if err != nil {
		return outcome{}, err
	}
	got, err := m.measure(j)
	mu.Lock()
	defer mu.Unlock()
	slices.Sort(times)
	if len(times) > 0 {
		got.P99 = times[len(times)*99/100]
	}
	return got, err
}

func heapInUse() float64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapInuse)
}

func pinnedKiB() (kib int) {
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "VmPin:")
	_, _ = fmt.Sscan(rest, &kib)
	return kib
}
