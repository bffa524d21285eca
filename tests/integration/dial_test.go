//go:build linux

package integration

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func every(d time.Duration) func() backoff.BackOff {
	return func() backoff.BackOff { return backoff.NewConstantBackOff(d) }
}

func wantText(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one that says %q", err, part)
		}
	}
}

func TestDialThatGivesUpWrapsTheContextAndTheLastCause(t *testing.T) {
	r := newTraced(t)
	addr := bed.VacantAddr(t, r.Reactor)
	ctx, cancel := context.WithCancel(bed.Context(t))
	result := make(chan error)
	go func() {
		_, err := conn.Dial(ctx, r.Reactor, addr, conn.Config{Backoff: every(time.Millisecond)})
		result <- err
	}()
	bed.Until(t, "three attempts have failed", func() bool { return strings.Count(r.story(), "Wait:Backoff") >= 3 })
	cancel()
	err := bed.Receive(t, result)
	wantIs(t, err, context.Canceled, syscall.ECONNREFUSED)
	failure := wantAs[*conn.DialError](t, err)
	if failure.Attempts < 3 || failure.State != fsm.Connecting || failure.Device == "" {
		t.Errorf("got %+v", failure)
	}
	cm := wantAs[*verbs.CMError](t, err)
	if cm.Event != verbs.EventRejected || cm.Status == 0 {
		t.Errorf("got %+v", cm)
	}
	bed.Idle(t, r.Reactor)
}

func TestRetriesEndWhereTheConfigSays(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	addr := bed.VacantAddr(t, r)
	twice := func() backoff.BackOff { return backoff.WithMaxRetries(&backoff.ZeroBackOff{}, 2) }
	for attempts, cfg := range map[int]conn.Config{1: {NoRetry: true}, 3: {Backoff: twice}} {
		reported := make(chan *conn.DialError, 1)
		cfg.OnDialError = func(_ *conn.Conn, err *conn.DialError) { reported <- err }
		c, err := conn.Start(bed.Context(t), r, addr, cfg)
		bed.Must(t, err)
		receiveErr := bed.Receive(t, reported)
		if receiveErr.Attempts != attempts || receiveErr.Stop != nil {
			t.Errorf("got %+v, want %d attempts", receiveErr, attempts)
		}
		bed.Receive(t, c.Done())
		wantIs(t, c.Err(), syscall.ECONNREFUSED)
		wantIs(t, c.Send(nil), net.ErrClosed)
	}
}

func TestBadInputNamesItsCause(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	ln := bed.Listen(t, r, conn.Config{})
	dial := func(addr string, cfg conn.Config) error {
		_, err := conn.Dial(bed.Context(t), r, addr, cfg)
		return err
	}
	wantIs(t, dial("localhost", conn.Config{}), conn.ErrAddress)
	wantIs(t, dial(ln.Addr().String(), conn.Config{PrivateData: make([]byte, 17)}), verbs.ErrPrivateDataSize)
	wantText(t, dial(ln.Addr().String(), conn.Config{MaxWindow: -1, RetryCount: 8}), "MaxWindow", "RetryCount")
	wantText(t, dial(ln.Addr().String(), conn.Config{Source: "nosuch0"}), "nosuch0", "neither")
	wantText(t, dial(ln.Addr().String(), conn.Config{Source: "::1"}), "IP versions")

	_, err := conn.Listen(r, ln.Addr().String(), conn.Config{})
	wantIs(t, err, syscall.EADDRINUSE)
	wantText(t, err, "another port")
	_, err = conn.Listen(r, "::1:80", conn.Config{})
	wantIs(t, err, conn.ErrAddress)
}

func TestConnectionReportsItsPathAndTerms(t *testing.T) {
	hello, welcome := []byte("sixteen byte tag"), bed.Payload(1, 128)
	p := bed.Connect(t, conn.Config{
		PrivateData: hello, MaxMessageSize: 5000, ReadDepth: 4, Source: testenv.Addr().String(),
		TypeOfService: 0x20, ACKTimeout: 500 * time.Millisecond, RetryCount: 3,
	}, conn.Config{PrivateData: welcome})
	client, server := p.Client.Info(), p.Server.Info()
	if string(server.PeerData) != string(hello) || string(client.PeerData) != string(welcome) {
		t.Errorf("private data: %q and %q", server.PeerData, client.PeerData)
	}
	if client.Remote != p.Listener.Addr() || client.Local != server.Remote {
		t.Errorf("addresses: client %+v, server %+v", client, server)
	}
	for _, info := range []conn.Info{client, server} {
		if info.Device == "" || info.Port != 1 || info.Transport == "" || info.MTU < 256 || info.MaxMessageSize != 5000 || info.ReadDepth != 4 {
			t.Errorf("got %+v", info)
		}
	}
	route, err := conn.FindRoute(bed.Context(t), p.Client.Reactor(), p.Listener.Addr().String(), conn.Config{})
	bed.Must(t, err)
	if route.Device != client.Device || route.Source != client.Local.Addr() || route.Destination != client.Remote || route.MTU == 0 {
		t.Errorf("the route is %+v, and the connection %+v", route, client)
	}
	p.Finish(t)
}

