//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

const (
	openOne   = "01 20 0000000000000001 06 73747265616d"
	dataOne   = "05 00 0000000000000001 6869"
	endOne    = "06 00 0000000000000001"
	creditOne = "21 00 0000000000000001 0000000000000001"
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
		"stream": rpc.OnGoroutine(func(r rpc.Request) {
			<-built
			b.held <- r
		}), "echoes": rpc.OnGoroutine(echoStream),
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
	got, err := recv()
	if err != nil || !bytes.Equal(got, want) {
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
	sizes, rounds := []int{0, 1, 251, 252, 253, 4000, 16 << 10, 70_000, mux.InitialWindow + 1}, testbed.Scale(8, 2)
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

// flood sends until that fails, and counts the bytes.
func flood(send func([]byte) error, size int, sent *atomic.Int64) error {
	message := make([]byte, size)
	for {
		err := send(message)
		if err != nil {
			return err
		}
		sent.Add(int64(size))
	}
}

func TestStalledStreamStopsNoOther(t *testing.T) {
	// This limit keeps the server's windows at the size that they start with.
	const size, limit = 64 << 10, 32 * mux.InitialWindow
	b := streamBed(t, rpc.ServerConfig{MaxRequestSize: size, MaxHeld: limit}, rpc.ClientConfig{})
	client := open(testbed.Context(t), t, b.client, "stream")
	server := testbed.Receive(t, b.held).Stream()
	var up, down atomic.Int64
	go flood(client.Send, size, &up)   //nolint:errcheck // It ends with the test.
	go flood(server.Send, size, &down) //nolint:errcheck // So does this.
	other := open(testbed.Context(t), t, b.client, "echoes")
	for range testbed.Scale(200, 20) {
		testbed.Must(t, other.Send(make([]byte, size)))
		expectMessage(t, other.Recv, make([]byte, size))
	}
	if up.Load() > mux.InitialWindow+size || down.Load() > mux.MaxWindow+size {
		t.Fatalf("%d and %d bytes were sent without being read", up.Load(), down.Load())
	}
	for _, way := range []struct {
		recv func() ([]byte, error)
		sent int64
	}{{server.Recv, up.Load()}, {client.Recv, down.Load()}} {
		for range way.sent/size + 3 {
			expectMessage(t, way.recv, make([]byte, size))
		}
	}
}

func TestEveryEndOfAStreamWakesBothSides(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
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
				requests = append(requests, r)
				if sending {
					var up, down atomic.Int64
					wait(io.EOF, func() error { return flood(client.Send, 300_000, &up) })
					wait(c.atServer, func() error { return flood(server.Send, 300_000, &down) })
					testbed.Until(t, "both are sending", func() bool { return up.Load() > 0 && down.Load() > 0 })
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
			got := testbed.Receive(t, pending)
			if !errors.Is(got.err, failure) || !reflect.DeepEqual(got.Header, header) || !reflect.DeepEqual(got.Trailer, trailer) {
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
	second := make(chan error, 1)
	go func() {
		s, err := b.client.Open(ctx, rpc.Call{Method: "echoes"})
		if err == nil {
			s.CloseSend()
			err = recvError(s.Recv)
		}
		second <- err
	}()
	works(t, b.client)
	if len(second) > 0 {
		t.Fatalf("a stream beyond the limit did not wait: %v", <-second)
	}
	expectError(t, first.Send([]byte("larger")), conn.ErrMessageSize)
	first.CloseSend()
	expectError(t, first.Send(nil), conn.ErrInvalid)
	expectError(t, recvError(first.Recv), io.EOF)
	expectError(t, testbed.Receive(t, second), io.EOF)
	expectFailure(t, recvError(open(ctx, t, b.client, "echo").Recv), rpc.ErrUnknownMethod, didNotRun, "no streams")
}

func TestCancellingCannotPileUpHandlers(t *testing.T) {
	started, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	b := newBed(t, rpc.ServerConfig{MaxCalls: 1, Fallback: rpc.OnGoroutine(func(rpc.Request) {
		started <- struct{}{}
		<-release
	})}, rpc.ClientConfig{})
	for range 4 {
		ctx, cancel := context.WithCancel(context.Background())
		pending := start(ctx, b.client, rpc.Call{Method: "any"})
		testbed.Receive(t, started)
		cancel()
		testbed.Receive(t, pending)
	}
	start(testbed.Context(t), b.client, rpc.Call{Method: "any"})
	// A stream has a lane of its own, and its refusal shows that the call has arrived.
	expectError(t, recvError(open(testbed.Context(t), t, b.client, "echo").Recv), rpc.ErrUnknownMethod)
	select {
	case <-started:
		t.Fatal("a fifth handler runs")
	case release <- struct{}{}:
	}
	testbed.Receive(t, started)
}

func TestPeerThatBreaksAStreamsRulesIsDropped(t *testing.T) {
	b := streamBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	wholeWindow := frame(wire.KindData, 1, make([]byte, mux.InitialWindow))
	for why, frames := range map[string][][]byte{
		"without credit": {unhex(t, openOne), wholeWindow, unhex(t, dataOne)},
		"after the end":  {unhex(t, openOne), unhex(t, endOne), unhex(t, dataOne)},
		"kind 5":         {unhex(t, holdOne), unhex(t, dataOne)},
	} {
		mock := b.mockClient(t, greeting)
		for _, frame := range frames {
			testbed.Must(t, mock.Send(frame))
		}
		fatal := testbed.Receive(t, mock.Messages)
		if wire.Kind(fatal[0]) != wire.KindFatal || !strings.Contains(string(fatal), why) {
			t.Errorf("want %q, and the server said %q", why, fatal)
		}
	}
	for why, frames := range map[string][][]byte{
		"without credit": {wholeWindow, unhex(t, dataOne)},
		"late":           {unhex(t, dataOne), unhex(t, "07 00 0000000000000001 0000")},
		"kind 6":         {unhex(t, endOne)},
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

// Contexts that had ended before anybody asked share one Done channel.
func TestAStreamThatEndsWhileItOpensGetsItsOwnError(t *testing.T) {
	b := streamBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	var all sync.WaitGroup
	for _, cause := range []error{context.Canceled, context.DeadlineExceeded} {
		all.Go(func() {
			for range testbed.Scale(500, 50) {
				s, err := b.client.Open(&endsAtOnce{Context: context.Background(), cause: cause}, rpc.Call{Method: "echoes"})
				if err == nil {
					err = recvError(s.Recv)
				}
				if !errors.Is(err, cause) {
					t.Errorf("got %v; want %v", err, cause)
					return
				}
			}
		})
	}
	all.Wait()
}

// endsAtOnce is a context that ends between the first look at its error and the next.
type endsAtOnce struct {
	context.Context
	cause  error
	looked atomic.Bool
}

var sharedDone = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

func (*endsAtOnce) Done() <-chan struct{} { return sharedDone }

func (c *endsAtOnce) Err() error {
	if !c.looked.Swap(true) {
		return nil
	}
	return c.cause
}

func TestEveryOneOfManyStreamsGetsItsShare(t *testing.T) {
	streams, each := 5000, int64(100)
	if testenv.Race || testenv.InGuest() {
		// Fewer streams have longer turns.
		streams, each = 100, 500
	}
	counts, total, enough := make([]atomic.Int64, streams), new(atomic.Int64), make(chan struct{})
	b := newBed(t, rpc.ServerConfig{MaxCalls: streams, Fallback: rpc.OnGoroutine(func(r rpc.Request) {
		s, count := r.Stream(), &counts[binary.BigEndian.Uint32(r.Body())]
		for recvError(s.Recv) == nil {
			count.Add(1)
			if total.Add(1) == each*int64(streams) {
				close(enough)
			}
		}
	})}, rpc.ClientConfig{})
	ctx, cancel := context.WithCancel(testbed.Context(t))
	defer cancel()
	begin := make(chan struct{})
	for i := range uint32(streams) {
		s, err := b.client.Open(ctx, rpc.Call{Method: "count", Body: binary.BigEndian.AppendUint32(nil, i)})
		testbed.Must(t, err)
		go func() {
			<-begin
			_ = flood(s.Send, 200, new(atomic.Int64))
		}()
	}
	close(begin)
	testbed.Receive(t, enough)
	cancel()
	for i := range counts {
		if 2*counts[i].Load() < each {
			t.Fatalf("stream %d has sent %d messages, and the mean is %d", i, counts[i].Load(), each)
		}
	}
}
