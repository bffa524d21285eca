//go:build linux

package datagram_test

import (
	"errors"
	"strconv"
	"sync"
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func TestFullBacklogRefusesAndThenCallsBack(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		client, server := open(t, r, datagram.Config{MaxBacklog: 8}), open(t, r, datagram.Config{})
		to := client.find(server)
		var refusal error
		taken := 0
		onLoop(t, r, func() {
			for ; taken < 100; taken++ {
				refusal = client.Send(to, []byte(strconv.Itoa(taken)))
				if refusal != nil {
					break
				}
			}
		})
		if taken != 8 || !errors.Is(refusal, datagram.ErrBacklogFull) {
			t.Fatalf("took %d, and then: %v", taken, refusal)
		}
		testbed.Receive(t, client.writable)
		for i := range taken {
			server.receives(strconv.Itoa(i))
		}
	})
}

func TestSendWaitLosesNothingToASmallBacklogOrPool(t *testing.T) {
	withDatagrams(t, reactor.Config{Pool: pool.Config{MaxBytes: 64 << 10}}, func(r *reactor.Reactor) {
		client := open(t, r, datagram.Config{MaxBacklog: 32, ReceiveDepth: 1})
		to := client.find(open(t, r, datagram.Config{ReceiveDepth: 1}))
		ctx, each := testbed.Context(t), testbed.Scale(500, 50)
		var senders sync.WaitGroup
		for range 4 {
			senders.Go(func() {
				for range each {
					err := client.SendWait(ctx, to, make([]byte, 1000))
					if err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		senders.Wait()
		client.close()
		got := client.Stats()
		if got != (datagram.Stats{Sent: uint64(4 * each)}) {
			t.Errorf("got %+v, want %d sent", got, 4*each)
		}
	})
}

func TestCloseSendsTheBacklog(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		client, server := open(t, r, datagram.Config{}), open(t, r, datagram.Config{})
		to := client.find(server)
		// That is more than the device takes at a time.
		const count = 150
		onLoop(t, r, func() {
			for i := range count {
				_ = client.Send(to, []byte(strconv.Itoa(i)))
			}
			_ = client.Close()
		})
		for i := range count {
			server.receives(strconv.Itoa(i))
		}
	})
}

func TestHandlesAreBoundedAndOutliveTheirSends(t *testing.T) {
	s, made := newSpy(t), 0
	s.slow = func(verbs.Peer, func(error)) bool {
		made++
		return false
	}
	withDatagrams(t, reactor.Config{Provider: s}, func(r *reactor.Reactor) {
		client := open(t, r, datagram.Config{MaxHandles: 2})
		var servers []*station
		var peers []datagram.Peer
		for i := range 5 {
			servers = append(servers, open(t, r, datagram.Config{ReceiveDepth: 8}))
			peers = append(peers, client.find(servers[i]))
		}
		// One batch pushes its own first handles out of the cache.
		onLoop(t, r, func() {
			for _, i := range []int{0, 1, 2, 3, 4, 3, 4} {
				_ = client.Send(peers[i], []byte("hello"))
			}
		})
		for _, server := range servers {
			server.receives("hello")
		}
		testbed.Until(t, "all is sent", func() bool { return client.Stats().Sent == 7 })
		got := client.Stats().Handles
		if got != 2 || made != 5 {
			t.Errorf("%d handles were made and %d are left, want 5 and 2", made, got)
		}
	})
}

func TestSlowHandleHoldsUpOnlyItsPeer(t *testing.T) {
	s := newSpy(t)
	withDatagrams(t, reactor.Config{Provider: s}, func(r *reactor.Reactor) {
		client, near, far := open(t, r, datagram.Config{}), open(t, r, datagram.Config{}), open(t, r, datagram.Config{})
		toNear, toFar := client.find(near), client.find(far)
		pending := make(chan func(error), 1)
		onLoop(t, r, func() {
			s.slow = func(peer verbs.Peer, finish func(error)) bool {
				if peer.QP == toFar.QP() {
					pending <- finish
				}
				return peer.QP == toFar.QP()
			}
		})
		settle := func(err error) {
			finish := testbed.Receive(t, pending)
			onLoop(t, r, func() { finish(err) })
		}
		client.say(toFar, "lost")
		client.say(toNear, "first")
		near.receives("first")
		settle(errInjected)

		// After a failure only one datagram at a time waits for the next attempt.
		client.say(toFar, "kept")
		client.say(toFar, "lost too")
		testbed.Until(t, "both drops are counted", func() bool { return client.Stats().SendDrops == 2 })
		settle(nil)
		far.receives("kept")

		// The PD must outlast a worker that uses it.
		near.say(toFar, "never sent")
		finish := testbed.Receive(t, pending)
		testbed.Must(t, r.Close())
		testbed.Receive(t, client.Done())
		select {
		case <-near.Done():
			t.Error("an endpoint ended while its handle was being made")
		default:
		}
		s.host.Post(func() { finish(nil) })
		testbed.Receive(t, near.Done())
		got := near.Stats()
		if got.SendDrops != 1 || got.Handles != 0 || got.Backlog != 0 {
			t.Errorf("got %+v", got)
		}
	})
}

func TestDropsAreCounted(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	testenv.CheckLeaks(t)
	meters := sdkmetric.NewManualReader()
	// No other provider sees a datagram that finds no receive.
	r := testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}, MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(meters))})
	client, server := openAt(t, r, "127.0.0.1:0", datagram.Config{}), openAt(t, r, "127.0.0.1:0", datagram.Config{ReceiveDepth: 1})
	to := client.find(server)
	const count = 50
	onLoop(t, r, func() {
		for range count {
			_ = client.Send(to, nil)
		}
	})
	var got datagram.Stats
	testbed.Until(t, "every datagram is accounted for", func() bool {
		got = server.Stats()
		return got.Received+got.ReceiveDrops == count
	})
	testbed.Must(t, r.Shutdown(testbed.Context(t)))
	var all metricdata.ResourceMetrics
	testbed.Must(t, meters.Collect(t.Context(), &all))
	sums := map[string]uint64{}
	for _, m := range all.ScopeMetrics[0].Metrics {
		sum, ok := m.Data.(metricdata.Sum[int64])
		if ok {
			for _, point := range sum.DataPoints {
				sums[m.Name] += uint64(point.Value)
			}
		}
	}
	if got.ReceiveDrops == 0 || sums["rdma.datagram.drops"] != got.ReceiveDrops || sums["rdma.messages"] != count+got.Received {
		t.Errorf("the endpoint counts %+v, and the metrics %v", got, sums)
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	withDatagrams(t, reactor.Config{}, func(r *reactor.Reactor) {
		replies := make(chan struct{}, 1)
		client := open(t, r, datagram.Config{OnMessage: func(*datagram.Endpoint, datagram.Message) { replies <- struct{}{} }})
		to := client.find(open(t, r, datagram.Config{OnMessage: echo}))
		ctx, payload := testbed.Context(t), make([]byte, client.MTU())
		roundTrips := func() {
			for _, size := range []int{16, len(payload)} {
				testbed.Must(t, client.Send(to, payload[:size]))
				select {
				case <-replies:
				case <-ctx.Done():
					t.Fatal("no reply")
				}
			}
		}
		allocs := testbed.AllocsPerRun(roundTrips)
		if allocs != 0 {
			t.Errorf("two round trips allocate %v times", allocs)
		}
	})
}
