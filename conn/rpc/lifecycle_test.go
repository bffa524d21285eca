//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestRollingRestartLeavesNoCallInDoubt(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	testenv.CheckLeaks(t)
	serverSide, clientSide := testbed.Reactor(t, reactor.Config{}), testbed.Reactor(t, reactor.Config{})
	var (
		ran       [2]atomic.Int64
		succeeded atomic.Int64
		servers   [2]*rpc.Server
		clients   [2]*rpc.Client
	)
	serve := func(i int, addr string) {
		count := func(r rpc.Request) {
			ran[i].Add(1)
			echo(r)
		}
		servers[i] = listen(t, serverSide, addr, rpc.ServerConfig{Methods: map[string]rpc.Handler{"0": rpc.OnLoop(count), "1": rpc.OnWorker(count)}})
	}
	for i := range servers {
		serve(i, testenv.HostPort(0))
		clients[i] = dial(t, clientSide, servers[i], rpc.ClientConfig{})
	}

	running, stop := context.WithCancel(context.Background())
	var all sync.WaitGroup
	defer all.Wait()
	defer stop()
	for caller := range byte(8) {
		all.Go(func() {
			// Half of the callers wait for their server, and the rest go to the other.
			call := rpc.Call{Method: string('0' + caller%2), WaitForReady: caller < 4}
			for turn := 0; running.Err() == nil; turn++ {
				ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
				_, err := clients[turn%2].Do(ctx, call)
				cancel()
				failure, failed := errors.AsType[*rpc.CallError](err)
				if !failed {
					succeeded.Add(1)
				} else if failure.MayHaveRun || call.WaitForReady || !errors.Is(err, rpc.ErrNotReady) {
					t.Error(err)
					return
				}
			}
		})
	}
	for restart := range testbed.Scale(6, 2) {
		i := restart % 2
		testbed.Must(t, servers[i].Shutdown(testbed.Context(t)))
		before := ran[i].Load()
		serve(i, servers[i].Addr().String())
		testbed.Until(t, "the new server is under load", func() bool { return ran[i].Load() > before+50 })
	}
	stop()
	all.Wait()
	runs := ran[0].Load() + ran[1].Load()
	if runs != succeeded.Load() {
		t.Fatalf("handlers ran %d times for %d successes", runs, succeeded.Load())
	}
}

func TestShutdownFinishesCallsWhileItsSuccessorServes(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	ctx, old := testbed.Context(t), b.server
	slow := start(ctx, b.client, rpc.Call{Method: "hold"})
	r := testbed.Receive(t, b.held)
	shutdown := make(chan error, 1)
	go func() { shutdown <- old.Shutdown(ctx) }()
	testbed.Until(t, "the client is told", func() bool { return !b.client.Ready() })
	_, err := b.client.Call(ctx, "echo", nil)
	expectFailure(t, err, rpc.ErrNotReady, didNotRun, "shutting down")

	b.listen(t, old.Addr().String(), rpc.ServerConfig{})
	testbed.Must(t, b.client.WaitReady(ctx))
	works(t, b.client)
	if len(shutdown) > 0 {
		t.Fatal("Shutdown returned with a call in flight")
	}
	testbed.Must(t, r.Reply([]byte("finished")))
	expectReply(t, slow, []byte("finished"))
	testbed.Must(t, testbed.Receive(t, shutdown))
}

func TestClientOutlivesAnAbortedServer(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	ctx := testbed.Context(t)
	lost := start(ctx, b.client, rpc.Call{Method: "hold"})
	r := testbed.Receive(t, b.held)
	over, cancel := context.WithCancel(ctx)
	cancel()
	expectError(t, b.server.Shutdown(over), context.Canceled)
	expectFailure(t, testbed.Receive(t, lost).err, net.ErrClosed, mayHaveRun)
	testbed.Receive(t, b.server.Done())
	expectError(t, context.Cause(r.Context()), conn.ErrAborted)
	expectError(t, r.Reply(nil), net.ErrClosed)

	_, err := b.client.Call(ctx, "echo", nil)
	expectFailure(t, err, rpc.ErrNotReady, didNotRun, b.server.Addr().String())
	expectError(t, b.client.WaitReady(over), rpc.ErrNotReady)
	impatient, cancel := context.WithCancel(ctx)
	withdrawn := start(impatient, b.client, rpc.Call{Method: "hold", WaitForReady: true})
	patient := start(ctx, b.client, rpc.Call{Method: "echo", Body: []byte("back"), WaitForReady: true})
	cancel()
	expectFailure(t, testbed.Receive(t, withdrawn).err, context.Canceled, didNotRun)

	b.listen(t, b.server.Addr().String(), rpc.ServerConfig{})
	expectReply(t, patient, []byte("back"))
	if !b.client.Ready() || len(b.held) > 0 {
		t.Fatalf("ready is %v, and %d old calls were sent", b.client.Ready(), len(b.held))
	}
}

