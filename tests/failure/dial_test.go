//go:build linux

package failure

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// silentPeer takes requests and never answers, until it is closed.
func silentPeer(t *testing.T, transport verbs.Transport) (addr string, hangUp func()) {
	if transport != verbs.IWARP {
		s := plainSide(t)
		ln := bed.Listen(t, s.Reactor, conn.Config{OnRequest: func(*conn.Request) {}, HandshakeTimeout: time.Hour})
		return ln.Addr().String(), func() { _ = ln.Close() }
	}
	// The kernel completes the TCP handshake for a listener that accepts nothing.
	ln, err := net.Listen("tcp", testenv.HostPort(0))
	bed.Must(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln.Addr().String(), func() { _ = ln.Close() }
}

func TestDialsOfASilentPeerHoldUpNoOtherConnection(t *testing.T) {
	testenv.CheckLeaks(t)
	var connects atomic.Int32
	client := plainSide(t)
	p := connect(t, client, plainSide(t), conn.Config{}, echo)
	addr, hangUp := silentPeer(t, p.Client.Info().Transport)
	client.faults.SetScript(faulttest.Script{Call: func(_ *faulttest.Stack, name string, _ verbs.ID) error {
		if name == "Connect" {
			connects.Add(1)
		}
		return nil
	}})

	dials := bed.Scale(100, 10)
	ctx, cancel := context.WithCancel(bed.Context(t))
	defer cancel()
	results := make(chan error, dials)
	for range dials {
		go func() {
			_, err := conn.Dial(ctx, client.Reactor, addr, conn.Config{HandshakeTimeout: time.Hour})
			results <- err
		}()
	}
	bed.Until(t, "every request is out", func() bool {
		stillEchoes(t, p.Client)
		return int(connects.Load()) >= dials
	})
	cancel()
	for range dials {
		stillEchoes(t, p.Client)
		err, _ := errors.AsType[*conn.DialError](bed.Receive(t, results))
		if err == nil || !errors.Is(err, context.Canceled) || err.State != fsm.Connecting {
			t.Fatalf("got %v", err)
		}
	}
	// A driver may still be waiting for the peer, which must delay no other teardown.
	other := dial(t, client, p.Listener.Addr().String(), conn.Config{})
	bed.Must(t, other.Close())
	bed.Must(t, bed.Receive(t, other.Closed))
	bed.Must(t, bed.Receive(t, p.Server.Closed))
	hangUp()
	p.Finish(t)
	client.idle(t, 0)
}

// stepping is a BackOff that grows by a millisecond, and reports each delay.
type stepping struct {
	last   time.Duration
	delays chan time.Duration
}

func (s *stepping) Reset() { s.last = 0 }

func (s *stepping) NextBackOff() time.Duration {
	s.last += time.Millisecond
	select {
	case s.delays <- s.last:
	default:
	}
	return s.last
}

func TestBackoffGrowsWhileConnectionsFailTheirFirstMessage(t *testing.T) {
	const rounds = 8
	ln := bed.Listen(t, plainSide(t).Reactor, conn.Config{OnMessage: func(c *conn.Conn, _ conn.Message) { c.Abort() }})
	for name, healthyAfter := range map[string]time.Duration{"never healthy": time.Hour, "healthy at once": time.Nanosecond} {
		delays := make(chan time.Duration, rounds)
		cfg := conn.Config{
			Reconnect: true, HealthyAfter: healthyAfter,
			Backoff: func() backoff.BackOff { return &stepping{delays: delays} },
			OnOpen:  func(c *conn.Conn) { _ = c.Send([]byte("first")) },
		}
		connections := countOpens(t, &cfg)
		end := dial(t, plainSide(t), ln.Addr().String(), cfg)
		for round := range time.Duration(rounds) {
			want := time.Millisecond
			if healthyAfter == time.Hour {
				want += round * time.Millisecond
			}
			got := bed.Receive(t, delays)
			if got != want {
				t.Fatalf("%s: delay %d is %v, want %v", name, round+1, got, want)
			}
		}
		opens := connections.opens.Load()
		if opens < rounds {
			t.Errorf("%s: only %d dials succeeded", name, opens)
		}
		end.Abort()
	}
}

func TestStaleConnectionRejectIsRetriedWithAFreshID(t *testing.T) {
	retriedWithAFreshID(t, verbs.Event{Kind: verbs.EventRejected, Status: verbs.RejectStale, PrivateData: make([]byte, 148)})
}

// The connection manager can pick a port that TCP still holds for siw.
func TestClashOfSourcePortsIsRetriedWithAFreshID(t *testing.T) {
	retriedWithAFreshID(t, verbs.Event{Kind: verbs.EventConnectError, Status: -int(syscall.EADDRNOTAVAIL)})
}

func retriedWithAFreshID(t *testing.T, failure verbs.Event) {
	t.Helper()
	const failures = 2
	tried := map[verbs.ID]int{}
	client := newSide(t, faulttest.Script{Event: func(_ *faulttest.Stack, ev *verbs.Event) faulttest.Action {
		if ev.Kind == verbs.EventEstablished {
			tried[ev.ID]++
			if len(tried) <= failures {
				failure.ID = ev.ID
				*ev = failure
			}
		}
		return faulttest.Pass
	}})
	ln := bed.Listen(t, plainSide(t).Reactor, echo)
	stillEchoes(t, dial(t, client, ln.Addr().String(), conn.Config{}))
	client.do(t, func(*faulttest.Stack) {
		live := client.faults.Live()
		if len(tried) != failures+1 || live.IDs != 1 {
			t.Errorf("%d IDs were tried, and %d are open", len(tried), live.IDs)
		}
	})
}

type footprint struct {
	objects                          faulttest.Objects
	buffers, descriptors, goroutines int
}

func TestRefusedDialsLeaveNothingBehind(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := plainSide(t), plainSide(t)
	ln := bed.Listen(t, server.Reactor, conn.Config{OnRequest: func(r *conn.Request) { _ = r.Reject("no") }})
	vacant := vacantAddr(t)
	refuse := func(dials int) {
		for n := range dials {
			addr := vacant
			if n%10 == 0 {
				addr = ln.Addr().String()
			}
			ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
			_, err := conn.Dial(ctx, client.Reactor, addr, conn.Config{NoRetry: true})
			cancel()
			_, rejected := errors.AsType[*conn.RejectedError](err)
			if rejected != (addr != vacant) || errors.Is(err, syscall.ECONNREFUSED) != (addr == vacant) {
				t.Fatalf("dial %d: %v", n, err)
			}
		}
		client.idle(t, 0)
		server.idle(t, 1)
	}
	measure := func() footprint {
		descriptors, err := os.ReadDir("/proc/self/fd")
		bed.Must(t, err)
		return footprint{client.faults.Live(), bed.Usage(t, client.Reactor).Pool.Buffers, len(descriptors), runtime.NumGoroutine()}
	}
	refuse(10)
	before, heapBefore := measure(), liveHeap()
	refuse(bed.Scale(10_000, 200))
	defer func() { t.Logf("before %+v, after %+v", before, measure()) }()
	bed.Until(t, "all is as it was", func() bool {
		after := measure()
		return after.objects == before.objects && after.buffers == before.buffers &&
			after.descriptors <= before.descriptors && after.goroutines <= before.goroutines
	})
	grown := liveHeap() - heapBefore
	if grown > 256<<10 {
		t.Errorf("the heap grew by %d bytes", grown)
	}
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}
