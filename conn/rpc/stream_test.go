//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"reflect"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

const (
	openOne   = "01 10 0000000000000001 06 73747265616d"
	dataOne   = "08 00 0000000000000001 6869"
	endOne    = "09 00 0000000000000001"
	creditOne = "0a 00 0000000000000001 00000001"
)

func echoStream(r rpc.Request) {
	for s := r.Stream(); s != nil; {
		message, err := s.Recv()
		if err != nil || s.Send(message) != nil {
			break
		}
	}
	_ = r.Reply(r.Body())
}

// streamBed serves "stream", which hands its requests to the test, and "echoes".
func streamBed(t *testing.T, server rpc.ServerConfig, client rpc.ClientConfig) *bed {
	var b *bed
	built := make(chan struct{})
	defer close(built)
	server.Methods = map[string]rpc.Handler{
		"stream": rpc.OnGoroutine(func(r rpc.Request) { <-built; b.held <- r }), "echoes": rpc.OnGoroutine(echoStream),
	}
	b = newBed(t, server, client)
	return b
}

func open(ctx context.Context, t testing.TB, c *rpc.Client, method string) *rpc.ClientStream {
	t.Helper()
	s, err := c.Open(ctx, rpc.Call{Method: method})
	testbed.Must(t, err)
	return s
}

func expectMessage(t *testing.T, recv func() ([]byte, error), want []byte) {
	t.Helper()
	if got, err := recv(); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes, %v; want %d bytes", len(got), err, len(want))
	}
}

func recvError(recv func() ([]byte, error)) error {
	_, err := recv()
	return err
}

func TestStreamsCarryMessagesOfEverySizeThroughFullBacklogs(t *testing.T) {
	small := conn.Config{MaxBacklog: 8 << 10}
	b := streamBed(t, rpc.ServerConfig{Conn: small}, rpc.ClientConfig{Conn: small})
	sizes, rounds := []int{0, 1, 251, 252, 253, 4000, 16 << 10, 70_000, wire.Window + 1}, testbed.Scale(8, 2)
	var all []*rpc.ClientStream
	for range 3 {
		s, err := b.client.Open(testbed.Context(t), rpc.Call{Method: "echoes", Body: []byte("last")})
		testbed.Must(t, err)
		all = append(all, s)
		go func() {
			for i := range rounds * len(sizes) {
				_ = s.Send(testbed.Payload(i, sizes[i%len(sizes)]))
			}
			s.CloseSend()
		}()
	}
	for _, s := range all {
		for i := range rounds * len(sizes) {
			expectMessage(t, s.Recv, testbed.Payload(i, sizes[i%len(sizes)]))
		}
		expectMessage(t, s.Recv, []byte("last"))
		expectError(t, recvError(s.Recv), io.EOF)
	}
}

func TestStalledStreamStopsNoOther(t *testing.T) {
	b := streamBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	client := open(testbed.Context(t), t, b.client, "stream")
	server := testbed.Receive(t, b.held).Stream()
	const size = 64<<10 - wire.MessageCost
	const fit = wire.Window / (size + wire.MessageCost)
	for _, way := range []struct {
		send func([]byte) error
		recv func() ([]byte, error)
	}{{client.Send, server.Recv}, {server.Send, client.Recv}} {
		for range fit {
			testbed.Must(t, way.send(make([]byte, size)))
		}
		sent := make(chan error, 1)
		go func() { sent <- way.send([]byte("late")) }()

		other := open(testbed.Context(t), t, b.client, "echoes")
		for range 2 * fit {
			testbed.Must(t, other.Send(make([]byte, size)))
			expectMessage(t, other.Recv, make([]byte, size))
		}
		if works(t, b.client); len(sent) > 0 {
			t.Fatal("a message was sent without credit")
		}
		for range fit {
			expectMessage(t, way.recv, make([]byte, size))
		}
		expectMessage(t, way.recv, []byte("late"))
		testbed.Must(t, testbed.Receive(t, sent))
	}
}

