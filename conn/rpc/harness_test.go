//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// bed is a server and a client on reactors of their own. Beside the test's methods
// it serves "echo", and "hold", which hands its requests to the test.
type bed struct {
	serverSide, clientSide *reactor.Reactor
	server                 *rpc.Server
	client                 *rpc.Client
	held                   chan rpc.Request
}

func echo(r rpc.Request) { _ = r.Reply(r.Body()) }

func newBed(t testing.TB, server rpc.ServerConfig, client rpc.ClientConfig) *bed {
	return newBedOn(t, reactor.Config{}, server, client)
}

func newBedOn(t testing.TB, cfg reactor.Config, server rpc.ServerConfig, client rpc.ClientConfig) *bed {
	t.Helper()
	testenv.CheckLeaks(t)
	b := &bed{serverSide: testbed.Reactor(t, cfg), clientSide: testbed.Reactor(t, cfg), held: make(chan rpc.Request, 1024)}
	t.Cleanup(func() {
		if !t.Failed() {
			testbed.Idle(t, b.serverSide, b.clientSide)
		}
	})
	b.listen(t, testenv.HostPort(0), server)
	b.client = dial(t, b.clientSide, b.server, client)
	return b
}

func (b *bed) listen(t testing.TB, addr string, cfg rpc.ServerConfig) {
	t.Helper()
	if cfg.Methods == nil {
		cfg.Methods = make(map[string]rpc.Handler)
	}
	cfg.Methods["echo"] = rpc.OnLoop(echo)
	cfg.Methods["hold"] = rpc.OnLoop(func(r rpc.Request) { b.held <- r })
	b.server = listen(t, b.serverSide, addr, cfg)
}

func listen(t testing.TB, r *reactor.Reactor, addr string, cfg rpc.ServerConfig) *rpc.Server {
	t.Helper()
	s, err := rpc.Listen(r, addr, cfg)
	testbed.Must(t, err)
	t.Cleanup(func() {
		_ = s.Close()
		testbed.Receive(t, s.Done())
	})
	return s
}

func dial(t testing.TB, r *reactor.Reactor, s *rpc.Server, cfg rpc.ClientConfig) *rpc.Client {
	t.Helper()
	c, err := rpc.Dial(testbed.Context(t), r, s.Addr().String(), cfg)
	testbed.Must(t, err)
	closeAfter(t, c)
	return c
}

func closeAfter(t testing.TB, c *rpc.Client) {
	t.Cleanup(func() {
		_ = c.Close()
		testbed.Receive(t, c.Done())
	})
}

// works also shows that the server has seen all that the client sent before.
func works(t testing.TB, c *rpc.Client) rpc.Reply {
	t.Helper()
	reply, err := c.Do(testbed.Context(t), rpc.Call{Method: "echo", Body: []byte("alive")})
	if err != nil || string(reply.Body) != "alive" {
		t.Fatalf("echo gave %q, %v", reply.Body, err)
	}
	return reply
}

type result struct {
	rpc.Reply
	err error
}

// forms are the two ways to call, made to look alike.
var forms = map[string]func(context.Context, *rpc.Client, rpc.Call) <-chan result{"Do": doAside, "Go": start}

func doAside(ctx context.Context, c *rpc.Client, call rpc.Call) <-chan result {
	out := make(chan result, 1)
	go func() {
		reply, err := c.Do(ctx, call)
		out <- result{reply, err}
	}()
	return out
}

func start(ctx context.Context, c *rpc.Client, call rpc.Call) <-chan result {
	out := make(chan result, 1)
	err := c.Go(ctx, call, func(reply rpc.Reply, err error) {
		reply.Body = bytes.Clone(reply.Body)
		out <- result{reply, err}
	})
	if err != nil {
		out <- result{err: err}
	}
	return out
}

func expectReply(t testing.TB, from <-chan result, want []byte) rpc.Reply {
	t.Helper()
	got := testbed.Receive(t, from)
	if got.err != nil || !bytes.Equal(got.Body, want) {
		t.Fatalf("got %d bytes, %.20q, %v; want %d bytes, %.20q", len(got.Body), got.Body, got.err, len(want), want)
	}
	return got.Reply
}

const didNotRun, mayHaveRun = false, true

func expectFailure(t testing.TB, err, cause error, ran bool, words ...string) {
	t.Helper()
	failure, ok := errors.AsType[*rpc.CallError](err)
	if !ok || failure.MayHaveRun != ran {
		t.Fatalf("got %v; want a CallError with MayHaveRun %v", err, ran)
	}
	expectError(t, err, cause, words...)
}

func expectError(t testing.TB, err, cause error, words ...string) {
	t.Helper()
	if !errors.Is(err, cause) {
		t.Fatalf("got %v; want %v", err, cause)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("%q does not mention %q", err, word)
		}
	}
}
