//go:build linux

package integration

import (
	"runtime"
	"runtime/debug"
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
		if toSend--; toSend >= 0 {
			_ = c.Send(message)
		}
	}
	p := bed.ConnectOn(t, bed.Reactor(t, cfg), bed.Reactor(t, cfg), conn.Config{OnMessage: func(c *conn.Conn, _ conn.Message) {
		send(c)
		if toReceive--; toReceive == 0 {
			finished <- struct{}{}
		}
	}}, echo)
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
		"large":          {size: 32 << 10, inFlight: 2},
	} {
		t.Run(name, func(t *testing.T) {
			// A collection would empty the pools that a steady state keeps full.
			defer debug.SetGCPercent(debug.SetGCPercent(-1))
			n := bed.Scale(2000, 400)
			run := echoLoop(t, tc.cfg, tc.size, tc.inFlight)
			run(n / 2)
			// Queues grow to their peaks at times that vary, so the least counts.
			fewest := uint64(1 << 60)
			for range 3 {
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				run(n)
				runtime.ReadMemStats(&after)
				if fewest = min(fewest, after.Mallocs-before.Mallocs); fewest <= uint64(n/10) {
					return
				}
			}
			// The race detector makes sync.Pool drop a quarter of what it is given.
			if !testenv.Race || tc.size == 64 {
				t.Errorf("%d echoes, so %d messages, made %d allocations", n, 2*n, fewest)
			}
		})
	}
}

func TestPipelinedMessagesShareTheirCgoCalls(t *testing.T) {
	const echoes = 6400
	run := echoLoop(t, reactor.Config{}, 64, 64)
	run(640)
	before := runtime.NumCgoCall()
	run(echoes)
	// Both ends are in this process, and each echo is two messages.
	calls := runtime.NumCgoCall() - before
	t.Logf("%d cgo calls for %d messages", calls, 2*echoes)
	if calls > 2*echoes/4 {
		t.Errorf("that is more than one for every four")
	}
}