func TestCloseCancelsCalls(t *testing.T) {
	closed := make(chan error, 1)
	b := newBed(t, rpc.ServerConfig{Conn: conn.Config{OnClose: func(_ *conn.Conn, err error) { closed <- err }}}, rpc.ClientConfig{})
	ctx := testbed.Context(t)
	results := []<-chan result{start(ctx, b.client, rpc.Call{Method: "hold"}), doAside(ctx, b.client, rpc.Call{Method: "hold"})}
	requests := []rpc.Request{testbed.Receive(t, b.held), testbed.Receive(t, b.held)}
	testbed.Must(t, b.client.Close())
	for i := range results {
		expectFailure(t, testbed.Receive(t, results[i]).err, conn.ErrClosed, mayHaveRun)
		testbed.Receive(t, requests[i].Context().Done())
	}
	_, err := b.client.Do(ctx, rpc.Call{Method: "echo", WaitForReady: true})
	expectFailure(t, err, conn.ErrClosed, didNotRun)
	testbed.Must(t, testbed.Receive(t, closed))
}

func TestClosingTheReactorEndsEverything(t *testing.T) {
	testenv.CheckLeaks(t)
	r, ctx, held := testbed.Reactor(t, reactor.Config{}), testbed.Context(t), make(chan struct{})
	server := listen(t, r, testenv.HostPort(0), rpc.ServerConfig{Methods: map[string]rpc.Handler{
		"wait": rpc.OnWorker(func(r rpc.Request) {
			close(held)
			<-r.Context().Done()
		}),
	}})
	connected := dial(t, r, server, rpc.ClientConfig{})
	dialling, err := rpc.Start(r, testbed.VacantAddr(t, r), rpc.ClientConfig{})
	testbed.Must(t, err)
	sent := start(ctx, connected, rpc.Call{Method: "wait"})
	queued := start(ctx, dialling, rpc.Call{Method: "wait", WaitForReady: true})
	testbed.Receive(t, held)

	testbed.Must(t, r.Close())
	expectFailure(t, testbed.Receive(t, sent).err, net.ErrClosed, mayHaveRun)
	expectFailure(t, testbed.Receive(t, queued).err, reactor.ErrClosed, didNotRun)
	for _, done := range []<-chan struct{}{server.Done(), connected.Done(), dialling.Done()} {
		testbed.Receive(t, done)
	}
}

func TestDialErrors(t *testing.T) {
	testenv.CheckLeaks(t)
	r, ctx := testbed.Reactor(t, reactor.Config{}), testbed.Context(t)
	picky := listen(t, r, testenv.HostPort(0), rpc.ServerConfig{Conn: conn.Config{OnRequest: func(r *conn.Request) { _ = r.Reject("not you") }}})
	expectRejection := func(err error, reason string) {
		t.Helper()
		rejected, _ := errors.AsType[*conn.RejectedError](err)
		expectError(t, err, rejected, reason)
	}
	_, err := rpc.Dial(ctx, r, picky.Addr().String(), rpc.ClientConfig{})
	expectRejection(err, "not you")
	started, err := rpc.Start(r, picky.Addr().String(), rpc.ClientConfig{})
	testbed.Must(t, err)
	expectRejection(started.WaitReady(ctx), "not you")
	testbed.Receive(t, started.Done())
	_, err = conn.Dial(ctx, r, picky.Addr().String(), conn.Config{})
	expectRejection(err, "conn/rpc")

	_, err = rpc.Dial(ctx, r, testbed.Listen(t, r, conn.Config{}).Addr().String(), rpc.ClientConfig{})
	expectError(t, err, conn.ErrProtocol, "conn/rpc")
	_, err = rpc.Dial(ctx, r, testbed.VacantAddr(t, r), rpc.ClientConfig{Conn: conn.Config{NoRetry: true}})
	_, ok := errors.AsType[*conn.DialError](err)
	if !ok {
		t.Fatalf("got %v", err)
	}
	_, err = rpc.Start(r, "no port", rpc.ClientConfig{})
	expectError(t, err, conn.ErrAddress)
}

