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

func TestOnlyLargeValuesTravelBesideTheirCalls(t *testing.T) {
	b := newBed(t, defaultLimits)
	key := strings.Repeat("k", maxKey)
	for _, n := range []int{0, 1, largeValue - 1, largeValue, testbed.Scale(maxValue, 1<<20)} {
		want := testbed.Payload(n, n)
		testbed.Must(t, b.put(b.ctx, key, want))
		got, beside, err := b.get(b.ctx, key)
		if err != nil || !bytes.Equal(got, want) || beside != (n >= largeValue) {
			t.Fatalf("%d bytes came as %d, beside the call %v: %v", n, len(got), beside, err)
		}
	}
	reply, err := b.calls.Do(b.ctx, rpc.Call{Method: methodStats})
	testbed.Must(t, err)
	if reply.Conn.Info().Capabilities.Windows && reply.Conn.Stats().BytesReceived >= 2*largeValue {
		t.Errorf("%d bytes came in messages", reply.Conn.Stats().BytesReceived)
	}
	testbed.Must(t, b.delete(b.ctx, key))
	_, _, err = b.get(b.ctx, key)
	b.expect(err, errNotFound)
	b.expect(b.delete(b.ctx, key), errNotFound)
	b.awaitRegions(0)
}

func TestManyWritersArePulledAFewAtATime(t *testing.T) {
	b := newBed(t, defaultLimits)
	var writers sync.WaitGroup
	for version := range byte(testbed.Scale(100, 12)) {
		writers.Go(func() {
			err := b.put(b.ctx, "k", filled(version))
			now, statsErr := b.stats(b.ctx)
			if err != nil || statsErr != nil || now.Leases > maxPulls {
				t.Errorf("the server has %+v: %v, %v", now, err, statsErr)
			}
		})
	}
	writers.Wait()
	b.awaitStats(stats{Keys: 1, Bytes: cost})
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
	go func() {
		readers.Wait()
		stop()
	}()
	for version := byte(1); writing.Err() == nil && !t.Failed(); version++ {
		err := b.put(b.ctx, "k", filled(version))
		if err != nil {
			t.Error(err)
		}
	}
	readers.Wait()
	b.awaitStats(stats{Keys: 1, Bytes: cost})
}

func TestAClientThatStallsHoldsNothingPastItsLease(t *testing.T) {
	b := newBed(t, limits{bytes: 4 * maxValue, lease: time.Second})
	stalled, proceed := testbed.Reactor(t, reactor.Config{}), make(chan struct{})
	defer close(proceed)
	c, source := b.dial(stalled), testbed.Register(t, make([]byte, maxValue), 0)
	testbed.Must(t, c.calls.Go(b.ctx, rpc.Call{Method: methodPut, Body: putRequest("k", nil), Source: source.All()}, func(rpc.Reply, error) {}))
	// The loop stops when the first call is under way.
	var stall func(rpc.Reply, error)
	stall = func(reply rpc.Reply, _ error) {
		if bytes.Contains(reply.Body, []byte(`"leases":1`)) {
			<-proceed
		} else {
			_ = c.calls.Go(b.ctx, rpc.Call{Method: methodStats}, stall)
		}
	}
	stall(rpc.Reply{}, nil)
	b.awaitStats(stats{Leases: 1})
	b.awaitStats(stats{})
	b.awaitRegions(0)
}

func TestFullStoreStillTakesAnOverwrite(t *testing.T) {
	b := newBed(t, limits{bytes: cost, lease: time.Hour})
	testbed.Must(t, errors.Join(b.put(b.ctx, "k", filled(1)), b.put(b.ctx, "k", filled(2))))
	b.expect(b.put(b.ctx, "l", nil), errFull)
	b.expect(b.put(b.ctx, "k", make([]byte, size+1)), errFull)
	got, _, err := b.get(b.ctx, "k")
	if err != nil || !bytes.Equal(got, filled(2)) {
		t.Fatalf("a refused put changed the value, or: %v", err)
	}
}

func TestMalformedRequests(t *testing.T) {
	b := newBed(t, defaultLimits)
	source := testbed.Register(t, make([]byte, maxValue+1), 0)
	for _, call := range []rpc.Call{
		{Method: methodPut}, {Method: methodPut, Body: []byte("\x00v")}, {Method: methodPut, Body: []byte("\x02k")},
		{Method: methodPut, Body: putRequest("k", make([]byte, largeValue))},
		{Method: methodPut, Body: []byte("\x01kv"), Source: source.Slice(0, 1)}, {Method: methodPut, Body: []byte("\x01k"), Source: source.All()},
	} {
		_, err := b.calls.Do(b.ctx, call)
		b.expect(err, errMalformed)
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
	for reply, why := range map[string]string{"": "neither", "\x03": "neither", "\x01abc": "neither", "\x01abcd": "the limit", "\x01\x00\x00\x00\x01": "it had 1"} {
		_, _, err := c.get(ctx, reply)
		if err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%q gave %v", reply, err)
		}
	}
}

func TestLargeValuesOnAnIWARPAdapter(t *testing.T) {
	t.Setenv("RDMAREACTOR_TEST_PROFILE", string(verbstest.IRDMA))
	b := newBed(t, defaultLimits)
	testbed.Must(t, storeAndFetch(b.ctx, b.client, "k", size))
}
