//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestBodiesOfEverySize(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{Methods: map[string]rpc.Handler{"work": rpc.OnWorker(echo)}}, rpc.ClientConfig{})
	for _, size := range []int{0, 1, 64, 4060, 4096, 70_000, testbed.Scale(4<<20, 200_000)} {
		for _, form := range forms {
			for _, method := range []string{"echo", "work"} {
				body := testbed.Payload(size, size)
				expectReply(t, form(testbed.Context(t), b.client, rpc.Call{Method: method, Body: body}), body)
			}
		}
	}
	reply, err := b.client.Do(testbed.Context(t), rpc.Call{Method: "echo", Body: []byte("b"), ReplyInto: []byte("a")})
	if err != nil || string(reply.Body) != "ab" {
		t.Fatalf("ReplyInto gave %q, %v", reply.Body, err)
	}
}

func TestAnswersComeInAnyOrder(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	var (
		results  []<-chan result
		requests []rpc.Request
	)
	for range 100 {
		results = append(results, start(testbed.Context(t), b.client, rpc.Call{Method: "hold"}))
		requests = append(requests, testbed.Receive(t, b.held))
	}
	for i := len(requests) - 1; i >= 0; i-- {
		testbed.Must(t, requests[i].Reply([]byte{byte(i)}))
		expectReply(t, results[i], []byte{byte(i)})
	}
}

func TestOldRequestCannotReachANewCall(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	first := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
	old := testbed.Receive(t, b.held)
	ctx := old.Context()
	testbed.Must(t, old.Reply([]byte("one")))
	expectReply(t, first, []byte("one"))

	second := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
	current := testbed.Receive(t, b.held)
	for _, err := range []error{old.Reply(nil), old.Fail(errors.New("no")), old.Respond(rpc.Response{}), context.Cause(ctx), context.Cause(old.Context())} {
		expectError(t, err, rpc.ErrAnswered)
	}
	testbed.Must(t, current.Context().Err())
	testbed.Must(t, current.Reply([]byte("two")))
	expectReply(t, second, []byte("two"))
}

func TestRemoteErrors(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	notFound := &rpc.RemoteError{Code: 404, Message: "no such key"}
	for _, c := range []struct {
		given error
		want  rpc.RemoteError
	}{
		{fmt.Errorf("get: %w", notFound), *notFound},
		{errors.New("disk\x1b[2J\nfull"), rpc.RemoteError{Message: "disk\x1b[2J\nfull"}},
		{rpc.ErrOverloaded, rpc.RemoteError{Message: "overloaded"}},
		{errors.New("x" + strings.Repeat("é", 5000)), rpc.RemoteError{Message: "x" + strings.Repeat("é", 2047)}},
	} {
		pending := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
		testbed.Must(t, testbed.Receive(t, b.held).Fail(c.given))
		err := testbed.Receive(t, pending).err
		got, ok := errors.AsType[*rpc.RemoteError](err)
		if !ok || *got != c.want || errors.Is(err, notFound) != (c.want.Code == 404) || strings.ContainsAny(err.Error(), "\x1b\n") {
			t.Fatalf("%.40q came as %.80q", c.given, err)
		}
		expectFailure(t, err, got, mayHaveRun, `"hold"`)
	}
}

func TestCancellationReachesTheHandler(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{MaxCalls: 1}, rpc.ClientConfig{MaxCalls: 1})
	before := works(t, b.client).Conn
	for _, form := range forms {
		for _, asksEarly := range []bool{true, false} {
			ctx, cancel := context.WithCancel(context.Background())
			pending := form(ctx, b.client, rpc.Call{Method: "hold"})
			r := testbed.Receive(t, b.held)
			if asksEarly {
				testbed.Must(t, r.Context().Err())
			}
			cancel()
			expectFailure(t, testbed.Receive(t, pending).err, context.Canceled, mayHaveRun)
			// With MaxCalls of 1, this shows that both ends have let go.
			if works(t, b.client).Conn != before {
				t.Fatal("the connection was lost")
			}
			expectError(t, r.Context().Err(), context.Canceled)
			expectError(t, r.Reply([]byte("late")), context.Canceled, "no longer waits")
			expectFailure(t, testbed.Receive(t, form(ctx, b.client, rpc.Call{Method: "hold"})).err, context.Canceled, didNotRun)
		}
	}
}

