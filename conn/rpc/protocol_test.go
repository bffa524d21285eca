//go:build linux

package rpc_test

import (
	"context"
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

// The frames here are spelled out, so that they do not follow the encoder.
const (
	greeting = "rpc\x03"
	ready    = "10 00 0000000000400000 0000000000001000"
	holdOne  = "01 00 0000000000000001 04 686f6c64"
)

func frame(kind wire.Kind, id uint64, body []byte) []byte {
	return append(wire.Header{Kind: kind, ID: id}.Append(nil), body...)
}

func callFrame(id uint64, method string) []byte {
	head, _ := new(wire.Call).Append(nil, method)
	return frame(wire.KindCall, id, head)
}

// newMock records the messages of calls. It leaves out the multiplexer's own frames, and
// answers none of them, so that little more is sent to it.
func newMock(cfg *conn.Config) testbed.End {
	mock := testbed.End{Recorder: testbed.Record(cfg)}
	record := cfg.OnMessage
	cfg.OnMessage = func(c *conn.Conn, m conn.Message) {
		kind := wire.Kind(m.Bytes()[0])
		if kind < wire.KindCredit || kind > wire.KindPong {
			record(c, m)
		}
	}
	return mock
}

func unhex(t testing.TB, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	testbed.Must(t, err)
	return b
}

// mockClient connects to the bed's server, and sends what the test makes up.
func (b *bed) mockClient(t testing.TB, hello string) testbed.End {
	t.Helper()
	cfg := conn.Config{PrivateData: []byte(hello)}
	mock := newMock(&cfg)
	var err error
	mock.Conn, err = conn.Dial(testbed.Context(t), b.clientSide, b.server.Addr().String(), cfg)
	testbed.Must(t, err)
	t.Cleanup(mock.Abort)
	testbed.Receive(t, mock.Messages)
	return mock
}

// mockServer starts a client on the bed's reactor, whose server is the test.
func (b *bed) mockServer(t testing.TB, client rpc.ClientConfig) (testbed.End, *rpc.Client) {
	t.Helper()
	return b.mockServerAt(t, testenv.Addr(), greeting, client)
}

func (b *bed) mockServerAt(t testing.TB, host netip.Addr, welcome string, client rpc.ClientConfig) (testbed.End, *rpc.Client) {
	t.Helper()
	cfg := conn.Config{PrivateData: []byte(welcome)}
	mock := newMock(&cfg)
	ln, err := conn.Listen(b.serverSide, netip.AddrPortFrom(host, 0).String(), cfg)
	testbed.Must(t, err)
	c, err := rpc.Start(b.clientSide, ln.Addr().String(), client)
	testbed.Must(t, err)
	closeAfter(t, c)
	mock.Conn = testbed.Receive(t, mock.Opened)
	t.Cleanup(mock.Abort)
	testbed.Must(t, ln.Close())
	return mock, c
}

// called makes a mock server ready, and has it receive a call with the id 1.
func called(ctx context.Context, t testing.TB, mock testbed.End, c *rpc.Client, buffer conn.Slice) <-chan result {
	t.Helper()
	testbed.Must(t, mock.Send(unhex(t, ready)))
	pending := start(ctx, c, rpc.Call{Method: "hold", Buffer: buffer, WaitForReady: true})
	testbed.Receive(t, mock.Messages)
	return pending
}

func TestAnOlderPeerIsToldBothVersions(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	_, err := conn.Dial(testbed.Context(t), b.clientSide, b.server.Addr().String(), conn.Config{PrivateData: []byte("rpc\x02")})
	rejected, _ := errors.AsType[*conn.RejectedError](err)
	expectError(t, err, rejected, "client speaks version 2", "version 3")

	ln := testbed.Listen(t, b.serverSide, conn.Config{PrivateData: []byte("rpc\x01\x02")})
	defer ln.Close()
	_, err = rpc.Dial(testbed.Context(t), b.clientSide, ln.Addr().String(), rpc.ClientConfig{})
	expectError(t, err, conn.ErrProtocol, "server speaks version 2", "version 3")
}

func TestMalformedFrameEndsOnlyThatClient(t *testing.T) {
	closed := make(chan error, 16)
	b := newBed(t, rpc.ServerConfig{Conn: conn.Config{OnClose: func(_ *conn.Conn, err error) { closed <- err }}}, rpc.ClientConfig{})
	bystander := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
	waiting := testbed.Receive(t, b.held)
	for frame, why := range map[string]string{
		"":                             "cut short",
		"01 00 0000000000000002 05 61": "cut short",
		"01 00 0000000000000002 00":    "no method",
		"01 80 0000000000000002 01 61": "unknown flags",
		holdOne:                        "two calls have the id 1",
		"03 00 0000000000000001":       "kind 3",
		"63 00 0000000000000001":       "kind 99",
		"01 01 0000000000000002 ffffffffffffffff 01 61": "timeout",
		"81 00 0000000000000002 00000001 61":            "marked as split",
		"20 00 0000000000000001 61":                     "past the end",
		"13 00 0000000000000000 0000":                   "kind 19",
		"0b 00 0000000000000001 0000000000000000":       "kind 11",
		"22 00 0000000000000001":                        "out of range",
		"25 00 0000000000000009":                        "answers no Ping",
	} {
		mock := b.mockClient(t, greeting)
		testbed.Must(t, errors.Join(mock.Send(unhex(t, holdOne)), mock.Send(unhex(t, frame))))
		fatal := testbed.Receive(t, mock.Messages)
		if wire.Kind(fatal[0]) != wire.KindFatal || !strings.Contains(string(fatal), why) {
			t.Fatalf("%s was answered with %q", frame, fatal)
		}
		expectError(t, testbed.Receive(t, closed), conn.ErrProtocol, why)
		expectError(t, context.Cause(testbed.Receive(t, b.held).Context()), conn.ErrProtocol)
	}
	testbed.Must(t, waiting.Reply([]byte("unharmed")))
	expectReply(t, bystander, []byte("unharmed"))
}

func TestMalformedFrameEndsOnlyThatServer(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	bystander := start(testbed.Context(t), b.client, rpc.Call{Method: "hold"})
	for frame, why := range map[string]string{
		"03":                                      "cut short",
		"04 01 0000000000000001 00":               "cut short",
		"05 00 0000000000000001":                  "kind 5",
		"87 00 0000000000000001 7fffffff":         "2147483647 bytes",
		ready:                                     "once",
		"01 00 0000000000000002 01 61":            "kind 1",
		"12 00 0000000000000000 1b0a":             `saying "\x1b\n"`,
		"09 00 0000000000000001 0000000000000001": "kind 9",
	} {
		mock, c := b.mockServer(t, rpc.ClientConfig{})
		pending := called(testbed.Context(t), t, mock, c, conn.Slice{})
		testbed.Must(t, mock.Send(unhex(t, frame)))
		expectFailure(t, testbed.Receive(t, pending).err, conn.ErrProtocol, mayHaveRun, why)
		_ = testbed.Receive(t, mock.Closed)
		testbed.Must(t, c.Close())
	}
	testbed.Must(t, testbed.Receive(t, b.held).Reply([]byte("unharmed")))
	expectReply(t, bystander, []byte("unharmed"))
}

// Our own client refuses such a request before it is sent.
func TestServerRefusesAnOversizedRequest(t *testing.T) {
	mock := newBed(t, rpc.ServerConfig{MaxRequestSize: 2}, rpc.ClientConfig{}).mockClient(t, greeting)
	testbed.Must(t, mock.Send(unhex(t, "01 00 0000000000000001 04 6563686f 616263")))
	mock.Expect(t, append(unhex(t, "04 81 0000000000000001 00000000"), "the request has 3 bytes or more, and the server's MaxRequestSize is 2"...))
	testbed.Must(t, mock.Send(unhex(t, "01 00 0000000000000001 04 6563686f 6162")))
	mock.Expect(t, unhex(t, "03 00 0000000000000001 6162"))
}

func TestUnknownStatusStillTellsWhetherTheCallRan(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	for status, ran := range map[string]bool{"7f": mayHaveRun, "ff": didNotRun} {
		mock, c := b.mockServer(t, rpc.ClientConfig{})
		pending := called(testbed.Context(t), t, mock, c, conn.Slice{})
		testbed.Must(t, mock.Send(unhex(t, "04"+status+"0000000000000001 00000000")))
		err := testbed.Receive(t, pending).err
		expectFailure(t, err, err, ran, "unknown status")
	}
}

func TestServerThatKeepsACancelledBufferIsDropped(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	stall := time.Duration(testbed.Scale(500, 2000)) * time.Millisecond
	if !b.hasWindows(t) {
		t.Skip("without a window the server has no key to keep")
	}
	mock, c := b.mockServer(t, rpc.ClientConfig{Conn: conn.Config{StallTimeout: stall}})
	ctx, cancel := context.WithCancel(context.Background())
	pending := called(ctx, t, mock, c, b.sink(t, 100).All())
	cancel()
	mock.Expect(t, unhex(t, "02 00 0000000000000001"))
	testbed.Receive(t, expectInFlight(t, testbed.Receive(t, pending).err).Done)
	_ = testbed.Receive(t, mock.Closed)
	expectError(t, c.WaitReady(ctx), rpc.ErrNotReady, "kept a cancelled call's memory")
}

func TestAServerCannotReachBeyondACallsMemory(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	for frame, why := range map[string]string{
		"09 00 0000000000000001 0000000000000005":                  "more than its call's buffer",
		"0b 00 0000000000000001 0000000000000003 6869":             "more than its call's buffer",
		"0b 00 0000000000000001 ffffffffffffffff 6869":             "more than its call's buffer",
		"0a 00 0000000000000001 0000000000000000 0000000000000001": "outside its call's source",
		"0a 00 0000000000000001 ffffffffffffffff ffffffffffffffff": "outside its call's source",
	} {
		mock, c := b.mockServer(t, rpc.ClientConfig{})
		sink := b.sink(t, 8)
		pending := called(testbed.Context(t), t, mock, c, sink.Slice(0, 4))
		testbed.Must(t, mock.Send(unhex(t, frame)))
		expectFailure(t, testbed.Receive(t, pending).err, conn.ErrProtocol, mayHaveRun, why)
		if string(sink.Bytes()) != string(make([]byte, 8)) {
			t.Errorf("%s left %q", frame, sink.Bytes())
		}
		testbed.Must(t, c.Close())
	}
}

func TestAClientThatStallsInTheReserveLosesItsCall(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const size = 1 << 20
	b := newBed(t, rpc.ServerConfig{MaxRequestSize: size, MaxHeld: 4 * size, Conn: conn.Config{StallTimeout: 500 * time.Millisecond}}, rpc.ClientConfig{})
	mock := b.mockClient(t, greeting)
	for id := range uint64(6) {
		testbed.Must(t, mock.Send(append(wire.Header{Kind: wire.KindCall, ID: id}.AppendSplit(nil, size), make([]byte, 200_000)...)))
	}
	h, text, _, err := wire.Parse(testbed.Receive(t, mock.Messages))
	if err != nil || h.Kind != wire.KindFailure || !strings.Contains(string(text), "MaxHeld") {
		t.Fatalf("got %+v with %q, %v", h, text, err)
	}
	large := testbed.Payload(1, size)
	expectReply(t, start(testbed.Context(t), b.client, rpc.Call{Method: "echo", Body: large}), large)
}

// The mock confirms nothing, so nothing that waits for a turn would reach it.
func TestRefusalsDoNotPileUp(t *testing.T) {
	const calls = 20_000
	mock := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{}).mockClient(t, greeting)
	for id := range uint64(calls) {
		testbed.Must(t, mock.Send(callFrame(id, "missing")))
	}
	for id := range uint64(calls) {
		mock.Expect(t, append(wire.Header{Kind: wire.KindFailure, Flags: uint8(wire.UnknownMethod), ID: id}.Append(nil), 0, 0, 0, 0))
	}
}
