//go:build linux

package integration

import (
	"math"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// echoLoop returns a function that runs n echoes, so many at a time.
func echoLoop(t *testing.T, cfg reactor.Config, size, inFlight int) func(n int) {
	message, finished := make([]byte, size), make(chan struct{}, 1)
	var toSend, toReceive int
	send := func(c *conn.Conn) {
		toSend--
		if toSend >= 0 {
			_ = c.Send(message)
		}
	}
	p := bed.ConnectOn(t, bed.Reactor(t, cfg), bed.Reactor(t, cfg), conn.Config{OnMessage: func(c *conn.Conn, _ conn.Message) {
		send(c)
		toReceive--
		if toReceive == 0 {
			finished <- struct{}{}
		}
	}}, echo)
	// A listener on an address without a device keeps looking for one.
	bed.Must(t, p.Listener.Close())
	return func(n int) {
		bed.Must(t, p.Client.Reactor().Post(func() {
			toSend, toReceive = n, n
			for range inFlight {
				send(p.Client.Conn)
			}
		}))
		bed.Receive(t, finished)
	}
}

// profiled sums the allocations in the memory profile, apart from those of the
// loop's timers, which follow the clock and not the messages.
func profiled() (total int64) {
	runtime.GC()
	runtime.GC()
	var records []runtime.MemProfileRecord
	n, fits := runtime.MemProfile(nil, true)
	// The profile may grow between two calls.
	for !fits {
		records = make([]runtime.MemProfileRecord, 2*n)
		n, fits = runtime.MemProfile(records, true)
	}
	for _, record := range records[:n] {
		timed := slices.ContainsFunc(record.Stack(), func(pc uintptr) bool {
			return strings.HasSuffix(runtime.FuncForPC(pc-1).Name(), ".fireTimers")
		})
		if !timed {
			total += record.AllocObjects
		}
	}
	return total
}

// allocationsOf counts those of the second of two runs. The collector is off
// meanwhile, since it would empty the pools that a steady state keeps full.
func allocationsOf(run func()) int64 {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	runtime.MemProfileRate = 0
	before := profiled()
	run()
	runtime.MemProfileRate = 1
	run()
	runtime.MemProfileRate = 0
	return profiled() - before
}

func TestAllocationsAreSeen(t *testing.T) {
	kept := make([][]byte, 100)
	n := allocationsOf(func() {
		for i := range kept {
			kept[i] = make([]byte, 64+i)
		}
	})
	if n < 100 {
		t.Errorf("counted %d of 100 allocations", n)
	}
}

func TestSteadyStateAllocatesNothingPerMessage(t *testing.T) {
	telemetry := reactor.Config{
		TracerProvider: sdktrace.NewTracerProvider(),
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader())),
	}
	for name, tc := range map[string]struct {
		cfg            reactor.Config
		size, inFlight int
	}{
		"one at a time":  {size: 64, inFlight: 1},
		"pipelined":      {size: 64, inFlight: 64},
		"with telemetry": {cfg: telemetry, size: 64, inFlight: 1},
		"split":          {size: 10_000, inFlight: 4},
		"large":          {size: 64 << 10, inFlight: 2},
	} {
		t.Run(name, func(t *testing.T) {
			if testenv.Race && tc.size > 64 {
				t.Skip("these take buffers from a sync.Pool, which under the race detector drops a quarter of them")
			}
			n := bed.Scale(2000, 150)
			run := echoLoop(t, tc.cfg, tc.size, tc.inFlight)
			// Queues grow to their peaks at times that vary, so the least counts.
			fewest := int64(math.MaxInt64)
			for range 3 {
				fewest = min(fewest, allocationsOf(func() { run(n) }))
				if fewest <= int64(n/10) {
					return
				}
			}
			t.Errorf("%d echoes, so %d messages, made %d allocations", n, 2*n, fewest)
		})
	}
}
