//go:build linux

package integration

import (
	"bytes"
	"errors"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Soft-RoCE does not check a window's bounds. Elsewhere the device only says so of itself,
// and the test checks that each window covers all of its registration.
func TestAWindowOnPartOfARegionReachesNothingElse(t *testing.T) {
	const offset, length = 4000, 100_000
	lender, ctx := faulttest.Wrap(testenv.Provider(), 1), bed.Context(t)
	script := faulttest.Script{Posted: func(_ verbs.QP, requests []verbs.SendRequest) {
		for _, r := range requests {
			if r.Bind != nil && r.Bind.Offset != 0 {
				t.Errorf("a window starts %d bytes into its registration", r.Bind.Offset)
			}
		}
	}}
	if !testenv.InGuest() {
		script.Describe = func(info *verbs.DeviceInfo) { info.Capabilities.UncheckedWindowBounds = true }
	}
	lender.SetScript(script)
	r := bed.Reactor(t, reactor.Config{Provider: lender})
	p := bed.ConnectOn(t, bed.Reactor(t, reactor.Config{}), r, conn.Config{}, conn.Config{})
	region := bed.Register(t, bed.Payload(1, 2*length), conn.LocalWrite)
	part, sink := region.Slice(offset, length), bed.Register(t, make([]byte, length), conn.LocalWrite|conn.RemoteWrite)

	bed.Must(t, p.Server.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{part}}))
	if !bytes.Equal(bed.Receive(t, p.Client.Messages), part.Bytes()) {
		t.Error("a large message from a part has changed")
	}
	w, err := p.Server.Lend(ctx, part, conn.RemoteRead)
	if !p.Server.Info().Capabilities.Windows {
		wantIs(t, err, errors.ErrUnsupported)
		return
	}
	bed.Must(t, err)
	bed.Must(t, p.Client.Read(ctx, w.Descriptor(), 0, sink.All()))
	if !bytes.Equal(sink.Bytes(), part.Bytes()) {
		t.Error("the window shows other bytes")
	}

	// Releasing a region ends the loans of its parts, and their registrations.
	other := bed.Register(t, make([]byte, 64), conn.LocalWrite)
	before := bed.Usage(t, r).Regions
	ended, err := p.Server.Lend(ctx, other.Slice(8, 8), conn.RemoteWrite)
	bed.Must(t, err)
	bed.Must(t, other.Release(ctx))
	bed.Receive(t, ended.Done())
	if bed.Usage(t, r).Regions != before {
		t.Error("a part is still registered")
	}

	beyond := w.Descriptor()
	beyond.Addr += length
	wantIs(t, p.Client.Read(ctx, beyond, 0, sink.Slice(0, 8)), verbs.ErrAccess)
}
