package simulated

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// usualLimit is the default of ulimit -l on current Linux.
const usualLimit = 8 * mib

func TestIdleConnectionsFitInTheUsualLimitOnMLX5(t *testing.T) {
	const promised, size = 150, 64
	inline := 0
	n := newNetwork(t, verbs.RoCE)
	near := n.host(setup{profile: verbstest.MLX5, lockedMemory: usualLimit, script: faulttest.Script{
		Posted: func(_ verbs.QP, requests []verbs.SendRequest) {
			for _, r := range requests {
				if r.Flags&verbs.Inline != 0 && len(r.Segments) > 0 && len(r.Segments[0].Bytes) >= size {
					inline++
				}
			}
		},
	}})
	far := n.host(setup{profile: verbstest.MLX5, lockedMemory: usualLimit})
	addr := far.listen(conn.Config{})
	var clients []*client
	for range promised {
		clients = append(clients, near.dial(addr, conn.Config{}))
	}
	for _, c := range clients {
		c.echo(size, 1)
	}
	if inline != promised {
		t.Errorf("%d of %d messages were sent inline", inline, promised)
	}
	for _, h := range []*profiledHost{near, far} {
		// This is the formula of docs/adapters.md.
		poolBytes, doorbells := h.usage().Pool.Buffers*4*kib, (promised+2+63)/64*4*kib
		got, want := h.strict.Pinned(), 1280*kib+promised*16*kib+doorbells+poolBytes
		if got != want || poolBytes > 4*mib {
			t.Errorf("%d KiB are pinned, %d of them by the pool; want %d", got/kib, poolBytes/kib, want/kib)
		}
	}
	t.Logf("%d connections pin %d KiB", promised, far.strict.Pinned()/kib)
}

func TestLockedMemoryLimitRefusesNewcomersAndSparesTheRest(t *testing.T) {
	for _, profile := range usable {
		t.Run(string(profile), func(t *testing.T) {
			n := newNetwork(t, profile.Transport())
			near, addr := n.host(setup{profile: profile, lockedMemory: usualLimit}), n.host(setup{}).listen(conn.Config{})
			var clients []*client
			for {
				c, err := near.tryDial(addr, conn.Config{})
				if err != nil {
					if !errors.Is(err, verbs.ErrLockedMemory) || len(clients) < 40 {
						t.Fatalf("after %d connections: %v", len(clients), err)
					}
					break
				}
				clients = append(clients, c)
				if len(clients) == 1000 {
					t.Fatal("the limit was never reached")
				}
			}
			t.Logf("%d idle connections fit", len(clients))
			clients[0].echo(10_000, 3)
			// A large message cannot be registered now, and must still arrive.
			clients[0].echo(mib, 1)
			for _, c := range clients[1:] {
				bed.Must(t, c.Close())
			}
			n.Advance(2 * time.Second)
			near.dial(addr, conn.Config{}).echo(10_000, 3)
		})
	}
}

func TestQueuesThatDoNotFitAreMadeSmaller(t *testing.T) {
	// The first CQ takes 1,024 KiB and its SRQ 256.
	for name, limit := range map[string]int{"the SRQ": 1200 * kib, "the CQ": 800 * kib, "the next CQ too": 250 * kib} {
		t.Run(name, func(t *testing.T) {
			n := newNetwork(t, verbs.RoCE)
			small := reactor.Config{Pool: pool.Config{MaxBytes: 128 * kib}}
			server := n.host(setup{profile: verbstest.MLX5, lockedMemory: limit, reactor: small})
			n.host(setup{}).dial(server.listen(conn.Config{}), conn.Config{}).echo(10_000, 3)
			u := server.usage()
			if u.CQs != 1 {
				t.Errorf("a CQ that had no SRQ was kept: %+v", u)
			}
		})
	}
}

func TestInflatedCQLeavesRoomForManagedConnections(t *testing.T) {
	n := newNetwork(t, verbs.RoCE)
	near, server := n.host(setup{}), n.host(setup{profile: verbstest.BnxtRE})
	addr := server.listen(conn.Config{})
	for range 42 {
		near.dial(addr, conn.Config{}).echo(100, 1)
	}
	live := server.faults.Live()
	if live.CQs != 1 {
		t.Errorf("got %+v", live)
	}
}

func region(t *testing.T, size int, access conn.Access) *conn.Region {
	r, err := conn.Register(make([]byte, size), access)
	bed.Must(t, err)
	t.Cleanup(func() { _ = r.Close() })
	return r
}

func TestPinShowsTheLimitBeforeAnyConnection(t *testing.T) {
	n, ctx := newNetwork(t, verbs.RoCE), bed.Context(t)
	h := n.host(setup{profile: verbstest.MLX5, lockedMemory: usualLimit})
	err := region(t, 9*mib, 0).Pin(ctx, h.Reactor)
	if !errors.Is(err, verbs.ErrLockedMemory) || !strings.Contains(err.Error(), "ulimit -l") {
		t.Errorf("got %v", err)
	}

	h.node.AddDevice(n.last.Next().Next())
	r := region(t, mib, 0)
	for range 2 {
		bed.Must(t, r.Pin(ctx, h.Reactor))
		if h.strict.Pinned() != 2*mib {
			t.Fatalf("%d KiB are pinned on two devices", h.strict.Pinned()/kib)
		}
	}
	c := h.dial(n.host(setup{}).listen(conn.Config{}), conn.Config{})
	bed.Must(t, c.Do(ctx, conn.Op{Kind: conn.OpSend, Local: []conn.Slice{r.Slice(0, 1000)}}))
	got := h.usage().Regions
	if got != 2 {
		t.Errorf("after its first use the region has %d registrations", got)
	}

	bed.Must(t, r.Close())
	n.until("the region is deregistered", func() bool { return h.usage().Regions == 0 })
	err = r.Pin(ctx, h.Reactor)
	if !errors.Is(err, conn.ErrInvalid) {
		t.Errorf("a released region gives %v", err)
	}
}

func TestUnusableDeviceIsRefusedWithTheReason(t *testing.T) {
	for profile, reason := range map[verbstest.Profile]string{verbstest.EFA: "no reliable", verbstest.MLX5NoRoCE: "RoCE is switched off"} {
		n, ctx := newNetwork(t, profile.Transport()), bed.Context(t)
		alone := verbstest.NewStrict(t, n.AddNode(n.transport, netip.MustParseAddr("198.51.100.1")).Provider(), profile, 0)
		_, err := reactor.New(reactor.Config{Provider: alone})
		if err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("%s: a reactor with no other device gives %v", profile, err)
		}
		n.Advance(time.Second)

		// A reactor starts if some device is usable then.
		usableAtFirst := faulttest.Script{Describe: func(info *verbs.DeviceInfo) { info.Unusable = "" }}
		bad, good := n.host(setup{profile: profile, script: usableAtFirst}), n.host(setup{})
		bad.faults.SetScript(faulttest.Script{})
		_, dialErr := conn.Dial(ctx, bad.Reactor, good.listen(conn.Config{}), conn.Config{})
		for _, err := range []error{dialErr, region(t, kib, 0).Pin(ctx, bad.Reactor)} {
			if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), reason) {
				t.Errorf("%s: got %v", profile, err)
			}
		}
		_, err = good.tryDial(bad.listen(conn.Config{}), conn.Config{})
		if err == nil {
			t.Errorf("%s accepted a connection", profile)
		}
		all, err := bad.Devices(ctx)
		if err != nil || !strings.Contains(all[0].Unusable, reason) {
			t.Errorf("%s is described as %+v, %v", profile, all, err)
		}
	}
}
