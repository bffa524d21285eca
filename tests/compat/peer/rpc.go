package main

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
)

const (
	maxRequest = 2 << 20
	filledSize = 300_000
)

var (
	errRefused = &rpc.RemoteError{Code: 7, Message: "refused"}
	callerSpan = trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1, 15: 2}, SpanID: trace.SpanID{3, 7: 4}, TraceFlags: trace.FlagsSampled})
)

func calls(e *end) {
	if e.isServer() {
		serveCalls(e)
	} else {
		makeCalls(e)
	}
}

func serveCalls(e *end) {
	region := register(payload(1, filledSize), 0)
	waiting, cancelled, last := make(chan struct{}), make(chan struct{}), make(chan rpc.Request, 1)
	after := func(event <-chan struct{}) rpc.Handler {
		return rpc.OnWorker(func(r rpc.Request) {
			<-event
			must(r.Reply(nil))
		})
	}
	server, err := rpc.Listen(e.reactor, listenAddr, rpc.ServerConfig{MaxRequestSize: maxRequest, Methods: map[string]rpc.Handler{
		"echo":  rpc.OnLoop(func(r rpc.Request) { must(r.Reply(r.Body())) }),
		"fail":  rpc.OnLoop(func(r rpc.Request) { must(r.Fail(errRefused)) }),
		"late":  rpc.OnLoop(func(r rpc.Request) { must(r.Fail(context.DeadlineExceeded)) }),
		"panic": rpc.OnWorker(func(rpc.Request) { panic("on purpose") }),
		"context": rpc.OnWorker(func(r rpc.Request) {
			deadline, _ := r.Context().Deadline()
			left, span := time.Until(deadline), trace.SpanContextFromContext(r.Context())
			expect(left > time.Hour-patience && left <= time.Hour+time.Second, "the call has %v left, want an hour", left)
			expect(span.TraceID() == callerSpan.TraceID() && span.IsSampled(), "the call is in trace %v", span.TraceID())
			must(r.Reply(nil))
		}),
		"fill": rpc.OnLoop(func(r rpc.Request) {
			must(r.Respond(rpc.Response{Body: []byte("head"), Memory: []conn.Slice{region.All()}, Write: []conn.Slice{region.All()}}))
		}),
		"wait": rpc.OnWorker(func(r rpc.Request) {
			close(waiting)
			<-r.Context().Done()
			close(cancelled)
		}),
		"waiting":   after(waiting),
		"cancelled": after(cancelled),
		"last":      rpc.OnLoop(func(r rpc.Request) { last <- r }),
	}})
	must(err)
	announce(server.Addr())

	// A shutdown lets the call that is under way finish.
	request := <-last
	time.AfterFunc(100*time.Millisecond, func() { must(request.Reply([]byte("bye"))) })
	must(server.Shutdown(e.ctx))
}

func makeCalls(e *end) {
	client, err := rpc.Dial(e.ctx, e.reactor, e.serverAddr, rpc.ClientConfig{})
	must(err)
	call := func(ctx context.Context, method string, body []byte) []byte {
		reply, err := client.Call(ctx, method, body)
		must(err)
		return reply
	}
	var callers sync.WaitGroup
	for i := range 8 {
		callers.Go(func() {
			for _, size := range []int{0, 1, 200, 5000, 100_000, maxRequest} {
				expectBytes(call(e.ctx, "echo", payload(i, size)), payload(i, size))
			}
		})
	}
	callers.Wait()

	for method, want := range map[string]error{"fail": errRefused, "late": context.DeadlineExceeded, "panic": rpc.ErrHandlerPanic, "none": rpc.ErrUnknownMethod} {
		_, err := client.Call(e.ctx, method, nil)
		expectError(err, want)
		remote, ok := errors.AsType[*rpc.RemoteError](err)
		if ok {
			expect(remote.Message == errRefused.Message, "the error says %q", remote.Message)
		}
	}
	_, err = client.Call(e.ctx, "echo", make([]byte, maxRequest+1))
	expectError(err, conn.ErrMessageSize)

	ctx, cancel := context.WithTimeout(trace.ContextWithSpanContext(e.ctx, callerSpan), time.Hour)
	call(ctx, "context", nil)
	go func() {
		call(e.ctx, "waiting", nil)
		cancel()
	}()
	_, err = client.Call(ctx, "wait", nil)
	expectError(err, context.Canceled)
	call(e.ctx, "cancelled", nil)

	buffer := register(make([]byte, filledSize+1), conn.LocalWrite)
	reply, err := client.Do(e.ctx, rpc.Call{Method: "fill", Buffer: buffer.All()})
	must(err)
	expectBytes(reply.Body, append([]byte("head"), payload(1, filledSize)...))
	expectBytes(buffer.Bytes()[:reply.Written], payload(1, filledSize))

	expectBytes(call(e.ctx, "last", nil), []byte("bye"))
	must(client.Close())
	<-client.Done()
}
