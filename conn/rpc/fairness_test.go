//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func TestAClientThatDoesNotReadHasFewRepliesKept(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const workers, size, backlog, calls = 4, 256 << 10, 1 << 20, 100
	for _, name := range []string{"OnWorker", "OnLoop"} {
		t.Run(name, func(t *testing.T) {
			var answered atomic.Int64
			reply := make([]byte, size)
			b := newBed(t, rpc.ServerConfig{Workers: workers, Conn: conn.Config{MaxBacklog: backlog / 4}, Methods: map[string]rpc.Handler{
				"work": rpc.OnWorker(echo),
				"large": places[name](func(r rpc.Request) {
					answered.Add(1)
					_ = r.Reply(reply)
				}),
			}}, rpc.ClientConfig{})
			slow := b.mockClient(t, greeting)
			for id := range uint64(calls) {
				testbed.Must(t, slow.Send(callFrame(id, "large")))
			}
			// Its refusal shows that the server has seen them all.
			testbed.Must(t, slow.Send(append(wire.Header{Kind: wire.KindCall, ID: calls}.AppendSplit(nil, wire.MaxBody), 1, 'm')))
			for kind := wire.Kind(0); kind != wire.KindFailure; {
				kind = wire.Kind(testbed.Receive(t, slow.Messages)[0])
			}
			for range calls {
				_, err := b.client.Call(testbed.Context(t), "work", nil)
				testbed.Must(t, err)
			}
			if answered.Load() > backlog/size+workers {
				t.Fatalf("the server holds %d replies", answered.Load())
			}

			// One that does read gets them all, however many it asks for at once.
			var all []<-chan result
			for range testbed.Scale(calls, 16) {
				all = append(all, start(testbed.Context(t), b.client, rpc.Call{Method: "large"}))
			}
			for _, pending := range all {
				expectReply(t, pending, reply)
			}
		})
	}
}

func TestAClientThatDoesNotReadGivesUpItsRoomInTheQueue(t *testing.T) {
	const queue = 8
	proceed, busy := make(chan struct{}), make(chan struct{}, 1)
	b := newBed(t, rpc.ServerConfig{Workers: 1, MaxQueue: queue, Conn: conn.Config{MaxBacklog: 1, ReadThreshold: -1}, Methods: map[string]rpc.Handler{
		"block": rpc.OnWorker(func(r rpc.Request) {
			busy <- struct{}{}
			<-proceed
			echo(r)
		}),
		"work": rpc.OnWorker(echo),
	}}, rpc.ClientConfig{})
	ctx := testbed.Context(t)
	first := start(ctx, b.client, rpc.Call{Method: "block"})
	testbed.Receive(t, busy)

	stuck := b.mockClient(t, greeting)
	stuck.Pause()
	for id := range uint64(queue + 4) {
		method := "work"
		if id >= queue {
			method = "hold"
		}
		testbed.Must(t, stuck.Send(callFrame(id, method)))
	}
	held := []rpc.Request{testbed.Receive(t, b.held), testbed.Receive(t, b.held), testbed.Receive(t, b.held), testbed.Receive(t, b.held)}
	for _, r := range held {
		testbed.Must(t, r.Reply(make([]byte, 2<<20)))
	}
	second := start(ctx, b.client, rpc.Call{Method: "work"})
	works(t, b.client)
	close(proceed)
	expectReply(t, first, nil)
	expectReply(t, second, nil)
}

func TestConnectionsTakeTurnsAtTheWorkers(t *testing.T) {
	order, proceed := make(chan string, 16), make(chan struct{})
	b := newBed(t, rpc.ServerConfig{Workers: 1, Methods: map[string]rpc.Handler{
		"work": rpc.OnWorker(func(r rpc.Request) {
			<-proceed
			order <- string(r.Body())
			echo(r)
		}),
	}}, rpc.ClientConfig{})
	other := dial(t, b.clientSide, b.server, rpc.ClientConfig{})
	for range 5 {
		start(testbed.Context(t), b.client, rpc.Call{Method: "work", Body: []byte("a")})
	}
	works(t, b.client)
	start(testbed.Context(t), other, rpc.Call{Method: "work", Body: []byte("b")})
	works(t, other)
	close(proceed)
	got := ""
	for range 6 {
		got += testbed.Receive(t, order)
	}
	if got != "aabaaa" {
		t.Errorf("the calls ran in the order %s", got)
	}
}

func TestAGreatManyCallsAllEnd(t *testing.T) {
	calls := testbed.Scale(100_000, 1000)
	for name, c := range map[string]struct {
		end  func(*bed, context.CancelFunc)
		want error
	}{
		"cancelled":     {func(_ *bed, cancel context.CancelFunc) { cancel() }, context.Canceled},
		"client closed": {func(b *bed, _ context.CancelFunc) { _ = b.client.Close() }, conn.ErrClosed},
		"server closed": {func(b *bed, _ context.CancelFunc) { _ = b.server.Close() }, net.ErrClosed},
	} {
		t.Run(name, func(t *testing.T) {
			var contexts []context.Context
			arrived := make(chan struct{})
			b := newBed(t, rpc.ServerConfig{MaxCalls: calls, Methods: map[string]rpc.Handler{
				"wait": rpc.OnLoop(func(r rpc.Request) {
					contexts = append(contexts, r.Context())
					if len(contexts) == calls {
						close(arrived)
					}
				}),
			}}, rpc.ClientConfig{MaxCalls: calls})
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			var wrong error
			failed, finished := 0, make(chan struct{})
			for range calls {
				testbed.Must(t, b.client.Go(ctx, rpc.Call{Method: "wait"}, func(_ rpc.Reply, err error) {
					if !errors.Is(err, c.want) {
						wrong = errors.Join(errors.New("unexpected result"), err)
					}
					failed++
					if failed == calls {
						close(finished)
					}
				}))
			}
			testbed.Receive(t, arrived)
			c.end(b, cancel)
			testbed.Receive(t, finished)
			testbed.Must(t, wrong)
			// Its result tells whether the connection was aborted.
			_ = b.server.Shutdown(testbed.Context(t))
			testbed.Receive(t, b.server.Done())
			for _, ctx := range contexts {
				if ctx.Err() == nil {
					t.Fatal("a handler's context outlives the server")
				}
			}
		})
	}
}

func TestNotReadySaysWhyTheDialsFail(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	testbed.Must(t, b.server.Shutdown(testbed.Context(t)))
	b.listen(t, b.server.Addr().String(), rpc.ServerConfig{Conn: conn.Config{OnRequest: func(r *conn.Request) { _ = r.RejectForNow("warming up") }}})
	fresh, err := rpc.Start(b.clientSide, b.server.Addr().String(), rpc.ClientConfig{})
	testbed.Must(t, err)
	closeAfter(t, fresh)
	for c, state := range map[*rpc.Client]string{b.client: "after: the server is shutting down", fresh: "connecting to"} {
		testbed.Until(t, "a call names the rejection", func() bool {
			_, err = c.Call(testbed.Context(t), "echo", nil)
			return strings.Contains(err.Error(), "warming up")
		})
		expectFailure(t, err, rpc.ErrNotReady, didNotRun, state)
		ctx, cancel := context.WithCancel(testbed.Context(t))
		waiting := start(ctx, c, rpc.Call{Method: "echo", WaitForReady: true})
		cancel()
		expectFailure(t, testbed.Receive(t, waiting).err, context.Canceled, didNotRun, "warming up")
		expectError(t, c.WaitReady(ctx), rpc.ErrNotReady, "warming up")
	}
}