func TestDeadlineReachesTheHandler(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	far, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	start(far, b.client, rpc.Call{Method: "hold"})
	ours, _ := far.Deadline()
	theirs, _ := testbed.Receive(t, b.held).Context().Deadline()
	if theirs.Before(ours) || theirs.After(time.Now().Add(time.Hour)) {
		t.Fatalf("a deadline of %v came as %v", ours, theirs)
	}

	for _, form := range forms {
		// On a busy machine a short deadline may pass before the call is sent.
		for timeout := 50 * time.Millisecond; ; timeout *= 2 {
			ctx, cancel := context.WithTimeout(context.Background(), timeout)
			err := testbed.Receive(t, form(ctx, b.client, rpc.Call{Method: "hold"})).err
			cancel()
			expectError(t, err, context.DeadlineExceeded)
			failure, _ := errors.AsType[*rpc.CallError](err)
			if failure.MayHaveRun {
				break
			}
		}
		handlers := testbed.Receive(t, b.held).Context()
		testbed.Receive(t, handlers.Done())
		expectError(t, context.Cause(handlers), context.DeadlineExceeded)
	}
}

func TestBadCallsFailAlone(t *testing.T) {
	logged := &logLines{}
	b := newBedOn(t, reactor.Config{Logger: logged.errors()}, rpc.ServerConfig{
		MaxRequestSize: 1000, Workers: 1,
		Methods: map[string]rpc.Handler{
			"panic":        rpc.OnLoop(func(rpc.Request) { panic("secret") }),
			"worker panic": rpc.OnWorker(func(rpc.Request) { panic("secret") }),
			"exit":         rpc.OnWorker(func(rpc.Request) { runtime.Goexit() }),
			"work":         rpc.OnWorker(echo),
		},
	}, rpc.ClientConfig{MaxReplySize: 10_000})
	ctx := testbed.Context(t)
	bystander := start(ctx, b.client, rpc.Call{Method: "hold"})
	waiting := testbed.Receive(t, b.held)

	for _, form := range forms {
		try := func(method string, size int) error {
			return testbed.Receive(t, form(ctx, b.client, rpc.Call{Method: method, Body: make([]byte, size)})).err
		}
		expectFailure(t, try("missing", 0), rpc.ErrUnknownMethod, didNotRun, `"missing"`)
		expectFailure(t, try("", 0), conn.ErrInvalid, didNotRun)
		expectFailure(t, try(strings.Repeat("m", 256), 0), conn.ErrInvalid, didNotRun, "255")
		expectFailure(t, try("echo", 1001), conn.ErrMessageSize, didNotRun, "1001", "1000")
		negative := form(ctx, b.client, rpc.Call{Method: "echo", MaxReplySize: -1})
		expectFailure(t, testbed.Receive(t, negative).err, conn.ErrInvalid, didNotRun, "MaxReplySize")
		for _, method := range []string{"panic", "worker panic", "exit"} {
			err := try(method, 0)
			expectFailure(t, err, rpc.ErrHandlerPanic, mayHaveRun)
			if strings.Contains(err.Error(), "secret") {
				t.Fatalf("the panic's value reached the client: %v", err)
			}
		}
		testbed.Must(t, try("work", 1000))

		for _, size := range []int{10_001, 1 << 20} {
			pending := form(ctx, b.client, rpc.Call{Method: "hold"})
			testbed.Must(t, testbed.Receive(t, b.held).Reply(make([]byte, size)))
			expectFailure(t, testbed.Receive(t, pending).err, conn.ErrMessageSize, mayHaveRun, "the limit is 10000")
		}
	}
	testbed.Must(t, b.client.Go(ctx, rpc.Call{Method: "echo"}, func(rpc.Reply, error) { panic("in the callback") }))
	works(t, b.client)

	testbed.Must(t, waiting.Reply([]byte("unharmed")))
	expectReply(t, bystander, []byte("unharmed"))
	for _, want := range []string{`method="worker panic" panic=secret`, "method=panic panic=secret", `panic="in the callback"`} {
		if !logged.has(want) {
			t.Errorf("the log lacks %s", want)
		}
	}
}

type logLines struct {
	mu   sync.Mutex
	text []byte
}

func (l *logLines) errors() *slog.Logger {
	return slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelError}))
}

func (l *logLines) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, p...)
	return len(p), nil
}

func (l *logLines) has(text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return bytes.Contains(l.text, []byte(text))
}
