//go:build linux && !rdmavm

package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func (b *bed) replace(name string, mem []byte, cfg transfer.RegionConfig) *transfer.Publication {
	b.t.Helper()
	cfg.Access = conn.RemoteRead
	p, err := b.server.Replace(name, mem, cfg)
	testbed.Must(b.t, err)
	return p
}

func TestBatchesUnderWayFinishOnTheOldVersion(t *testing.T) {
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const batches, size = 32, 1 << 20
		b := newBed(t, setup{})
		oldMem, newMem := b.memory(1, size), b.memory(2, 2*size)
		old := b.replace("region", oldMem, cfg)
		remote, local := b.open("region"), b.register(b.blank(batches*size), conn.RemoteWrite)
		var all []*transfer.Transfer
		for i := range batches {
			all = append(all, remote.Read(t.Context(), transfer.Batch{Local: local, Ranges: []transfer.Range{{Local: i * size, Length: size}}}))
		}
		next := b.replace("region", newMem, cfg)
		testbed.Receive(t, old.Done())
		clear(oldMem)
		for i, each := range all {
			succeeds(t, each)
			same(t, "a batch", local.Bytes()[i*size:][:size], testbed.Payload(1, size))
			if each.Version() != old.Version() {
				t.Fatalf("batch %d has version %d", i, each.Version())
			}
		}

		batch := whole(b.region(3, 2*size))
		read := remote.Read(t.Context(), batch)
		succeeds(t, read)
		same(t, "the new version", batch.Local.Bytes(), newMem)
		if read.Version() != next.Version() || remote.Version() != next.Version() || remote.Size() != 2*size || next.Version() <= old.Version() {
			t.Errorf("the region has version %d and size %d", remote.Version(), remote.Size())
		}
		batch.Version = old.Version()
		wantError(t, outcome(t, remote.Read(t.Context(), batch)), transfer.ErrReplaced)
		testbed.Must(t, old.Close())
		b.open("region")
	})
}

func TestClientThatIsCutOffDuringAReplacement(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const size = 1 << 20
	b := newBed(t, setup{links: 1, proxied: true, server: transfer.ServerConfig{ReplaceTimeout: time.Millisecond}})
	old := b.replace("region", b.memory(1, size), transfer.RegionConfig{})
	remote, local := b.open("region"), b.region(2, size)
	b.proxies[0].freeze()
	read := remote.Read(t.Context(), whole(local))
	b.replace("region", b.memory(3, size), transfer.RegionConfig{})
	b.replace("region", b.memory(4, size), transfer.RegionConfig{})
	testbed.Receive(t, old.Done())
	b.proxies[0].reset()
	b.proxies[0].thaw()
	succeeds(t, read)
	same(t, "what was read", local.Bytes(), testbed.Payload(4, size))
}

// A client learns of a version from a listing or another message, which may be sooner
// than its Remote does.
func TestBatchWaitsForAVersionThatTheClientHasNotHeardOf(t *testing.T) {
	const batches, size = 8, 4096
	b := newBed(t, setup{links: 1, proxied: true})
	old := b.replace("region", b.memory(1, size), transfer.RegionConfig{})
	remote := b.open("region")
	b.proxies[0].freeze()
	next := b.replace("region", b.memory(2, 2*size), transfer.RegionConfig{})
	reads := map[*transfer.Transfer]*conn.Region{}
	for range batches {
		batch := whole(b.region(3, 2*size))
		batch.Version = next.Version()
		reads[remote.Read(t.Context(), batch)] = batch.Local
	}
	b.proxies[0].thaw()
	for read, local := range reads {
		succeeds(t, read)
		same(t, "what was read", local.Bytes(), testbed.Payload(2, 2*size))
	}
	testbed.Receive(t, old.Done())

	batch := whole(b.region(3, size))
	batch.Version = next.Version() + 1
	wantError(t, outcome(t, remote.Read(t.Context(), batch)), transfer.ErrReplaced)
	batch.Version = 0
	succeeds(t, remote.Read(t.Context(), batch))
	testbed.Must(t, next.Withdraw(testbed.Context(t)))
}

const fleetRegionSize = 512 << 10