func TestEveryEndOfAStreamWakesBothSides(t *testing.T) {
	refusal := &rpc.RemoteError{Code: 7}
	for name, c := range map[string]struct {
		end                func(*bed, rpc.Request, context.CancelFunc)
		atClient, atServer error
	}{
		"reply":        {func(_ *bed, r rpc.Request, _ context.CancelFunc) { _ = r.Reply(nil) }, io.EOF, rpc.ErrAnswered},
		"failure":      {func(_ *bed, r rpc.Request, _ context.CancelFunc) { _ = r.Fail(refusal) }, refusal, rpc.ErrAnswered},
		"cancel":       {func(_ *bed, _ rpc.Request, cancel context.CancelFunc) { cancel() }, context.Canceled, context.Canceled},
		"client close": {func(b *bed, _ rpc.Request, _ context.CancelFunc) { _ = b.client.Close() }, conn.ErrClosed, context.Canceled},
		"server close": {func(b *bed, _ rpc.Request, _ context.CancelFunc) { _ = b.server.Close() }, conn.ErrPeerDisconnected, conn.ErrAborted},
	} {
		t.Run(name, func(t *testing.T) {
			b := streamBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
			ctx, cancel := context.WithCancel(testbed.Context(t))
			defer cancel()
			// One stream has both sides waiting to receive, and the other both out of credit.
			var requests []rpc.Request
			var waits []func()
			wait := func(want error, op func() error) {
				got := make(chan error, 1)
				go func() { got <- op() }()
				waits = append(waits, func() { expectError(t, testbed.Receive(t, got), want) })
			}
			for _, sending := range []bool{false, true} {
				client := open(ctx, t, b.client, "stream")
				r := testbed.Receive(t, b.held)
				server := r.Stream()
				if requests = append(requests, r); sending {
					testbed.Must(t, errors.Join(client.Send(make([]byte, wire.Window)), server.Send(make([]byte, wire.Window))))
					wait(io.EOF, func() error { return client.Send(nil) })
					wait(c.atServer, func() error { return server.Send(nil) })
				} else {
					wait(c.atClient, func() error { return recvError(client.Recv) })
					wait(c.atServer, func() error { return recvError(server.Recv) })
				}
			}
			works(t, b.client)
			for _, r := range requests {
				c.end(b, r, cancel)
			}
			for _, check := range waits {
				check()
			}
		})
	}
}

func TestMetadata(t *testing.T) {
	b := streamBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	sent, header, trailer := rpc.Metadata{"a": {"2", "1"}, "\x00": {""}}, rpc.Metadata{"h": {"\xff"}}, rpc.Metadata{"t": {"1"}}
	answer := func(failure error) {
		t.Helper()
		r := testbed.Receive(t, b.held)
		if !reflect.DeepEqual(r.Metadata(), sent) {
			t.Errorf("the handler got %q", r.Metadata())
		}
		expectError(t, r.SendHeader(rpc.Metadata{"k": make([]string, 1025)}), conn.ErrMessageSize, "1025 values")
		testbed.Must(t, errors.Join(r.SendHeader(header), r.SendTrailer(trailer)))
		expectError(t, r.SendHeader(nil), conn.ErrInvalid)
		if failure != nil {
			testbed.Must(t, r.Fail(failure))
		} else {
			testbed.Must(t, r.Reply(nil))
		}
	}
	call := rpc.Call{Method: "stream", Metadata: sent}
	for _, failure := range []error{nil, &rpc.RemoteError{Code: 1}} {
		for name, form := range forms {
			pending := form(testbed.Context(t), b.client, call)
			answer(failure)
			if got := testbed.Receive(t, pending); !errors.Is(got.err, failure) || !reflect.DeepEqual(got.Header, header) || !reflect.DeepEqual(got.Trailer, trailer) {
				t.Errorf("%s gave %+v", name, got)
			}
		}
		s, err := b.client.Open(testbed.Context(t), call)
		testbed.Must(t, err)
		answer(failure)
		if !reflect.DeepEqual(s.Header(), header) || recvError(s.Recv) == nil || !reflect.DeepEqual(s.Trailer(), trailer) {
			t.Errorf("a stream gave %q and %q", s.Header(), s.Trailer())
		}
	}
	_, err := b.client.Do(testbed.Context(t), rpc.Call{Method: "echo", Metadata: rpc.Metadata{"k": {strings.Repeat("v", 1<<16)}}})
	expectFailure(t, err, conn.ErrMessageSize, didNotRun, "metadata")
}

