//go:build linux && !rdmavm

package transfer_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

type ending func(context.Context) error

func spreadEndings(b *bed) (all []ending) {
	for _, r := range b.spread {
		all = append(all, r.Drain)
	}
	return all
}

// endings are the graceful ends of a bed. Those of one entry run together.
var endings = map[string]func(*bed) []ending{
	"client":   func(b *bed) []ending { return []ending{b.clientSide.Drain} },
	"server":   func(b *bed) []ending { return []ending{b.serverSide.Drain} },
	"shutdown": func(b *bed) []ending { return []ending{b.server.Shutdown} },
	"servers":  func(b *bed) []ending { return append(spreadEndings(b), b.serverSide.Drain) },
	"all":      func(b *bed) []ending { return append(spreadEndings(b), b.serverSide.Drain, b.clientSide.Drain) },
}

func together(ctx context.Context, all []ending) <-chan error {
	results := make(chan error, len(all))
	for _, end := range all {
		go func() { results <- end(ctx) }()
	}
	return results
}

func TestDrainFinishesTheBatches(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for name, ends := range endings {
		for variant := range 8 {
			var s setup
			if variant&1 != 0 {
				s.client.Conn.TLS, s.server.Conn.TLS = testbed.MutualTLS(t, testenv.Addr().String())
			}
			if variant&2 != 0 {
				s.serverSide.SharedMemory, s.clientSide.SharedMemory = reactor.SharedMemoryOn, reactor.SharedMemoryOn
			}
			s.spread = variant & 4 / 2
			t.Run(fmt.Sprintf("%s/tls=%d,shm=%d,spread=%d", name, variant&1, variant&2/2, s.spread), func(t *testing.T) {
				drainUnderLoad(t, s, rand.New(rand.NewPCG(uint64(variant), uint64(len(name)))), ends)
			})
		}
	}
}

func drainUnderLoad(t *testing.T, s setup, random *rand.Rand, ends func(*bed) []ending) {
	const batches, size = 16, 256 << 10
	var notices atomic.Int32
	s.server.OnNotice = func(transfer.Peer, []byte) { notices.Add(1) }
	b := newBed(t, s)
	mem, local := b.memory(1, batches*size), b.region(2, batches*size)
	remote := b.share(mem, transfer.RegionConfig{})
	var all []*transfer.Transfer
	for i := range batches {
		start := []func(context.Context, transfer.Batch) *transfer.Transfer{remote.Read, remote.Write}[random.IntN(2)]
		all = append(all, start(t.Context(), transfer.Batch{Local: local, Ranges: []transfer.Range{{Local: i * size, Remote: i * size, Length: size}}, Notice: []byte{}}))
	}
	running := ends(b)
	results := together(testbed.Context(t), running)
	for range running {
		testbed.Must(t, testbed.Receive(t, results))
	}
	if notices.Load() != batches {
		t.Fatalf("the drain ended after %d of %d notices", notices.Load(), batches)
	}
	for _, each := range all {
		succeeds(t, each)
	}
	same(t, "the two memories", mem, local.Bytes())
	limit := time.Hour
	if s.spread > 0 {
		// If its links' reactors have drained first, the client has not heard that the whole
		// server is going, and waits for a link.
		limit = 20 * time.Millisecond
	}
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	wantError(t, outcome(t, remote.Read(ctx, whole(local))), nil)
}

func TestDrainThatIsCutShortFails(t *testing.T) {
	for name, ends := range endings {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{links: 1, proxied: true})
			remote := b.share(b.memory(1, 100), transfer.RegionConfig{})
			b.proxies[0].freeze()
			read := remote.Read(t.Context(), whole(b.region(2, 100)))
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			defer cancel()
			wantError(t, testbed.Receive(t, together(ctx, ends(b))), context.DeadlineExceeded)
			testbed.Must(t, b.client.Close())
			wantError(t, outcome(t, read), nil)
			b.proxies[0].reset()
		})
	}
}

func TestDrainReportsABatchThatFails(t *testing.T) {
	b := newBed(t, setup{links: 1, proxied: true})
	remote := b.share(nil, transfer.RegionConfig{})
	b.proxies[0].freeze()
	remote.Write(t.Context(), transfer.Batch{Notice: []byte("nobody takes it")})
	result := together(testbed.Context(t), []ending{b.clientSide.Drain})
	testbed.Until(t, "the client is draining", func() bool { return remote.Read(t.Context(), transfer.Batch{}).Wait() != nil })
	b.proxies[0].thaw()
	wantError(t, testbed.Receive(t, result), nil, "OnNotice")
}

func TestServerOutlivesOneOfItsReactors(t *testing.T) {
	const size = 4 << 20
	b := newBed(t, setup{spread: 2})
	mem, local := b.memory(1, size), b.region(2, size)
	remote := b.share(mem, transfer.RegionConfig{})
	read := remote.Read(t.Context(), whole(local))
	testbed.Must(t, b.spread[0].Drain(testbed.Context(t)))
	succeeds(t, read)
	roundTrip(b, remote, mem, b.register(b.memory(3, size), conn.RemoteWrite))
}

func TestClientThatClosesWhileItLeavesDoesNotFailTheShutdown(t *testing.T) {
	b := newBed(t, setup{links: 1, proxied: true})
	allUp(t, b.client)
	link := b.proxies[0]
	link.locked(func() { link.requests = true })
	shutdown := together(testbed.Context(t), []ending{b.server.Shutdown})
	testbed.Until(t, "the client has begun to close its link", func() bool { return b.client.Links()[0].Err != nil })
	testbed.Must(t, b.client.Close())
	link.thaw()
	testbed.Must(t, testbed.Receive(t, shutdown))
}