// fleet is clients that read one region for ever. Every byte of a version is the same.
type fleet struct {
	*bed
	fills     sync.Map
	succeeded atomic.Int64
	// faulty means that batches may fail.
	faulty  bool
	running sync.WaitGroup
}

// replace spoils each version as soon as the server says that nobody can read it.
func (f *fleet) replace(fill byte, cfg transfer.RegionConfig) {
	mem := f.blank(fleetRegionSize)
	copy(mem, bytes.Repeat([]byte{fill}, len(mem)))
	p := f.bed.replace("weights", mem, cfg)
	f.checkVersion(p.Version(), fill)
	f.running.Go(func() {
		<-p.Done()
		clear(mem)
	})
}

func (f *fleet) checkVersion(version uint64, fill byte) {
	known, _ := f.fills.LoadOrStore(version, fill)
	if known != fill {
		f.t.Errorf("version %d has bytes of %d and of %d", version, known, fill)
	}
}

func (f *fleet) startClient() *reactor.Reactor {
	f.clientSide = testbed.Reactor(f.t, reactor.Config{})
	c, local := f.dial(impatient()), f.region(0, fleetRegionSize)
	f.running.Go(func() {
		for !isClosed(c.Done()) {
			err := f.read(c, local)
			expected := errors.Is(err, transfer.ErrRestarted) || errors.Is(err, transfer.ErrReplaced) || errors.Is(err, transfer.ErrWithdrawn) ||
				errors.Is(err, transfer.ErrNotFound) || errors.Is(err, transfer.ErrNoLink)
			if !errors.Is(err, net.ErrClosed) && (!f.faulty || !expected) {
				f.t.Error(err)
				return
			}
		}
	})
	return f.clientSide
}

func (f *fleet) read(c *transfer.Client, local *conn.Region) error {
	remote, err := c.Open(context.Background(), "weights")
	if err != nil {
		return err
	}
	defer remote.Close()
	for got := local.Bytes(); ; {
		clear(got)
		read := remote.Read(context.Background(), whole(local))
		err = read.Wait()
		if err != nil {
			return err
		}
		if got[0] == 0 || bytes.Count(got, got[:1]) != len(got) {
			return fmt.Errorf("a batch of version %d has mixed or spoilt bytes", read.Version())
		}
		f.checkVersion(read.Version(), got[0])
		f.succeeded.Add(1)
	}
}

func TestFleetReadsWhileVersionsAreReplaced(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for seed := range *seeds + 1 {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			// Without faults, no batch may fail.
			f := &fleet{bed: newBed(t, setup{proxied: true, spread: 2 * (seed % 2)}), faulty: seed > 0}
			random := rand.New(rand.NewPCG(uint64(seed), 1))
			f.replace(255, transfer.RegionConfig{})
			clients := []*reactor.Reactor{f.startClient(), f.startClient(), f.startClient()}
			defer func() {
				// A client that outlived the server would find its region withdrawn.
				for _, r := range append(clients, f.serverSide) {
					_ = r.Close()
					<-r.Done()
				}
				f.running.Wait()
			}()
			for step := range 30 {
				if f.faulty {
					f.damage(random, clients)
				}
				f.replace(byte(step+1), transfer.RegionConfig{Unpinned: random.IntN(3) == 0})
				enough := f.succeeded.Load() + 1 + random.Int64N(6)
				testbed.Until(t, "batches succeed", func() bool { return f.succeeded.Load() >= enough || t.Failed() })
				f.proxies[0].thaw()
			}
		})
	}
}

func (f *fleet) damage(random *rand.Rand, clients []*reactor.Reactor) {
	switch random.IntN(10) {
	case 0, 1:
		f.proxies[random.IntN(2)].reset()
	case 2:
		f.proxies[0].freeze()
	case 3:
		i := random.IntN(len(clients))
		_ = clients[i].Close()
		clients[i] = f.startClient()
	case 4:
		for _, r := range append(f.spread, f.serverSide) {
			_ = r.Close()
		}
		testbed.Receive(f.t, f.server.Done())
		f.restart(transfer.ServerConfig{})
	}
}
