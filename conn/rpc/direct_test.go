//go:build linux

package rpc_test

import (
	"context"
	"runtime"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func onLoop(r *reactor.Reactor) bool { return (*engine.Engine)(r).Loop().OnLoop() }

// A client without Direct reads for itself only until the application has the connection.
func TestOperationsOnAReplysConnectionEndOnTheLoop(t *testing.T) {
	clientSide, serverConns := testbed.Reactor(t, reactor.Config{}), make(chan *conn.Conn, 1)
	server := listen(t, testbed.Reactor(t, reactor.Config{}), testenv.HostPort(0), rpc.ServerConfig{
		Methods: map[string]rpc.Handler{"echo": rpc.OnLoop(echo)},
		ConnContext: func(c *conn.Conn) context.Context {
			serverConns <- c
			return context.Background()
		},
	})
	c, rounds := dial(t, clientSide, server, rpc.ClientConfig{}), testbed.Scale(300, 20)
	remote, err := testbed.Receive(t, serverConns).Describe(testbed.Context(t), testbed.Register(t, make([]byte, 8), conn.RemoteRead).All())
	testbed.Must(t, err)
	call := func() {
		_, err := c.Call(testbed.Context(t), "echo", nil)
		testbed.Must(t, err)
	}
	for range rounds {
		call()
	}
	reply, err := c.Do(testbed.Context(t), rpc.Call{Method: "echo"})
	testbed.Must(t, err)
	sink, endedOnLoop := testbed.Register(t, make([]byte, 8), conn.LocalWrite|conn.RemoteWrite), make(chan bool, 1)
	read := conn.Op{Kind: conn.OpRead, Local: []conn.Slice{sink.All()}, Remote: remote, Done: func(error) { endedOnLoop <- onLoop(clientSide) }}
	for range rounds {
		// The Read's answer comes while the call waits.
		testbed.Must(t, reply.Conn.Post(read))
		call()
		if !testbed.Receive(t, endedOnLoop) {
			t.Fatal("a callback ran off the loop")
		}
	}
}

// Each step interrupts a run of lone calls, during which both ends read for themselves.
func TestDirectCallsGiveWayToEverythingElse(t *testing.T) {
	testenv.CheckLeaks(t)
	serverSide, clientSide := testbed.Reactor(t, reactor.Config{}), testbed.Reactor(t, reactor.Config{})
	blocked, responded := make(chan rpc.Request), make(chan bool, 1)
	cfg := rpc.ServerConfig{Direct: true, Methods: map[string]rpc.Handler{
		"echo": rpc.OnGoroutine(echoStream),
		"block": rpc.OnGoroutine(func(r rpc.Request) {
			blocked <- r
			<-r.Context().Done()
		}),
		"respond": rpc.OnGoroutine(func(r rpc.Request) {
			_ = r.Respond(rpc.Response{Done: func(error) { responded <- onLoop(serverSide) }})
		}),
	}}
	server := listen(t, serverSide, testenv.HostPort(0), cfg)
	c := dial(t, clientSide, server, rpc.ClientConfig{Direct: true})
	block := func(ctx context.Context) (<-chan result, rpc.Request) {
		return doAside(ctx, c, rpc.Call{Method: "block"}), testbed.Receive(t, blocked)
	}
	for _, step := range []func(){
		func() {
			ctx, cancel := context.WithCancel(context.Background())
			pending, r := block(ctx)
			cancel()
			expectFailure(t, testbed.Receive(t, pending).err, context.Canceled, mayHaveRun)
			testbed.Receive(t, r.Context().Done())
		},
		func() {
			pending, r := block(context.Background())
			called := make(chan bool)
			testbed.Must(t, c.Go(context.Background(), rpc.Call{Method: "echo"}, func(rpc.Reply, error) { called <- onLoop(clientSide) }))
			if !testbed.Receive(t, called) {
				t.Error("a callback ran off the loop")
			}
			testbed.Must(t, r.Reply(nil))
			expectReply(t, pending, nil)
		},
		func() {
			_, err := c.Call(testbed.Context(t), "respond", nil)
			if err != nil || !testbed.Receive(t, responded) {
				t.Errorf("got %v, or Done ran off the loop", err)
			}
		},
		func() {
			large := testbed.Payload(1, 200_000)
			expectReply(t, doAside(testbed.Context(t), c, rpc.Call{Method: "echo", Body: large}), large)
		},
		func() {
			s := open(testbed.Context(t), t, c, "echo")
			testbed.Must(t, s.Send([]byte("hi")))
			expectMessage(t, s.Recv, []byte("hi"))
			s.CloseSend()
			_ = recvError(s.Recv)
		},
		func() {
			pending, _ := block(context.Background())
			testbed.Must(t, c.Close())
			expectFailure(t, testbed.Receive(t, pending).err, conn.ErrClosed, mayHaveRun)
			testbed.Must(t, server.Shutdown(testbed.Context(t)))
		},
	} {
		for range testbed.Scale(300, 20) {
			works(t, c)
		}
		step()
	}
	testbed.Idle(t, serverSide, clientSide)

	cfg.Fallback = rpc.OnLoop(echo)
	_, err := rpc.Listen(serverSide, testenv.HostPort(0), cfg)
	expectError(t, err, conn.ErrInvalid, "Direct")
}

func TestLoneCallsAreDirect(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("only the embedded provider has a socket to read")
	}
	rpc.AllowSlowDirectCalls(t)
	cfg := reactor.Config{SharedMemory: reactor.SharedMemoryOff}
	clientSide, serverSide := testbed.Reactor(t, cfg), testbed.Reactor(t, cfg)
	stopped := make(chan struct{})
	c := dial(t, clientSide, listen(t, serverSide, testenv.HostPort(0), rpc.ServerConfig{Direct: true, Fallback: rpc.OnGoroutine(echo)}), rpc.ClientConfig{Direct: true})
	ctx, stop := context.WithCancel(testbed.Context(t))
	defer stop()
	go func() {
		for ctx.Err() == nil {
			_, _ = c.Do(context.Background(), rpc.Call{Method: "echo"})
		}
		close(stopped)
	}()
	stacks := make([]byte, 1<<20)
	for _, waiter := range []string{"(*clientConn).awaitDirectly", "(*serverConn).awaitDirectly"} {
		testbed.Until(t, waiter+" waits on the socket", func() bool {
			for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
				if strings.Contains(stack, waiter) && strings.Contains(stack, "poll.(*FD).RawRead") {
					return true
				}
			}
			return false
		})
	}
	stop()
	testbed.Receive(t, stopped)
}
