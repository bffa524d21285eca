//go:build linux

package conn_test

import (
	"errors"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func termsOf(version uint8, racing bool) wire.Terms {
	return wire.Terms{
		Version: version, Racing: racing, FrameSize: 4096, MaxMessage: 1 << 20, Credits: rogueCredits,
		Trace: trace.SpanContext{}.WithSpanID(trace.SpanID{7}),
	}
}

func sayHello(t *testing.T, r *reactor.Reactor, ln *conn.Listener, hello []byte) (*conn.Conn, error) {
	return conn.Dial(bed.Context(t), r, ln.Addr().String(), conn.Config{Raw: &conn.RawConfig{}, PrivateData: hello, NoRetry: true})
}

func TestAWelcomeAgreesToNoMoreThanItKnowsAndWasOffered(t *testing.T) {
	const versionAt, flagsAt, reads, racing, unknown = 2, 4, 1, 4, 0x20
	r := bed.Reactor(t, reactor.Config{})
	ln := bed.Listen(t, r, conn.Config{})
	for offered, want := range map[uint8][2]byte{1: {1, 0}, 2: {2, racing}, 9: {2, racing}} {
		terms := termsOf(offered, true)
		terms.Data = []byte{offered}
		hello := terms.Hello()
		hello[flagsAt] |= unknown
		c, err := sayHello(t, r, ln, hello)
		bed.Must(t, err)
		welcome := c.Info().PeerData
		if [2]byte{welcome[versionAt], welcome[flagsAt] &^ reads} != want {
			t.Errorf("version %d got the welcome %x", offered, welcome)
		}
	}
}

func TestTheFirstFrameCommitsOneAttemptOfARace(t *testing.T) {
	const mostAttempts = 8
	r, asked := bed.Reactor(t, reactor.Config{}), make(chan struct{}, 2*mostAttempts)
	cfg := conn.Config{MaxConns: 1, HandshakeTimeout: time.Hour, OnRequest: func(r *conn.Request) {
		asked <- struct{}{}
		_ = r.Accept(nil)
	}}
	server := bed.Record(&cfg)
	ln, hello := bed.Listen(t, bed.Reactor(t, reactor.Config{}), cfg), termsOf(wire.Version2, true)
	wantRefusal := func(hello wire.Terms, want wire.Cause) {
		t.Helper()
		_, err := sayHello(t, r, ln, hello.Hello())
		rejected, ok := errors.AsType[*conn.RejectedError](err)
		if !ok {
			t.Fatalf("got %v", err)
		}
		refusal, err := wire.ParseRefusal([]byte(rejected.Reason))
		if err != nil || refusal.Cause != want {
			t.Errorf("got %+v, %v", refusal, err)
		}
	}
	var attempts []*conn.Conn
	for n := range mostAttempts {
		c, err := sayHello(t, r, ln, hello.Hello())
		bed.Must(t, err)
		attempts = append(attempts, c)
		if n == 0 {
			other := hello
			other.Data = []byte("another dial")
			wantRefusal(other, wire.Full)
		}
	}
	wantRefusal(hello, wire.Full)
	if len(server.Opened) != 0 {
		t.Fatal("a connection opened without a frame")
	}
	// A dialler that commits to two still gets one.
	for _, c := range attempts[3:5] {
		_ = c.Send(frame(wire.Header{Kind: wire.Update, Limit: rogueCredits}, []byte("of a later feature")))
	}
	winner := bed.Receive(t, server.Opened).Info().Remote
	if winner != attempts[3].Info().Local && winner != attempts[4].Info().Local {
		t.Errorf("%v won without a frame", winner)
	}
	for _, c := range attempts {
		if c.Info().Local != winner {
			bed.Receive(t, c.Done())
		}
	}
	wantRefusal(hello, wire.Superseded)
	if len(asked) != 1 || len(server.Opened)+len(server.Closed) != 0 {
		t.Errorf("OnRequest ran %d times, OnOpen %d and OnClose %d", len(asked), 1+len(server.Opened), len(server.Closed))
	}
}
