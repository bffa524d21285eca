//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// size is that of a large value, and cost what one takes under a one-letter key.
const (
	size = 256 << 10
	cost = entryCost + 1 + size
)

// bed is a server and one of its clients.
type bed struct {
	client
	t                      *testing.T
	ctx                    context.Context
	serverSide, clientSide *reactor.Reactor
	addr                   string
}

func newBed(t *testing.T, limits limits) *bed {
	testenv.CheckLeaks(t)
	b := &bed{t: t, ctx: testbed.Context(t), serverSide: testbed.Reactor(t, reactor.Config{}), clientSide: testbed.Reactor(t, reactor.Config{})}
	s, err := listen(b.serverSide, testenv.HostPort(0), limits)
	testbed.Must(t, err)
	b.addr = s.Addr().String()
	b.client = b.dial(b.clientSide)
	return b
}

func (b *bed) dial(r *reactor.Reactor) client {
	c, err := dial(b.ctx, r, b.addr)
	testbed.Must(b.t, err)
	return c
}

func filled(with byte) []byte { return bytes.Repeat([]byte{with}, size) }

// lease takes the first step of a get.
func (b *bed) lease(c client, key string) (*conn.Conn, lease) {
	b.t.Helper()
	reply, err := c.calls.Do(b.ctx, rpc.Call{Method: methodGet, Body: []byte(key)})
	testbed.Must(b.t, err)
	l, err := parseLease(reply.Body[1:])
	testbed.Must(b.t, err)
	return reply.Conn, l
}

func (b *bed) expect(err, want error) {
	b.t.Helper()
	if !errors.Is(err, want) {
		b.t.Fatalf("got %v; want %v", err, want)
	}
}

func (b *bed) awaitStats(want stats) {
	b.t.Helper()
	testbed.Until(b.t, "the server holds what it should", func() bool {
		got, err := b.stats(b.ctx)
		testbed.Must(b.t, err)
		return got == want
	})
}

func (b *bed) awaitRegions(n int) {
	b.t.Helper()
	testbed.Until(b.t, "the server has deregistered old values", func() bool { return testbed.Usage(b.t, b.serverSide).Regions == n })
}

func TestOnlyLargeValuesComeByRead(t *testing.T) {
	b := newBed(t, defaultLimits)
	key := strings.Repeat("k", maxKey)
	for _, n := range []int{0, 1, largeValue - 1, largeValue, testbed.Scale(maxValue, 1<<20)} {
		want := testbed.Payload(n, n)
		testbed.Must(t, b.put(b.ctx, key, want))
		got, byRead, err := b.get(b.ctx, key)
		if err != nil || !bytes.Equal(got, want) || byRead != (n >= largeValue) {
			t.Fatalf("%d bytes came as %d, by Read %v: %v", n, len(got), byRead, err)
		}
	}
	if c, _ := b.lease(b.client, key); c.Stats().BytesReceived >= 2*largeValue {
		t.Errorf("%d bytes came in messages", c.Stats().BytesReceived)
	}
	testbed.Must(t, b.delete(b.ctx, key))
	_, _, err := b.get(b.ctx, key)
	b.expect(err, errNotFound)
	b.expect(b.delete(b.ctx, key), errNotFound)
}

func TestOverwriteInTheMiddleOfAReadTearsNothing(t *testing.T) {
	b := newBed(t, defaultLimits)
	testbed.Must(t, b.put(b.ctx, "k", filled(1)))
	c, l := b.lease(b.client, "k")
	sink, err := conn.Register(make([]byte, size), sinkAccess(c))
	testbed.Must(t, err)
	defer sink.Close()

	testbed.Must(t, c.Read(b.ctx, l.Memory, 0, sink.Slice(0, size/2)))
	testbed.Must(t, errors.Join(b.put(b.ctx, "k", filled(2)), b.delete(b.ctx, "k"), b.put(b.ctx, "k", filled(3))))
	testbed.Must(t, c.Read(b.ctx, l.Memory, size/2, sink.Slice(size/2, size/2)))
	if old := bytes.Count(sink.Bytes(), []byte{1}); old != size {
		t.Fatalf("torn: %d of %d bytes are the old value's", old, size)
	}
	b.awaitStats(stats{Keys: 1, Bytes: 2 * cost, Leases: 1})
	_, err = b.calls.Call(b.ctx, methodRelease, l.ID[:])
	testbed.Must(t, err)
	b.awaitStats(stats{Keys: 1, Bytes: cost})
	b.awaitRegions(0)
}

func TestGetsRaceWithPuts(t *testing.T) {
	b := newBed(t, defaultLimits)
	testbed.Must(t, b.put(b.ctx, "k", filled(0)))
	var readers sync.WaitGroup
	for range 4 {
		c := b.dial(b.clientSide)
		readers.Go(func() {
			// Counting changes makes sure that the gets and the puts overlap.
			for last, changes := byte(0), 0; changes < testbed.Scale(100, 10); {
				got, _, err := c.get(b.ctx, "k")
				if err != nil || !bytes.Equal(got, filled(got[0])) {
					t.Errorf("a value is torn, or: %v", err)
					return
				}
				if got[0] != last {
					last, changes = got[0], changes+1
				}
			}
		})
	}
	writing, stop := context.WithCancel(b.ctx)
	go func() { readers.Wait(); stop() }()
	for version := byte(1); writing.Err() == nil && !t.Failed(); version++ {
		if err := b.put(b.ctx, "k", filled(version)); err != nil {
			t.Error(err)
		}
	}
	readers.Wait()
	b.awaitStats(stats{Keys: 1, Bytes: cost})
}

