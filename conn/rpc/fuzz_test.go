//go:build linux

package rpc_test

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// FuzzServer sends three frames to a server that has another client.
func FuzzServer(f *testing.F) {
	const (
		echoTwo = "01 00 0000000000000002 04 6563686f 6869"
		work    = "01 05 0000000000000003 0000000000000001 aa0000000000000000000000000000ab cc000000000000cd 01 0003 613d62 04 776f726b"
		fill    = "01 02 0000000000000004 00 0000000000000000 0000000000000200 00000000 00 0000000000000000 0000000000000002 00000000 04 66696c6c"
		pull    = "01 02 0000000000000001 00 0000000000000000 0000000000000000 00000000 00 0000000000000000 0000000000000002 00000000 04 70756c6c"
		bulk    = "0b 00 0000000000000001 0000000000000000 6869"
		begun   = "81 00 0000000000000006 00000007 04 6563"
		more    = "20 00 0000000000000006 686f 6869"
		cancel  = "02 01 0000000000000001"
		header  = "01 10 0000000000000005 0006 0001 6b 0001 76 04 6563686f"
	)
	for _, seed := range [][3]string{{holdOne, cancel, echoTwo}, {work, holdOne, holdOne}, {fill, cancel, ready}, {openOne, dataOne, endOne}, {openOne, creditOne, header}, {pull, bulk, bulk}, {begun, more, more}} {
		f.Add(unhex(f, seed[0]), unhex(f, seed[1]), unhex(f, seed[2]))
	}
	logged, source, closed := &logLines{}, register(f, make([]byte, 64), 0), make(chan error, 1)
	sink := register(f, make([]byte, 2), conn.LocalWrite)
	b := newBedOn(f, reactor.Config{Logger: logged.errors()}, rpc.ServerConfig{
		MaxRequestSize: 100, Conn: conn.Config{OnClose: func(_ *conn.Conn, err error) { closed <- err }},
		Methods: map[string]rpc.Handler{
			"work": rpc.OnWorker(func(r rpc.Request) {
				_ = r.Context()
				echo(r)
			}),
			"stream": rpc.OnGoroutine(echoStream),
			"pull":   rpc.OnGoroutine(func(r rpc.Request) { _ = r.Fail(r.Pull(0, sink.All())) }),
			"fill":   rpc.OnLoop(func(r rpc.Request) { _ = r.Respond(rpc.Response{Write: []conn.Slice{source.All()}}) }),
		},
	}, rpc.ClientConfig{})
	bystander := works(f, b.client).Conn

	f.Fuzz(func(t *testing.T, first, second, third []byte) {
		mock := b.mockClient(t, greeting)
		sendAndClose(mock, first, second, third)
		_ = testbed.Receive(t, closed)
		for len(b.held) > 0 {
			testbed.Receive(t, (<-b.held).Context().Done())
		}
		b.expectUnharmed(t, bystander, logged)
	})
}

// FuzzClient sends three frames to a client that has three calls in flight: the
// first has a buffer, and the last is a stream.
func FuzzClient(f *testing.F) {
	const (
		written = "09 00 0000000000000001 0000000000000040"
		bulk    = "0b 00 0000000000000001 0000000000000000 6869"
		begun   = "83 00 0000000000000001 00000003 6f"
		more    = "20 00 0000000000000001 6f6b"
		reply   = "03 00 0000000000000002 6f6b"
		failure = "04 01 0000000000000002 00000194 6e6f"
		refusal = "04 82 0000000000000001 00000000"
		goAway  = "11 00 0000000000000000"
		fatal   = "12 00 0000000000000000 6e6f"
		data    = "05 00 0000000000000003 6869"
		credit  = "21 00 0000000000000003 0000000000000001"
		header  = "07 00 0000000000000003 0006 0001 6b 0001 76"
		trailer = "08 00 0000000000000002 0000"
	)
	for _, seed := range [][3]string{{written, written, reply}, {goAway, refusal, failure}, {reply, fatal, ready}, {header, data, credit}, {trailer, data, header}, {bulk, begun, more}} {
		f.Add(unhex(f, seed[0]), unhex(f, seed[1]), unhex(f, seed[2]))
	}
	logged := &logLines{}
	b := newBedOn(f, reactor.Config{Logger: logged.errors()}, rpc.ServerConfig{}, rpc.ClientConfig{})
	bystander, buffer := works(f, b.client).Conn, b.sink(f, 64).All()
	host, inputs := testenv.Addr(), 0

	f.Fuzz(func(t *testing.T, first, second, third []byte) {
		// Each input leaves a port in TIME_WAIT, and one address has too few.
		inputs++
		if host.IsLoopback() {
			host = netip.AddrFrom4([4]byte{127, 0, 1, byte(inputs)})
		}
		mock, c := b.mockServerAt(t, host, greeting, rpc.ClientConfig{})
		lending := called(testbed.Context(t), t, mock, c, buffer)
		plain := doAside(testbed.Context(t), c, rpc.Call{Method: "hold"})
		testbed.Receive(t, mock.Messages)
		stream := open(testbed.Context(t), t, c, "hold")
		testbed.Receive(t, mock.Messages)
		sendAndClose(mock, first, second, third)
		for err := error(nil); err == nil; {
			_, err = stream.Recv()
		}
		for room, pending := range map[int]<-chan result{buffer.Len(): lending, 0: plain} {
			got := testbed.Receive(t, pending)
			_, typed := errors.AsType[*rpc.CallError](got.err)
			if typed != (got.err != nil) || got.Written < 0 || got.Written > room {
				t.Fatalf("a call with a buffer of %d got %d bytes, %v", room, got.Written, got.err)
			}
		}
		_ = testbed.Receive(t, mock.Closed)
		b.expectUnharmed(t, bystander, logged)
	})
}

func sendAndClose(mock testbed.End, frames ...[]byte) {
	for _, frame := range frames {
		// An earlier frame may have ended the connection.
		_ = mock.Send(frame)
	}
	_ = mock.Close()
}

// expectUnharmed reads the log because the loop survives a panic.
func (b *bed) expectUnharmed(t *testing.T, bystander *conn.Conn, logged *logLines) {
	t.Helper()
	if works(t, b.client).Conn != bystander {
		t.Fatal("another client lost its connection")
	}
	if logged.has("panic") {
		t.Fatalf("%s", logged.text)
	}
}
