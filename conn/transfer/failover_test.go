//go:build linux && !rdmavm

package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// restart listens on the addresses of a server that is done.
func (b *bed) restart(cfg transfer.ServerConfig) {
	b.t.Helper()
	var addrs []string
	for _, addr := range b.server.Addrs() {
		addrs = append(addrs, addr.String())
	}
	b.serverSide = testbed.Reactor(b.t, reactor.Config{})
	b.server = b.listenAt(addrs, cfg)
}

func (p *proxy) freezeAnswers() { p.locked(func() { p.answers = true }) }

func (p *proxy) holds() (n int) {
	p.locked(func() { n = p.held })
	return n
}

// freezeUnderWrite starts Writes until the frozen first link holds one, and returns it.
func freezeUnderWrite(b *bed, remote *transfer.Remote, batch transfer.Batch) (held *transfer.Transfer) {
	b.t.Helper()
	p := b.proxies[0]
	for caught := false; !caught; {
		p.thaw()
		allUp(b.t, b.client)
		// A small region gets its keys at its second use.
		b.useAll(remote)
		b.useAll(remote)
		b.client.EndProbation()
		p.freeze()
		held = remote.Write(b.t.Context(), batch)
		testbed.Until(b.t, "the Write is held or done", func() bool {
			caught = p.holds() >= 8<<10
			return caught || isClosed(held.Done())
		})
	}
	return held
}

// The server here would wait for a quiet client for ever, so only the fence can end the
// old connection.
func TestDelayedWriteCannotLandLate(t *testing.T) {
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const size = 1 << 20
		b := newBed(t, setup{proxied: true, client: impatient(), server: transfer.ServerConfig{Conn: conn.Config{HeartbeatTimeout: -1}}})
		mem, local := b.memory(1, size), b.region(2, size)
		remote := b.share(mem, cfg)
		// Small ranges make short slices, which fit the credits of a frozen link whole.
		const piece = 32
		batch, want := transfer.Batch{Local: local}, make([]byte, size)
		for at := 0; at < size; at += piece {
			batch.Ranges = append(batch.Ranges, transfer.Range{Local: at, Remote: at ^ piece, Length: piece})
			copy(want[at^piece:], local.Bytes()[at:][:piece])
		}
		succeeds(t, freezeUnderWrite(b, remote, batch))
		same(t, "the server's memory after the failover", mem, want)
		wantError(t, b.client.Links()[0].Err, nil)

		clear(mem)
		b.proxies[0].thawAndDrain(t)
		same(t, "the memory that the server has reused", mem, make([]byte, size))
		allUp(t, b.client)
		b.useAll(remote)
	})
}

// This is also the control of the test above: without a fence, the Write does land.
func TestWithNoLinkTheRangesMayStillChange(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const size = 16 << 10
	cfg := impatient()
	cfg.OutageTimeout = time.Second
	b := newBed(t, setup{links: 1, proxied: true, client: cfg})
	mem, local := b.memory(1, size), b.region(2, size)
	remote := b.share(mem, transfer.RegionConfig{})
	err := outcome(t, freezeUnderWrite(b, remote, whole(local)))
	wantError(t, err, transfer.ErrNoLink, b.addrs[0])
	wantError(t, err, transfer.ErrInDoubt, "remote ranges may still change")
	same(t, "the server's memory", mem, testbed.Payload(1, size))

	read := remote.Read(t.Context(), whole(local))
	_, err = b.client.Open(t.Context(), "region")
	wantError(t, err, transfer.ErrNoLink)
	wantError(t, outcome(t, read), transfer.ErrNoLink)
	if errors.Is(read.Wait(), transfer.ErrInDoubt) {
		t.Errorf("a Read is in doubt: %v", read.Wait())
	}
	b.proxies[0].thawAndDrain(t)
	if bytes.Equal(mem, testbed.Payload(1, size)) {
		t.Error("the proxy did not deliver the delayed Write")
	}
}

