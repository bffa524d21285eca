//go:build linux

package simulated

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestOrderingIsRelaxedForOurBuffersAndOnRequest(t *testing.T) {
	const plainSize, relaxedSize = 1000, 2000
	relaxed := map[int]bool{}
	n := newNetwork(t, verbs.RoCE)
	h := n.host(setup{profile: verbstest.MLX5, script: faulttest.Script{
		Registered: func(mem []byte, access verbs.Access) { relaxed[len(mem)] = access&verbs.RelaxedOrdering != 0 },
	}})
	c := h.dial(n.host(setup{}).listen(conn.Config{}), conn.Config{})
	c.echo(2*mib, 1)
	bed.Must(t, region(t, plainSize, conn.RemoteWrite).Pin(bed.Context(t), h.Reactor))
	bed.Must(t, region(t, relaxedSize, conn.RemoteWrite|conn.RelaxedOrdering).Pin(bed.Context(t), h.Reactor))
	if !relaxed[mib] || !relaxed[2*mib] || !relaxed[relaxedSize] || relaxed[plainSize] {
		t.Errorf("by size, the ordering is relaxed for %v", relaxed)
	}
}

// The profiles of iWARP adapters refuse STag 0.
func TestEmptyReadsAndWritesAvoidSTagZero(t *testing.T) {
	empty := map[verbs.Opcode]bool{}
	n, ctx := newNetwork(t, verbs.IWARP), bed.Context(t)
	h := n.host(setup{profile: verbstest.IRDMA, script: faulttest.Script{Posted: func(_ verbs.QP, requests []verbs.SendRequest) {
		for _, r := range requests {
			empty[r.Op] = empty[r.Op] || len(r.Segments) == 0
		}
	}}})
	var accepted *conn.Conn
	server := n.host(setup{})
	managed := h.dial(server.listen(conn.Config{}), conn.Config{})
	managed.echo(64, 1)
	bed.Must(t, managed.Flush(ctx))
	raw := new(conn.RawConfig)
	c := h.dial(server.listen(conn.Config{Raw: raw, OnOpen: func(c *conn.Conn) { accepted = c }}), conn.Config{Raw: raw})
	c.echo(64, 1)
	remote, err := accepted.Describe(ctx, region(t, kib, conn.RemoteWrite).All())
	bed.Must(t, err)
	bed.Must(t, c.Do(ctx, conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{region(t, kib, 0).All()}, Remote: remote}))
	if !empty[verbs.OpRead] || !empty[verbs.OpWrite] {
		t.Errorf("by opcode, these had an empty request: %v", empty)
	}
}

func TestAdaptersWithoutWindowsHaveADeepSendQueue(t *testing.T) {
	for _, profile := range []verbstest.Profile{verbstest.BnxtRE, verbstest.IRDMA, verbstest.ERDMA} {
		inFlight := 0
		n := newNetwork(t, profile.Transport())
		h := n.host(setup{profile: profile})
		c := h.dial(n.host(setup{profile: profile}).listen(conn.Config{}), conn.Config{})
		// This widens the window. mlx5's queue would then hold 160 KiB.
		c.echo(8*mib, 1)
		h.faults.SetScript(faulttest.Script{
			Completion: func(_ *faulttest.Stack, c *verbs.Completion) faulttest.Action {
				if c.Op == verbs.OpSend {
					return faulttest.Hold
				}
				return faulttest.Pass
			},
			Posted: func(_ verbs.QP, requests []verbs.SendRequest) {
				for _, r := range requests {
					for _, s := range r.Segments {
						inFlight += len(s.Bytes)
					}
				}
			},
		})
		bed.Must(t, c.Send(make([]byte, mib)))
		n.Advance(500 * time.Millisecond)
		if inFlight < 400*kib || inFlight > 512*kib {
			t.Errorf("%s has %d KiB in flight", profile, inFlight/kib)
		}
	}
}

func TestWindowIsReplacedBeforeItWearsOut(t *testing.T) {
	var bindsAtMaking []int
	binds, failing := 0, errors.New("the firmware is busy")
	n := newNetwork(t, verbs.RoCE)
	h := n.host(setup{profile: verbstest.MLX5, script: faulttest.Script{
		Call: func(_ *faulttest.Stack, name string, _ verbs.ID) error {
			if name != "AllocWindow" {
				return nil
			}
			bindsAtMaking = append(bindsAtMaking, binds)
			if len(bindsAtMaking) == 3 {
				return failing
			}
			return nil
		},
		Posted: func(_ verbs.QP, requests []verbs.SendRequest) {
			for _, r := range requests {
				if r.Op == verbs.OpBind {
					binds++
				}
			}
		},
	}})
	c := h.dial(n.host(setup{}).listen(conn.Config{OnMessage: func(*conn.Conn, conn.Message) {}}), conn.Config{ReadThreshold: 8 * kib})
	message := conn.Op{Kind: conn.OpSend, Local: []conn.Slice{region(t, 16*kib, 0).All()}}
	for range 600 {
		bed.Must(t, c.Do(bed.Context(t), message))
	}
	// A window lasts 255 binds. Only the first, and the one whose making failed, are waited for.
	want := []int{0, 63, 255 + 63, 2 * 255, 2*255 + 63}
	if !slices.Equal(bindsAtMaking, want) || binds != 600 || h.faults.Live().Windows > 2 {
		t.Errorf("%d windows are left of those made after %v of %d binds", h.faults.Live().Windows, bindsAtMaking, binds)
	}
}

func ackTimeoutOf(t *testing.T, cfg conn.Config) time.Duration {
	var status verbs.QPStatus
	n := newNetwork(t, verbs.RoCE)
	h := n.host(setup{script: faulttest.Script{
		Posted: func(q verbs.QP, _ []verbs.SendRequest) { status, _ = q.Query() },
	}})
	h.dial(n.host(setup{}).listen(cfg), cfg).echo(64, 1)
	return 4096 * time.Nanosecond << status.ACKTimeout
}

// A heartbeat goes every third of the timeout, and its resend must fit in the rest. But the
// device must not give up, after its eight tries, sooner than the connection would.
func TestLostHeartbeatIsResentInTime(t *testing.T) {
	for _, silence := range []time.Duration{300 * time.Millisecond, time.Second, 1500 * time.Millisecond, 2 * time.Second} {
		wait := ackTimeoutOf(t, conn.Config{HeartbeatTimeout: silence})
		if silence/3+wait >= silence || 8*wait < silence {
			t.Errorf("for a timeout of %v, the device resends after %v", silence, wait)
		}
	}
}

// bnxt_re would lose a shared receive whenever a connection broke in the middle of a frame.
func TestBnxtREGetsNoSharedReceiveQueue(t *testing.T) {
	n := newNetwork(t, verbs.RoCE)
	server := n.host(setup{profile: verbstest.BnxtRE})
	c := n.host(setup{}).dial(server.listen(conn.Config{}), conn.Config{})
	c.echo(10_000, 3)
	if server.faults.Live().SRQs != 0 {
		t.Error("it has one")
	}
	c.Abort()
	n.until("its receives are back", func() bool { return server.usage().Pool.InUse == 0 })
}

func TestPinReachesAPortThatOnlyPairingDoes(t *testing.T) {
	s := newDialSite(t)
	h, _ := s.twoHosts()
	bed.Must(t, region(t, kib, 0).Pin(bed.Context(t), h.Reactor))
	usage, err := h.Usage(bed.Context(t))
	if err != nil || len(usage) != 2 || usage[0].Regions != 1 || usage[1].Regions != 1 {
		t.Errorf("the adapter and the fallback have %+v, %v", usage, err)
	}
}
