//go:build linux && rdmavm

package failure

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// shell runs a script that changes the machine, which must be the guest.
func shell(t *testing.T, format string, args ...any) string {
	t.Helper()
	if !testenv.InGuest() {
		t.Fatal("this test runs only under tests/vm/run")
	}
	return process.New(t, "sh", "-ec", fmt.Sprintf(format, args...)).Start().Succeeds()
}

func withPort(host string, of *conn.Listener) string {
	return netip.AddrPortFrom(netip.MustParseAddr(host), of.Addr().Port()).String()
}

func TestKernelDeviceRemovedUnderLoadServesAgainWhenAdded(t *testing.T) {
	testenv.CheckLeaks(t)
	l := startLoad(t, plainSide(t), plainSide(t), testenv.Addr(), conn.Config{})
	removed := testenv.RemoveDevice(t)
	if l.fails(t, verbs.DeviceRemoved) == 0 {
		t.Error("no connection names the removal")
	}
	removed()
	l.leavesTheDevice(t)
	l.halts(t)
	testenv.AddDevice(t)
	l.flows(t)
	l.finish(t)
}

func TestKernelPortLostUnderLoadServesAgainWhenUp(t *testing.T) {
	l := startLoad(t, plainSide(t), plainSide(t), testenv.Addr(), conn.Config{HandshakeTimeout: 3 * time.Second})
	up := func() { shell(t, "ip link set %s up", testenv.Netdev()) }
	defer up()
	shell(t, "echo 1 >/proc/sys/net/ipv6/conf/%[1]s/keep_addr_on_down; ip link set %[1]s down", testenv.Netdev())
	if l.fails(t, verbs.PortDown) == 0 {
		t.Error("no connection names the port")
	}
	up()
	// Soft-RoCE's management QP can fail for good, and then no program connects.
	if strings.Contains(shell(t, "rdma resource show qp link %s/1", testenv.Device()), "GSI state ERR") {
		t.Log("replacing the device")
		testenv.RemoveDevice(t)()
		testenv.AddDevice(t)
	}
	l.flows(t)
	l.finish(t)
}

func TestKernelAddressLostUnderLoadServesAgainWhenBack(t *testing.T) {
	second := testenv.Addr().Next()
	change := func(verb string) { shell(t, "ip address %s %v/32 dev %s", verb, second, testenv.Netdev()) }
	change("add")
	defer change("delete")
	client, server := plainSide(t), plainSide(t)
	spared := connect(t, client, server, conn.Config{}, echo)
	l := startLoad(t, client, server, second, conn.Config{HeartbeatTimeout: 4 * time.Second, HandshakeTimeout: 3 * time.Second})
	change("delete")
	// siw raises no event, and leaves it to the heartbeats.
	if l.fails(t, verbs.AddressChanged) == 0 && spared.Client.Info().Transport != verbs.IWARP {
		t.Error("no connection names the address")
	}
	l.halts(t)
	stillEchoes(t, spared.Client)
	change("add")
	l.flows(t)
	spared.Client.Abort()
	bed.Must(t, spared.Listener.Close())
	l.finish(t)
}

func TestKernelDevicesShareAWildcardListenerAndAreLostApart(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := plainSide(t), plainSide(t)
	cfg := echo
	accepted := bed.Record(&cfg)
	ln, err := conn.Listen(server.Reactor, ":0", cfg)
	bed.Must(t, err)
	reach := func(device, host string) bed.End {
		end := dial(t, client, withPort(host, ln), conn.Config{})
		got := bed.Receive(t, accepted.Opened).Info().Device
		if got != device {
			t.Errorf("the dial of %s came in on %s, not %s", host, got, device)
		}
		stillEchoes(t, end)
		return end
	}
	ends := map[string]bed.End{"rxe0": reach("rxe0", "192.0.2.1"), "siw0": reach("siw0", "198.51.100.1"), "rxe1": reach("rxe1", "2001:db8:3::1")}

	testenv.RemoveDevice(t)()
	bed.Receive(t, ends[testenv.Device()].Done())
	delete(ends, testenv.Device())
	stillEchoes(t, slices.Collect(maps.Values(ends))...)
	testenv.AddDevice(t)
	reach(testenv.Device(), testenv.Addr().String())
}

// The other machine is a network namespace, which only iWARP can reach.
func TestKernelLoopbackListenerAdmitsNoOtherMachine(t *testing.T) {
	if !testenv.OnSIW() {
		t.Skip("Soft-RoCE stays in the first network namespace")
	}
	const near = "192.168.78.1"
	shell(t, `ip netns add far; ip link add near0 type veth peer name far0 netns far
		ip address add %s/24 dev near0; ip link set near0 up
		ip -n far address add 192.168.78.2/24 dev far0; ip -n far link set far0 up
		rdma link add siw8 type siw netdev near0`, near)
	kernel, embedded := plainSide(t).Reactor, bed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	defer shell(t, "rdma link delete siw8; ip link delete near0; ip netns delete far")
	for _, r := range []*reactor.Reactor{kernel, embedded} {
		for host, admitted := range map[string]bool{"0.0.0.0": true, "127.0.0.1": false} {
			var asked atomic.Bool
			ln, err := conn.Listen(r, host+":0", conn.Config{OnMessage: bed.Echo, OnRequest: func(r *conn.Request) {
				asked.Store(true)
				_ = r.Accept(nil)
			}})
			bed.Must(t, err)
			far := process.New(t, "ip", "netns", "exec", "far", testenv.Example(t, "echo"),
				"client", "-provider", "iwarp", "-addr", withPort(near, ln), "-n", "1", "-timeout", "3s").Start()
			if admitted {
				far.Succeeds()
			} else {
				far.Fails(1)
			}
			if asked.Load() != admitted {
				t.Errorf("%s on %s was asked: %v", r.Provider(), host, asked.Load())
			}
			bed.Must(t, ln.Close())
		}
	}
}

func TestKernelLockedMemoryLimitIsNamedAndSparesThoseConnected(t *testing.T) {
	if !isolated(t, "setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=4194304") {
		return
	}
	named := func(err error) {
		t.Helper()
		if !errors.Is(err, verbs.ErrLockedMemory) {
			t.Fatalf("got %v", err)
		}
		process.Contains(t, err.Error(), "locked-memory limit", "4096 KiB", "ulimit -l")
	}
	client, server := plainSide(t), plainSide(t)
	p := connect(t, client, server, conn.Config{}, echo)
	var regions []*conn.Region
	var err error
	for err == nil && len(regions) < 20 {
		regions = append(regions, register(t, make([]byte, 256<<10), conn.RemoteRead))
		_, err = p.Client.Describe(bed.Context(t), regions[len(regions)-1].All())
	}
	named(err)

	// It cannot be lent, and so is split.
	large := bed.Payload(1, 512<<10)
	bed.Must(t, p.Client.Send(large))
	p.Client.Expect(t, large)
	named(dialOnce(t, plainSide(t), p.Listener))
	fresh := bed.Listen(t, plainSide(t).Reactor, echo)
	rejected, ok := errors.AsType[*conn.RejectedError](dialOnce(t, client, fresh))
	if !ok || rejected.Final {
		t.Errorf("a listener that has no pool yet answers %v", rejected)
	}

	for _, r := range regions {
		bed.Must(t, r.Release(bed.Context(t)))
	}
	stillEchoes(t, p.Client, dial(t, client, fresh.Addr().String(), conn.Config{}))
}