func TestFailedBatchCannotOverwriteALaterOne(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const size = 1 << 20
	cfg := impatient()
	cfg.OutageTimeout = time.Second
	b := newBed(t, setup{proxied: true, client: cfg, server: transfer.ServerConfig{Conn: conn.Config{HeartbeatTimeout: -1}}})
	mem, later := b.memory(1, size), b.region(3, size)
	remote := b.share(mem, transfer.RegionConfig{})
	b.useAll(remote)
	b.proxies[0].freeze()
	b.proxies[1].freeze()
	wantError(t, outcome(t, remote.Write(t.Context(), whole(b.region(2, size)))), transfer.ErrInDoubt)

	b.proxies[1].thaw()
	testbed.Until(t, "a link is back", func() bool { return b.client.Links()[1].Err == nil })
	succeeds(t, remote.Write(t.Context(), whole(later)))
	b.proxies[0].thawAndDrain(t)
	same(t, "the server's memory", mem, later.Bytes())
}

func TestNoticeWhoseAnswerIsLost(t *testing.T) {
	for name, forget := range map[string]bool{"failover": false, "forgotten": true} {
		t.Run(name, func(t *testing.T) {
			var delivered atomic.Int32
			b := newBed(t, setup{proxied: true, server: transfer.ServerConfig{OnNotice: func(transfer.Peer, []byte) { delivered.Add(1) }}})
			remote := b.share(nil, transfer.RegionConfig{})
			b.proxies[0].freezeAnswers()
			first, second := remote.Write(t.Context(), transfer.Batch{Notice: []byte("1")}), remote.Write(t.Context(), transfer.Batch{Notice: []byte("2")})
			testbed.Until(t, "the server has the notices", func() bool { return delivered.Load() == 2 })
			if forget {
				b.proxies[1].freezeAnswers()
				b.proxies[1].reset()
			}
			b.proxies[0].reset()
			if forget {
				testbed.Until(t, "the server has forgotten the client", func() bool {
					forgotten := make(chan bool)
					testbed.Must(t, b.serverSide.Post(func() { forgotten <- b.server.ForgetIdleClients() }))
					return <-forgotten
				})
				b.proxies[1].thaw()
				wantError(t, outcome(t, first), transfer.ErrInDoubt, "may have been delivered")
				wantError(t, outcome(t, second), transfer.ErrInDoubt)
			} else {
				succeeds(t, first)
				succeeds(t, second)
			}
			succeeds(t, remote.Write(t.Context(), transfer.Batch{Notice: []byte("3")}))
			if delivered.Load() != 3 {
				t.Errorf("3 notices made %d deliveries", delivered.Load())
			}
		})
	}
}

// Both ends would wait for a quiet link for much longer than they do here.
func TestQuietLinkHoldsUpNeitherCancellationNorWithdrawal(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const size = 1 << 20
	never := conn.Config{HeartbeatTimeout: -1}
	b := newBed(t, setup{links: 1, proxied: true, client: transfer.ClientConfig{Conn: never}, server: transfer.ServerConfig{Conn: never}})
	mem, local := b.memory(1, size), b.region(2, size)
	p := b.publish("region", mem, transfer.RegionConfig{})
	remote := b.open("region")
	b.proxies[0].freeze()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var all []*transfer.Transfer
	// Each cancellation looks at all that still wait, which the race detector makes slow.
	waiting := 4096
	if testenv.Race {
		waiting = 256
	}
	for range waiting {
		all = append(all, remote.Read(ctx, whole(local)))
	}
	if waiting == 4096 {
		wantError(t, outcome(t, remote.Read(ctx, whole(local))), conn.ErrBacklogFull, "4096")
	}
	cancel()
	testbed.Must(t, p.Withdraw(testbed.Context(t)))
	for _, each := range all {
		wantError(t, outcome(t, each), context.Canceled)
	}
	testbed.Must(t, local.Release(testbed.Context(t)))

	// The client missed the withdrawal, and must not reach the name's next owner.
	b.publish("region", b.memory(3, size), transfer.RegionConfig{})
	b.proxies[0].thaw()
	wantError(t, outcome(t, remote.Read(t.Context(), whole(b.region(4, size)))), transfer.ErrWithdrawn)
}

