//go:build linux

package rpc_test

import (
	"net"
	"runtime"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestGoexitOnTheLoopHarmsOnlyItsCall(t *testing.T) {
	logged := &logLines{}
	b := newBedOn(t, reactor.Config{Logger: logged.errors()}, rpc.ServerConfig{Methods: map[string]rpc.Handler{
		"exit": rpc.OnLoop(func(rpc.Request) { runtime.Goexit() }),
		"done": rpc.OnLoop(func(r rpc.Request) { _ = r.Respond(rpc.Response{Done: func(error) { runtime.Goexit() }}) }),
	}}, rpc.ClientConfig{})
	ctx, before := testbed.Context(t), works(t, b.client).Conn
	// They are sent in one task, so that they arrive in one frame.
	results := make(chan (<-chan result), 4)
	testbed.Must(t, b.clientSide.Post(func() {
		_ = b.client.Go(ctx, rpc.Call{Method: "echo"}, func(rpc.Reply, error) { runtime.Goexit() })
		for _, method := range []string{"exit", "exit", "done", "echo"} {
			results <- start(ctx, b.client, rpc.Call{Method: method})
		}
	}))
	for range 2 {
		expectFailure(t, testbed.Receive(t, testbed.Receive(t, results)).err, rpc.ErrHandlerPanic, mayHaveRun)
	}
	for range 2 {
		expectReply(t, testbed.Receive(t, results), nil)
	}
	if works(t, b.client).Conn != before {
		t.Error("the connection was lost")
	}
	for _, want := range []string{`"a handler called runtime.Goexit" method=exit`, "a call's callback called runtime.Goexit"} {
		if !logged.has(want) {
			t.Errorf("the log lacks %s", want)
		}
	}
}

func TestGoexitInTheDoneOfAnUnsentResponseLosesNoOther(t *testing.T) {
	closed := make(chan error, 1)
	b := newBed(t, rpc.ServerConfig{Conn: conn.Config{
		MaxBacklog: 1, ReadThreshold: -1, OnClose: func(_ *conn.Conn, err error) { closed <- err },
	}}, rpc.ClientConfig{})
	stuck := b.mockClient(t, greeting)
	stuck.Pause()
	requests := make([]rpc.Request, 5)
	for id := range requests {
		testbed.Must(t, stuck.Send(callFrame(uint64(id), "hold")))
		requests[id] = testbed.Receive(t, b.held)
	}
	done := make(chan error, len(requests))
	for _, r := range requests {
		testbed.Must(t, r.Respond(rpc.Response{Body: make([]byte, 2<<20), Done: func(err error) {
			done <- err
			runtime.Goexit()
		}}))
	}
	stuck.Abort()
	for range requests {
		if testbed.Receive(t, done) == nil {
			t.Error("a response that was never read is reported as sent")
		}
	}
	expectError(t, testbed.Receive(t, closed), net.ErrClosed)
	works(t, b.client)
	testbed.Must(t, b.server.Shutdown(testbed.Context(t)))
}