func TestBytesOfALapsedLeaseAreNotReturned(t *testing.T) {
	b := newBed(t, limits{bytes: cost, lease: time.Millisecond})
	testbed.Must(t, b.put(b.ctx, "k", filled(1)))
	c, l := b.lease(b.client, "k")
	b.awaitStats(stats{Keys: 1, Bytes: cost})
	_, err := b.fetch(b.ctx, c, l)
	b.expect(err, errLapsed)
}

func TestVanishedClientsHoldNothing(t *testing.T) {
	b := newBed(t, limits{bytes: 3 * cost, lease: time.Hour})
	doomed := testbed.Reactor(t, reactor.Config{})
	for version := range byte(3) {
		testbed.Must(t, b.put(b.ctx, "k", filled(version)))
		b.lease(b.dial(doomed), "k")
	}
	b.expect(b.put(b.ctx, "k", filled(3)), errFull)
	b.awaitStats(stats{Keys: 1, Bytes: 3 * cost, Leases: 3})

	testbed.Must(t, doomed.Shutdown(b.ctx))
	b.awaitStats(stats{Keys: 1, Bytes: cost})
	b.awaitRegions(1)
	testbed.Must(t, errors.Join(b.put(b.ctx, "k", filled(3)), b.delete(b.ctx, "k")))
	b.awaitStats(stats{})
	b.awaitRegions(0)
}

func TestFullStoreStillTakesAnOverwrite(t *testing.T) {
	b := newBed(t, limits{bytes: cost, lease: time.Hour})
	testbed.Must(t, errors.Join(b.put(b.ctx, "k", filled(1)), b.put(b.ctx, "k", filled(2))))
	b.expect(b.put(b.ctx, "l", nil), errFull)
	b.expect(b.put(b.ctx, "k", make([]byte, size+1)), errFull)
	if got, _, err := b.get(b.ctx, "k"); err != nil || !bytes.Equal(got, filled(2)) {
		t.Fatalf("a refused put changed the value, or: %v", err)
	}
}

func TestLeasesAreBoundedAndPrivate(t *testing.T) {
	b := newBed(t, limits{bytes: cost, lease: time.Hour})
	testbed.Must(t, b.put(b.ctx, "k", filled(1)))
	greedy := b.dial(b.clientSide)
	var last lease
	for range maxLeases {
		_, last = b.lease(greedy, "k")
	}
	_, _, err := greedy.get(b.ctx, "k")
	b.expect(err, errBusy)
	_, _, err = b.get(b.ctx, "k")
	testbed.Must(t, err)
	_, err = b.calls.Call(b.ctx, methodRelease, last.ID[:])
	b.expect(err, errLapsed)
	b.awaitStats(stats{Keys: 1, Bytes: cost, Leases: maxLeases})
}

func TestMalformedRequests(t *testing.T) {
	b := newBed(t, defaultLimits)
	for _, call := range []rpc.Call{
		{Method: methodPut}, {Method: methodPut, Body: []byte("\x00v")}, {Method: methodPut, Body: []byte("\x02k")},
		{Method: methodRelease, Body: []byte("short")},
	} {
		_, err := b.calls.Do(b.ctx, call)
		b.expect(err, errMalformed)
	}
	if _, _, ok := parsePut(putRequest("k", make([]byte, maxValue+1))); ok {
		t.Error("a value over the limit is taken")
	}
	b.awaitStats(stats{})
}

func TestMalformedReplies(t *testing.T) {
	testenv.CheckLeaks(t)
	r, ctx := testbed.Reactor(t, reactor.Config{}), testbed.Context(t)
	mirror, err := rpc.Listen(r, testenv.HostPort(0), rpc.ServerConfig{Methods: map[string]rpc.Handler{
		methodGet: rpc.OnLoop(func(r rpc.Request) { _ = r.Reply(r.Body()) }),
	}})
	testbed.Must(t, err)
	c, err := dial(ctx, r, mirror.Addr().String())
	testbed.Must(t, err)
	huge := lease{Memory: conn.Descriptor{Length: 1 << 60}}
	for reply, why := range map[string]string{"": "neither", "\x02": "neither", "\x01abc": "lease of 3 bytes", string(huge.reply()): "the limit"} {
		if _, _, err := c.get(ctx, reply); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%q gave %v", reply, err)
		}
	}
}

func TestLargeValuesOnAnIWARPAdapter(t *testing.T) {
	t.Setenv("RDMAREACTOR_TEST_PROFILE", string(verbstest.IRDMA))
	b := newBed(t, defaultLimits)
	testbed.Must(t, storeAndFetch(b.ctx, b.client, "k", size))
}
