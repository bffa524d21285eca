//go:build linux

package rpc_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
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
							_, err := client.Do(context.Background(), call)
							if err != nil {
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

// BenchmarkBulk moves 4 MiB beside each call, and for comparison over a TCP connection,
// with a byte each way in the place of the call.
func BenchmarkBulk(b *testing.B) {
	const size = 4 << 20
	for _, direction := range []string{"push", "pull"} {
		for place, shared := range map[string]reactor.SharedMemory{"far": reactor.SharedMemoryOff, "near": reactor.SharedMemoryOn} {
			b.Run(direction+"/"+place, func(b *testing.B) {
				ours, theirs := register(b, make([]byte, size), conn.LocalWrite), register(b, make([]byte, size), conn.LocalWrite)
				client := newBedOn(b, reactor.Config{SharedMemory: shared}, rpc.ServerConfig{Methods: map[string]rpc.Handler{
					"push": rpc.OnLoop(func(r rpc.Request) { _ = r.Respond(rpc.Response{Write: []conn.Slice{theirs.All()}}) }),
					"pull": rpc.OnLoop(func(r rpc.Request) { _ = r.PullFunc(0, theirs.All(), func(error) { _ = r.Reply(nil) }) }),
				}}, rpc.ClientConfig{}).client
				call := rpc.Call{Method: direction, Buffer: ours.All()}
				if direction == "pull" {
					call = rpc.Call{Method: direction, Source: ours.All()}
				}
				measureBulk(b, size, func() error {
					_, err := client.Do(context.Background(), call)
					return err
				})
			})
		}
	}
	b.Run("tcp", func(b *testing.B) {
		ln, err := net.Listen("tcp", "127.0.0.1:0")
		testbed.Must(b, err)
		defer ln.Close()
		near, err := net.Dial("tcp", ln.Addr().String())
		testbed.Must(b, err)
		defer near.Close()
		far, err := ln.Accept()
		testbed.Must(b, err)
		go func() {
			defer far.Close()
			theirs := make([]byte, size)
			for _, err := far.Read(theirs[:1]); err == nil; _, err = far.Read(theirs[:1]) {
				_, _ = far.Write(theirs)
			}
		}()
		ours := make([]byte, size)
		measureBulk(b, size, func() error {
			_, _ = near.Write(ours[:1])
			_, err := io.ReadFull(near, ours)
			return err
		})
	})
}

func measureBulk(b *testing.B, size int64, move func() error) {
	cpu := func() float64 {
		var usage syscall.Rusage
		testbed.Must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return float64(usage.Utime.Nano() + usage.Stime.Nano())
	}
	b.SetBytes(size)
	before := cpu()
	for b.Loop() {
		testbed.Must(b, move())
	}
	b.ReportMetric((cpu()-before)/float64(b.N), "cpu-ns/op")
}
