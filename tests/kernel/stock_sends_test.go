//go:build linux && rdmavm

package kernel

import (
	"bytes"
	"errors"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// These programs check nothing that they receive, so our side does: the number,
// length and bytes of their messages, and that ours complete.

// rawSide has receives that start full of 0xff, so that a message of zeros must
// really have been placed.
func rawSide(t *testing.T, receives, size int) (conn.Config, *bed.Recorder) {
	room := size + 1
	cfg := conn.Config{HandshakeTimeout: testenv.Patience, Raw: &conn.RawConfig{Scatter: func(*conn.Conn) (lists [][]conn.Slice) {
		region, err := conn.Register(bytes.Repeat([]byte{0xff}, receives*room), conn.LocalWrite)
		if err != nil {
			t.Error(err)
			return nil
		}
		t.Cleanup(func() { _ = region.Close() })
		for i := range receives {
			lists = append(lists, []conn.Slice{region.Slice(i*room, room)})
		}
		return lists
	}}}
	return cfg, bed.Record(&cfg)
}

// wantEnded waits for connections to end by a disconnect, with no message to spare.
func wantEnded(t *testing.T, events *bed.Recorder, conns int) {
	t.Helper()
	for range conns {
		// A peer that disconnects at once can overtake the completion of our last Send.
		err := bed.Receive(t, events.Closed)
		if err != nil && !errors.Is(err, conn.ErrPeerDisconnected) {
			t.Error(err)
		}
	}
	extra := len(events.Messages)
	if extra > 0 {
		t.Errorf("%d messages too many", extra)
	}
}

var greeting = make([]byte, 16)

func TestStockRdmaClient(t *testing.T) {
	pairings(t, func(t *testing.T, p verbs.Provider) {
		cfg, events := rawSide(t, 2, len(greeting))
		ln := bed.Listen(t, bed.Reactor(t, reactor.Config{Provider: p}), cfg)
		client := stock(t, "rdma_client -s %s -p %d", host, ln.Addr().Port()).Start()
		c := bed.Receive(t, events.Opened)
		events.Expect(t, greeting)
		if client.Exited() {
			t.Error("the client did not wait for our answer")
		}
		bed.Must(t, c.Send(greeting))
		// We never disconnect, so nothing but the answer can end the client's wait.
		process.Contains(t, client.Succeeds(), "rdma_client: end 0")
		wantEnded(t, events, 1)
	})
}

func TestStockRdmaServer(t *testing.T) {
	pairings(t, func(t *testing.T, p verbs.Provider) {
		server, port := stockServer(t, "rdma_server -s %s -p %d")
		cfg, events := rawSide(t, 2, len(greeting))
		c, err := conn.Dial(bed.Context(t), bed.Reactor(t, reactor.Config{Provider: p}), testenv.HostPort(port), cfg)
		bed.Must(t, err)
		bed.Must(t, c.Send(greeting))
		events.Expect(t, greeting)
		process.Contains(t, server.Succeeds(), "rdma_server: end 0")
		wantEnded(t, events, 1)
	})
}

// The size is beyond glibc's thread cache, whose memory is not filled.
const matoseConns, matoseMessages, matoseSize = 3, 10, 2000

var matoseMessage = bytes.Repeat([]byte{mallocFill}, matoseSize)

func sendBurst(t *testing.T, conns []*conn.Conn) {
	t.Helper()
	for _, c := range conns {
		for range matoseMessages {
			bed.Must(t, c.Send(matoseMessage))
		}
	}
}

func expectBurst(t *testing.T, events *bed.Recorder, conns []*conn.Conn) {
	t.Helper()
	for range matoseConns * matoseMessages {
		events.Expect(t, matoseMessage)
	}
	for i, c := range conns {
		// The counters follow at the end of the loop's turn.
		bed.Until(t, "the counters have the burst", func() bool { return c.Stats().MessagesReceived >= matoseMessages })
		got := c.Stats().MessagesReceived
		if got != matoseMessages {
			t.Errorf("connection %d got %d messages", i, got)
		}
	}
}

func TestStockUcmatoseClient(t *testing.T) {
	pairings(t, func(t *testing.T, p verbs.Provider) {
		cfg, events := rawSide(t, matoseMessages+1, matoseSize)
		ln := bed.Listen(t, bed.Reactor(t, reactor.Config{Provider: p}), cfg)
		client := stock(t, "ucmatose -s %s -p %d -c %d -C %d -S %d", host, ln.Addr().Port(), matoseConns, matoseMessages, matoseSize).Start()
		var conns []*conn.Conn
		for range matoseConns {
			conns = append(conns, bed.Receive(t, events.Opened))
		}
		// The client answers only when it has the whole burst on every connection.
		sendBurst(t, conns)
		expectBurst(t, events, conns)
		for _, c := range conns {
			bed.Must(t, c.Flush(bed.Context(t)))
			bed.Must(t, c.Close())
		}
		process.Contains(t, client.Succeeds(), "data transfers complete", "return status 0")
		wantEnded(t, events, matoseConns)
	})
}

func TestStockUcmatoseServer(t *testing.T) {
	pairings(t, func(t *testing.T, p verbs.Provider) {
		server, port := stockServer(t, "ucmatose -b %s -p %d -c %d -C %d -S %d", matoseConns, matoseMessages, matoseSize)
		cfg, events := rawSide(t, matoseMessages+1, matoseSize)
		r := bed.Reactor(t, reactor.Config{Provider: p})
		var conns []*conn.Conn
		for range matoseConns {
			c, err := conn.Dial(bed.Context(t), r, testenv.HostPort(port), cfg)
			bed.Must(t, err)
			conns = append(conns, c)
		}
		expectBurst(t, events, conns)
		// The server disconnects only when it has the whole burst on every connection.
		sendBurst(t, conns)
		wantEnded(t, events, matoseConns)
		process.Contains(t, server.Succeeds(), "data transfers complete", "return status 0")
	})
}