func TestDialFromANamedInterface(t *testing.T) {
	name := "lo"
	if testenv.InGuest() {
		name = testenv.Netdev()
	}
	bed.Connect(t, conn.Config{Source: name}, conn.Config{}).Finish(t)
}

func TestReconnectKeepsTheHandleAndReplaysNothing(t *testing.T) {
	testenv.CheckLeaks(t)
	p := bed.Connect(t, conn.Config{Reconnect: true, Backoff: every(time.Millisecond)}, conn.Config{})
	bed.Receive(t, p.Client.Opened)
	for round, end := range []func(*conn.Conn){(*conn.Conn).Abort, func(c *conn.Conn) { _ = c.Close() }} {
		message := fmt.Append(nil, "round ", round)
		bed.Must(t, p.Client.Send(message))
		p.Server.Expect(t, message)
		end(p.Server.Conn)
		err := bed.Receive(t, p.Client.Closed)
		if (err == nil) != (round == 1) {
			t.Errorf("round %d ended with %v", round, err)
		}
		_ = bed.Receive(t, p.Server.Closed)
		c := bed.Receive(t, p.Client.Opened)
		if c != p.Client.Conn {
			t.Fatal("the reconnection has another handle")
		}
		p.Server.Conn = bed.Receive(t, p.Server.Opened)
	}
	p.Finish(t)
	bed.Receive(t, p.Client.Done())
	n := len(p.Server.Messages)
	if n != 0 {
		t.Errorf("%d messages were replayed", n)
	}
}

func TestSendBetweenConnectionsIsRefused(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	c, err := conn.Start(bed.Context(t), r, bed.VacantAddr(t, r), conn.Config{Reconnect: true})
	bed.Must(t, err)
	wantIs(t, c.Send(nil), conn.ErrNotConnected)
	bed.Must(t, c.Close())
	wantIs(t, c.Send(nil), net.ErrClosed)
	bed.Receive(t, c.Done())
}

// countedBackoff is a schedule that counts the failures reported to it.
type countedBackoff struct {
	failures *atomic.Int32
	delay    time.Duration
}

func (m countedBackoff) Reset() {}
func (m countedBackoff) NextBackOff() time.Duration {
	m.failures.Add(1)
	return m.delay
}

func TestDialsToADownServerShareOneProbe(t *testing.T) {
	testenv.CheckLeaks(t)
	dials, probes := 100, 5
	client, server := newTraced(t), bed.Reactor(t, reactor.Config{})
	addr := bed.VacantAddr(t, server)
	attempts := func() int { return strings.Count(client.story(), "Dial:ResolvingAddr") }

	var firstFailures, lastFailures atomic.Int32
	cfg := conn.Config{}
	events := bed.Record(&cfg)
	start := func(ctx context.Context, failures *atomic.Int32) *conn.Conn {
		cfg.Backoff = func() backoff.BackOff { return countedBackoff{failures, 20 * time.Millisecond} }
		c, err := conn.Start(ctx, client.Reactor, addr, cfg)
		bed.Must(t, err)
		return c
	}
	firstCtx, cancelFirst := context.WithCancel(bed.Context(t))
	defer cancelFirst()
	first := start(firstCtx, &firstFailures)
	bed.Until(t, "the server is known to be down", func() bool { return firstFailures.Load() > 0 })
	for range dials - 2 {
		start(context.Background(), new(atomic.Int32))
	}
	start(context.Background(), &lastFailures)
	bed.Until(t, "the last dial has been told of several probes", func() bool { return int(lastFailures.Load()) >= probes })
	made, intervals := attempts(), int(firstFailures.Load())
	if made > intervals+1 {
		t.Errorf("%d dials made %d attempts in %d intervals", dials, made, intervals)
	}

	cancelFirst()
	bed.Receive(t, first.Done())
	before := lastFailures.Load()
	bed.Until(t, "another dial has taken over the probe", func() bool { return lastFailures.Load() > before+1 })
	_, err := conn.Listen(server, addr, conn.Config{})
	bed.Must(t, err)
	for range dials - 1 {
		bed.Receive(t, events.Opened)
	}
	if !errors.Is(first.Err(), context.Canceled) {
		t.Errorf("the cancelled dial ended with %v", first.Err())
	}
}