func TestClientCarriesOnWithARestartedServer(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for name, stop := range map[string]func(*bed){
		"killed":    func(b *bed) { _ = b.serverSide.Close() },
		"shut down": func(b *bed) { testbed.Must(b.t, b.server.Shutdown(testbed.Context(b.t))) },
	} {
		t.Run(name, func(t *testing.T) {
			const size = 1 << 20
			b := newBed(t, setup{})
			old, local := b.share(b.memory(1, size), transfer.RegionConfig{}), b.region(2, size)
			stop(b)
			testbed.Receive(t, b.server.Done())
			waiting := old.Read(t.Context(), whole(local))
			b.restart(transfer.ServerConfig{})
			wantError(t, outcome(t, waiting), nil, "the server")
			allUp(t, b.client)
			mem := b.memory(3, size)
			roundTrip(b, b.share(mem, transfer.RegionConfig{}), mem, local)
			stale := old.Read(t.Context(), whole(local))
			if !isClosed(stale.Done()) {
				t.Error("an old handle did not fail at once")
			}
			wantError(t, stale.Wait(), transfer.ErrRestarted)
		})
	}
}

// The outages add up to more than OutageTimeout, while most batches wait for their turn.
func TestQueuedBatchesOutliveManyShortOutages(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const size, outage = 1 << 20, 2 * time.Second
	b := newBed(t, setup{links: 1, proxied: true, client: transfer.ClientConfig{OutageTimeout: outage}})
	remote, local := b.share(b.memory(1, size), transfer.RegionConfig{}), b.register(b.blank(size), conn.RemoteWrite)
	var all []*transfer.Transfer
	for range 600 {
		all = append(all, remote.Read(t.Context(), whole(local)))
	}
	last := all[len(all)-1]
	for range 5 {
		b.client.AddOutage(outage / 2)
		next := slices.IndexFunc(all, func(each *transfer.Transfer) bool { return !isClosed(each.Done()) })
		b.proxies[0].reset()
		succeeds(t, all[min(next+60, len(all)-1)])
	}
	succeeds(t, last)
}

// Nothing else would notice these links for as long as the test waits.
func TestLateSlicesMoveToAnIdleLink(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const size = 1 << 20
		never := conn.Config{HeartbeatTimeout: -1, StallTimeout: time.Hour}
		b := newBed(t, setup{proxied: true, client: transfer.ClientConfig{Conn: never}, server: transfer.ServerConfig{Conn: never}})
		mem, local := b.memory(1, size), b.region(2, size)
		remote := b.share(mem, cfg)
		b.useAll(remote)
		b.client.EndProbation()
		b.proxies[0].freeze()
		succeeds(t, remote.Read(t.Context(), whole(local)))
		same(t, "what was read", local.Bytes(), mem)
		if b.proxies[0].holds() == 0 {
			t.Error("the frozen link was given nothing")
		}
		roundTrip(b, remote, mem, local)
		b.proxies[0].thaw()
		b.useAll(remote)
	})
}

func TestTruncatedMappings(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	bothWays(t, func(t *testing.T, cfg transfer.RegionConfig) {
		const size = 1 << 20
		b := newBed(t, setup{})
		file, truncated := b.mappedFile(size, unix.PROT_READ|unix.PROT_WRITE)
		testbed.Must(t, file.Truncate(size/2))
		b.publish("truncated", truncated, cfg)
		mem := b.memory(1, size)
		bad, good := b.open("truncated"), b.share(mem, cfg)
		badLocal, goodLocal := b.register(truncated, conn.LocalWrite), b.region(2, size)
		wantError(t, outcome(t, bad.Read(t.Context(), whole(goodLocal))), nil, "the server's memory", "truncated")
		wantError(t, outcome(t, bad.Write(t.Context(), whole(goodLocal))), nil, "the server's memory", "truncated")
		wantError(t, outcome(t, good.Read(t.Context(), whole(badLocal))), nil, "the local memory", "truncated")
		wantError(t, outcome(t, good.Write(t.Context(), whole(badLocal))), nil, "the local memory", "truncated")
		roundTrip(b, good, mem, goodLocal)
	})
}
