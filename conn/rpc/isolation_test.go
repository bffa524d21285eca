//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

var places = map[string]func(func(rpc.Request)) rpc.Handler{"OnLoop": rpc.OnLoop, "OnWorker": rpc.OnWorker, "OnGoroutine": rpc.OnGoroutine}

// A handler that changes its thread's user or namespace leaves the thread locked.
func TestALockedThreadServesNoOtherCall(t *testing.T) {
	for name, cfg := range map[string]rpc.ServerConfig{"OnWorker": {Workers: 1}, "OnGoroutine": {}, "OnGoroutine direct": {Direct: true}} {
		t.Run(name, func(t *testing.T) {
			const calls = 100
			threads := make(chan int, 2*calls)
			cfg.Fallback = places[strings.TrimSuffix(name, " direct")](func(r rpc.Request) {
				runtime.LockOSThread()
				threads <- unix.Gettid()
				echo(r)
			})
			r := testbed.Reactor(t, reactor.Config{})
			c := dial(t, r, listen(t, r, testenv.HostPort(0), cfg), rpc.ClientConfig{Direct: true})
			var burst []<-chan result
			for range calls {
				works(t, c)
			}
			for range calls {
				burst = append(burst, start(testbed.Context(t), c, rpc.Call{Method: "echo"}))
			}
			for _, pending := range burst {
				expectReply(t, pending, nil)
			}
			seen := make(map[int]bool)
			for range 2 * calls {
				seen[<-threads] = true
			}
			if len(seen) != 2*calls {
				t.Errorf("%d calls ran on %d threads", 2*calls, len(seen))
			}
		})
	}
}

func TestPanicsAreLoggedWithoutALogger(t *testing.T) {
	logged, before := &logLines{}, slog.Default()
	slog.SetDefault(logged.errors())
	t.Cleanup(func() { slog.SetDefault(before) })
	methods := make(map[string]rpc.Handler)
	for name, on := range places {
		methods[name+"Panic"] = on(func(rpc.Request) { panic("on purpose") })
		methods[name+"Exit"] = on(func(rpc.Request) { runtime.Goexit() })
	}
	b := newBed(t, rpc.ServerConfig{Methods: methods}, rpc.ClientConfig{})
	for name := range places {
		for method, want := range map[string]string{name + "Panic": ` panic="on purpose" stack=`, name + "Exit": " stack="} {
			_, err := b.client.Call(testbed.Context(t), method, nil)
			expectFailure(t, err, rpc.ErrHandlerPanic, mayHaveRun)
			if !logged.has("method="+method+want) || !logged.has("isolation_test.go") {
				t.Errorf("the log lacks the stack of %s", method)
			}
		}
	}
}

func TestHandlersHoldNoMoreThanTheServersLimit(t *testing.T) {
	const size, limit = 8 << 10, 256 << 10
	started := make(chan struct{})
	b := newBed(t, rpc.ServerConfig{MaxRequestSize: size, MaxHeld: limit, Fallback: rpc.OnGoroutine(func(r rpc.Request) {
		if len(r.Body()) > 0 {
			started <- struct{}{}
			<-r.Context().Done()
		}
		echo(r)
	})}, rpc.ClientConfig{})
	ctx, cancel := context.WithCancel(testbed.Context(t))
	defer cancel()
	// fill returns how many requests the server takes from one more connection.
	fill := func() (taken int) {
		c := dial(t, b.clientSide, b.server, rpc.ClientConfig{})
		for ; taken*size <= limit; taken++ {
			select {
			case <-started:
			case got := <-start(ctx, c, rpc.Call{Method: "keep", Body: make([]byte, size)}):
				expectFailure(t, got.err, rpc.ErrOverloaded, didNotRun, "MaxHeld")
				return taken
			}
		}
		return taken
	}
	first, second := fill(), fill()
	total := first + second + fill() + fill()
	if first*size < limit/4 || second == 0 || total*size > limit {
		t.Errorf("the server took %d requests, %d from the first connection and %d from the second", total, first, second)
	}
	cancel()
	testbed.Until(t, "the memory is free", func() bool {
		_, err := b.client.Call(testbed.Context(t), "keep", nil)
		return !errors.Is(err, rpc.ErrOverloaded)
	})
}
