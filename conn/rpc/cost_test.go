//go:build linux

package rpc_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestCallsDoNotAllocate(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector makes sync.Pool drop things")
	}
	b := newBedOn(t, reactor.Config{TracerProvider: sdktrace.NewTracerProvider()}, rpc.ServerConfig{}, rpc.ClientConfig{})
	call := rpc.Call{Method: "echo", Body: make([]byte, 64), ReplyInto: make([]byte, 0, 64)}
	check := func(name string, once func() error) {
		allocs := testbed.AllocsPerRun(func() { testbed.Must(t, once()) })
		if allocs > 0 {
			t.Errorf("%s: %v allocations a call, over both ends", name, allocs)
		}
	}
	unsampled := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{2}})
	for name, ctx := range map[string]context.Context{
		"Do": context.Background(), "Do with a deadline": testbed.Context(t),
		"Do in an unsampled trace": trace.ContextWithSpanContext(testbed.Context(t), unsampled),
	} {
		check(name, func() error {
			_, err := b.client.Do(ctx, call)
			return err
		})
	}
	results := make(chan error, 1)
	done := func(_ rpc.Reply, err error) { results <- err }
	check("Go", func() error {
		testbed.Must(t, b.client.Go(context.Background(), call, done))
		return <-results
	})
}

// BenchmarkCall has both ends in one process.
func BenchmarkCall(b *testing.B) {
	for _, spin := range []time.Duration{0, 50 * time.Microsecond} {
		for _, callers := range []int{1, 64} {
			b.Run(fmt.Sprintf("spin=%v/callers=%d", spin, callers), func(b *testing.B) {
				client := newBedOn(b, reactor.Config{Spin: spin}, rpc.ServerConfig{}, rpc.ClientConfig{}).client
				var (
					begun atomic.Int64
					all   sync.WaitGroup
				)
				b.ReportAllocs()
				b.ResetTimer()
				for range callers {
					all.Go(func() {
						call := rpc.Call{Method: "echo", Body: make([]byte, 64), ReplyInto: make([]byte, 0, 64)}
						for begun.Add(1) <= int64(b.N) {
							if _, err := client.Do(context.Background(), call); err != nil {
								b.Error(err)
								return
							}
						}
					})
				}
				all.Wait()
				b.StopTimer()
			})
		}
	}
}
