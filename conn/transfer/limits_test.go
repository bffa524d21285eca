//go:build linux && !rdmavm

package transfer_test

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

func TestLimitOfOpenRegions(t *testing.T) {
	b := newBed(t, setup{})
	first := b.share(nil, transfer.RegionConfig{})
	for range 1023 {
		b.open("region")
	}
	_, err := b.client.Open(t.Context(), "region")
	wantError(t, err, conn.ErrBacklogFull, "1024")
	testbed.Must(t, first.Close())
	wantError(t, outcome(t, first.Read(t.Context(), transfer.Batch{})), conn.ErrClosed)
	b.open("region")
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
	if copied := b.totals().BytesCopied; copied != 0 {
		t.Errorf("%d bytes travelled as messages", copied)
	}
}
