//go:build linux && !rdmavm

package transfer_test

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

func (b *bed) publishMany(count, size int) (names []string, mem []byte) {
	mem = b.memory(1, count*size)
	for i := range count {
		names = append(names, fmt.Sprintf("tensor/%06d", i))
		b.publish(names[i], mem[i*size:][:size], transfer.RegionConfig{})
	}
	return names, mem
}

func TestOpenRegionsCostNoGoroutine(t *testing.T) {
	const limit, size = 1 << 17, 8
	b := newBed(t, setup{})
	names, mem := b.publishMany(limit, size)
	before := runtime.NumGoroutine()
	all, err := b.client.OpenAll(testbed.Context(t), names)
	testbed.Must(t, err)
	testbed.Until(t, "no goroutine has been added", func() bool { return runtime.NumGoroutine() <= before })
	local := b.region(2, size)
	b.client.BreakLink(0)
	for _, i := range []int{0, 77_777, limit - 1} {
		succeeds(t, all[i].Read(t.Context(), whole(local)))
		same(t, names[i], local.Bytes(), mem[i*size:][:size])
	}
	entries, err := b.client.List(testbed.Context(t), "")
	testbed.Must(t, err)
	if !slices.EqualFunc(entries, names, func(e transfer.Entry, name string) bool { return e.Name == name && e.Size == size }) {
		t.Errorf("%d of %d regions are listed, or not in order", len(entries), limit)
	}

	_, err = b.client.Open(t.Context(), names[0])
	wantError(t, err, conn.ErrBacklogFull, ": a client can have at most 131072 regions open")
	testbed.Must(t, all[0].Close())
	wantError(t, outcome(t, all[0].Read(t.Context(), transfer.Batch{})), conn.ErrClosed)
	b.open(names[0])
}

// The server gets every Open while none of its answers arrive.
func TestOpenAllTakesOneRoundTrip(t *testing.T) {
	b := newBed(t, setup{links: 1, proxied: true})
	names, _ := b.publishMany(400, 8)
	b.proxies[0].freezeAnswers()
	opened := together(testbed.Context(t), []ending{func(ctx context.Context) error {
		_, err := b.client.OpenAll(ctx, names)
		return err
	}})
	testbed.Until(t, "the server has granted every region", func() bool { return b.server.Grants() == len(names) })
	b.proxies[0].thaw()
	testbed.Must(t, testbed.Receive(t, opened))

	_, err := b.client.OpenAll(t.Context(), append(names, "missing"))
	wantError(t, err, transfer.ErrNotFound, "missing")
	testbed.Until(t, "the failed call has closed its regions", func() bool { return b.server.Grants() == len(names) })
}

// It writes, because small Reads travel as messages whenever a round trip is slow.
func TestMoreRegionsThanWindowsUseKeys(t *testing.T) {
	const count, size = 1200, 33 << 10
	b := newBed(t, setup{links: 1})
	names, mem := b.publishMany(count, size)
	all, err := b.client.OpenAll(testbed.Context(t), names)
	testbed.Must(t, err)
	local := b.region(2, len(mem))
	var writes []*transfer.Transfer
	for i, remote := range all {
		writes = append(writes, remote.Write(t.Context(), transfer.Batch{Local: local, Ranges: []transfer.Range{{Local: i * size, Length: size}}}))
	}
	for _, each := range writes {
		succeeds(t, each)
	}
	same(t, "the regions", local.Bytes(), mem)
	before := b.totals().BytesCopied
	succeeds(t, all[0].Write(t.Context(), transfer.Batch{Local: local, Ranges: []transfer.Range{{Length: size}}}))
	if before > count*size/2 || b.totals().BytesCopied != before {
		t.Errorf("%d and then %d bytes travelled as messages", before, b.totals().BytesCopied)
	}
}

// With more than ReadDepth of them waiting, a slow round trip would turn Reads into messages.
func TestReadsOfMoreRegionsThanWindowsUseKeys(t *testing.T) {
	const count, size, atOnce = 1200, 33 << 10, 12
	b := newBed(t, setup{links: 1})
	names, mem := b.publishMany(count, size)
	all, err := b.client.OpenAll(testbed.Context(t), names)
	testbed.Must(t, err)
	local := b.register(b.blank(len(mem)), conn.RemoteWrite)
	var reads []*transfer.Transfer
	for i, remote := range all {
		if i >= atOnce {
			succeeds(t, reads[i-atOnce])
		}
		reads = append(reads, remote.Read(t.Context(), transfer.Batch{Local: local, Ranges: []transfer.Range{{Local: i * size, Length: size}}}))
	}
	for _, each := range reads {
		succeeds(t, each)
	}
	same(t, "the regions", local.Bytes(), mem)
	copied := b.totals().BytesCopied
	if copied != 0 {
		t.Errorf("%d bytes travelled as messages", copied)
	}
}

func TestRegionOfSeveralKeys(t *testing.T) {
	const gib = 1 << 30
	b := newBed(t, setup{})
	mem, local := b.blank(5*gib+7), b.region(1, 3000)
	batch := transfer.Batch{Local: local, Ranges: []transfer.Range{
		{Remote: gib - 500, Length: 1000}, {Local: 1000, Remote: 4*gib - 1, Length: 1000}, {Local: 2000, Remote: len(mem) - 1000, Length: 1000},
	}}
	succeeds(t, b.share(mem, transfer.RegionConfig{}).Write(t.Context(), batch))
	for _, r := range batch.Ranges {
		same(t, "a range across keys", mem[r.Remote:][:r.Length], local.Bytes()[r.Local:][:r.Length])
	}
	copied := b.totals().BytesCopied
	if copied != 0 {
		t.Errorf("%d bytes travelled as messages", copied)
	}
}