func TestStreamsAndCallsHaveLimitsOfTheirOwn(t *testing.T) {
	b := streamBed(t, rpc.ServerConfig{MaxCalls: 1, MaxRequestSize: 5}, rpc.ClientConfig{MaxCalls: 2})
	ctx := testbed.Context(t)
	first := open(ctx, t, b.client, "echoes")
	expectFailure(t, recvError(open(ctx, t, b.client, "echoes").Recv), rpc.ErrOverloaded, didNotRun, "1 streams")
	works(t, b.client)
	expectError(t, first.Send([]byte("larger")), conn.ErrMessageSize)
	first.CloseSend()
	expectError(t, first.Send(nil), conn.ErrInvalid)
	expectError(t, recvError(first.Recv), io.EOF)
	expectFailure(t, recvError(open(ctx, t, b.client, "echo").Recv), rpc.ErrUnknownMethod, didNotRun, "no streams")
}

func TestCancellingCannotPileUpHandlers(t *testing.T) {
	started, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	b := newBed(t, rpc.ServerConfig{MaxCalls: 1, Fallback: rpc.OnGoroutine(func(rpc.Request) { started <- struct{}{}; <-release })}, rpc.ClientConfig{})
	for range 4 {
		ctx, cancel := context.WithCancel(context.Background())
		pending := start(ctx, b.client, rpc.Call{Method: "any"})
		testbed.Receive(t, started)
		cancel()
		testbed.Receive(t, pending)
	}
	_, err := b.client.Call(testbed.Context(t), "any", nil)
	expectFailure(t, err, rpc.ErrOverloaded, didNotRun, "4 handlers")
}

func TestPeerThatBreaksAStreamsRulesIsDropped(t *testing.T) {
	b := streamBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	wholeWindow := wire.AppendData(nil, 1, make([]byte, wire.Window))
	for why, frames := range map[string][][]byte{
		"without credit": {unhex(t, openOne), wholeWindow, unhex(t, dataOne)},
		"more credit":    {unhex(t, openOne), unhex(t, creditOne)},
		"after the end":  {unhex(t, openOne), unhex(t, endOne), unhex(t, dataOne)},
		"not a stream":   {unhex(t, holdOne), unhex(t, dataOne)},
	} {
		mock := b.mockClient(t, greeting)
		for _, frame := range frames {
			testbed.Must(t, mock.Send(frame))
		}
		if fatal := testbed.Receive(t, mock.Messages); wire.Kind(fatal[0]) != wire.KindFatal || !strings.Contains(string(fatal), why) {
			t.Errorf("want %q, and the server said %q", why, fatal)
		}
	}
	for why, frames := range map[string][][]byte{
		"without credit": {wholeWindow, unhex(t, dataOne)},
		"more credit":    {unhex(t, creditOne)},
		"late":           {unhex(t, dataOne), unhex(t, "0b 00 0000000000000001 0000")},
		"kind 9":         {unhex(t, endOne)},
	} {
		mock, c := b.mockServerAt(t, testenv.Addr(), greeting, rpc.ClientConfig{})
		testbed.Must(t, mock.Send(unhex(t, ready)))
		s, err := c.Open(testbed.Context(t), rpc.Call{Method: "stream", WaitForReady: true})
		testbed.Must(t, err)
		for _, frame := range frames {
			testbed.Must(t, mock.Send(frame))
		}
		for _ = testbed.Receive(t, mock.Closed); err == nil; {
			err = recvError(s.Recv)
		}
		expectFailure(t, err, conn.ErrProtocol, mayHaveRun, why)
		testbed.Must(t, c.Close())
	}
	works(t, b.client)
}