func TestBadConfigs(t *testing.T) {
	r := testbed.Reactor(t, reactor.Config{})
	for word, cfg := range map[string]rpc.ServerConfig{
		"Workers":        {Workers: -1},
		"MaxHeld":        {MaxHeld: 1 << 20},
		"no handler":     {Methods: map[string]rpc.Handler{"m": {}}},
		"name":           {Methods: map[string]rpc.Handler{"": rpc.OnLoop(echo)}},
		"OnMessage":      {Conn: conn.Config{OnMessage: testbed.Echo}},
		"Raw":            {Conn: conn.Config{Raw: &conn.RawConfig{}}},
		"MaxMessageSize": {Conn: conn.Config{MaxMessageSize: 100}},
	} {
		_, err := rpc.Listen(r, testenv.HostPort(0), cfg)
		expectError(t, err, conn.ErrInvalid, word)
	}
	_, err := rpc.Start(r, testbed.VacantAddr(t, r), rpc.ClientConfig{Conn: conn.Config{OnRequest: func(*conn.Request) {}}})
	expectError(t, err, conn.ErrInvalid, "callbacks")
}

func drainAside(t *testing.T, r *reactor.Reactor) <-chan error {
	drained := make(chan error, 1)
	go func() { drained <- r.Drain(testbed.Context(t)) }()
	return drained
}

func TestDrainFinishesCalls(t *testing.T) {
	for _, side := range []string{"client", "server", "spread"} {
		t.Run(side, func(t *testing.T) {
			testenv.CheckLeaks(t)
			reactors := map[string]*reactor.Reactor{}
			for _, name := range []string{"client", "server", "spread"} {
				reactors[name] = testbed.Reactor(t, reactor.Config{})
			}
			ctx, held := testbed.Context(t), make(chan rpc.Request, 1)
			server := listen(t, reactors["server"], testenv.HostPort(0), rpc.ServerConfig{
				Conn:    conn.Config{Spread: []*reactor.Reactor{reactors["spread"]}},
				Methods: map[string]rpc.Handler{"hold": rpc.OnLoop(func(r rpc.Request) { held <- r })},
			})
			client := dial(t, reactors["client"], server, rpc.ClientConfig{})
			absent, err := rpc.Start(reactors[side], testbed.VacantAddr(t, reactors[side]), rpc.ClientConfig{})
			testbed.Must(t, err)
			unsent := start(ctx, absent, rpc.Call{Method: "hold", WaitForReady: true})
			slow := start(ctx, client, rpc.Call{Method: "hold"})
			r := testbed.Receive(t, held)

			drained := drainAside(t, reactors[side])
			testbed.Until(t, "new calls are refused", func() bool {
				_, err := client.Call(ctx, "missing", nil)
				return errors.Is(err, rpc.ErrNotReady) || errors.Is(err, reactor.ErrClosed)
			})
			reply := testbed.Payload(1, 1<<20)
			testbed.Must(t, r.Reply(reply))
			expectReply(t, slow, reply)
			testbed.Must(t, testbed.Receive(t, drained))
			expectFailure(t, testbed.Receive(t, unsent).err, reactor.ErrClosed, didNotRun)
		})
	}
}

func TestDrainLetsAHandlerCallOut(t *testing.T) {
	testenv.CheckLeaks(t)
	middle, ends, ctx := testbed.Reactor(t, reactor.Config{}), testbed.Reactor(t, reactor.Config{}), testbed.Context(t)
	backend := dial(t, middle, listen(t, ends, testenv.HostPort(0), rpc.ServerConfig{Methods: map[string]rpc.Handler{"echo": rpc.OnLoop(echo)}}), rpc.ClientConfig{})
	started, proceed := make(chan struct{}), make(chan struct{})
	client := dial(t, ends, listen(t, middle, testenv.HostPort(0), rpc.ServerConfig{Methods: map[string]rpc.Handler{
		"relay": rpc.OnWorker(func(r rpc.Request) {
			close(started)
			<-proceed
			reply, _ := backend.Call(ctx, "echo", r.Body())
			_ = r.Reply(reply)
		}),
	}}), rpc.ClientConfig{})
	relayed := start(ctx, client, rpc.Call{Method: "relay", Body: []byte("hello")})
	testbed.Receive(t, started)
	drained := drainAside(t, middle)
	testbed.Until(t, "the client is told", func() bool { return !client.Ready() })
	close(proceed)
	expectReply(t, relayed, []byte("hello"))
	testbed.Must(t, testbed.Receive(t, drained))
}

func TestThePortIsFreeWhenCloseReturns(t *testing.T) {
	reactors, addr := []*reactor.Reactor{testbed.Reactor(t, reactor.Config{}), testbed.Reactor(t, reactor.Config{})}, testenv.HostPort(0)
	for i := range testbed.Scale(100, 10) {
		s := listen(t, reactors[i%2], addr, rpc.ServerConfig{})
		addr = s.Addr().String()
		testbed.Must(t, s.Close())
	}
}
