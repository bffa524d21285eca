//go:build linux && rdmavm

package programs

import (
	"fmt"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// shell runs a script, whose last command is given words as its arguments.
func shell(t *testing.T, script string, words ...string) *process.Process {
	t.Helper()
	if !testenv.InGuest() {
		t.Fatal("this test runs only under tests/vm/run")
	}
	return start(t, append([]string{"sh", "-ec", script + ` "$@"`, "sh"}, words...))
}

func limited(t *testing.T, kib int, words []string) *process.Process {
	t.Helper()
	return shell(t, fmt.Sprintf("ulimit -l %d; exec setpriv --bounding-set -ipc_lock", kib), words...)
}

func TestLowLockedMemory(t *testing.T) {
	for _, form := range []string{"client", "server"} {
		fails(t, limited(t, 64, words(t, form, "-addr", testenv.HostPort(7471))), "limit of 64 KiB is too low", "FAIL  register", "ulimit")
	}
}

func TestTheUsualLockedMemoryIsEnough(t *testing.T) {
	// Without an address it takes the first device, and other suites change their order.
	bothEnds := words(t, "", "-quick", "-addr", testenv.HostPort(0))
	process.Contains(t, limited(t, 8<<10, bothEnds).Succeeds(),
		"warn  locked memory", "8 MiB is low", "with more locked memory it would try more", "to "+testenv.Device()+" port 1")
}

func TestDeviceThatIsDown(t *testing.T) {
	driver := strings.TrimSuffix(testenv.Device(), "0")
	shell(t, "ip link add down0 type dummy; ip addr add 10.77.0.1/24 dev down0; rdma link add isdown type "+driver+" netdev down0").Succeeds()
	defer func() { shell(t, "rdma link delete isdown; ip link delete down0").Succeeds() }()
	for form, addr := range map[string]string{"client": "10.77.0.2:7471", "server": "10.77.0.1:7471"} {
		fails(t, start(t, words(t, form, "-addr", addr)), "isdown port 1 is down", "FAIL", "ip link set down0 up")
	}
}

func TestContainerWithoutDeviceNodes(t *testing.T) {
	p := shell(t, `exec unshare --mount sh -ec 'mount -t tmpfs none /dev/infiniband; exec "$@"' sh`, words(t, "")...)
	fails(t, p, "FAIL  provider", "--device /dev/infiniband")
	if strings.Contains(p.Out.String(), "ib_uverbs") {
		t.Errorf("the advice is for a host:\n%s", &p.Out)
	}
}

func TestDifferentTransports(t *testing.T) {
	if testenv.OnSIW() {
		_, addr := server(t)
		process.Contains(t, client(t, addr, "-quick", "-provider", "iwarp").Succeeds(), "to siw0 port 1", "lent from here")
		return
	}
	_, addr := server(t)
	fails(t, client(t, addr, "-provider", "iwarp"), "(iWARP) and the server rxe0 port 1 (RoCE)", "the same -provider")
}

// Soft-RoCE stays in the first network namespace, so the two hosts are the ends of
// a veth pair.
func TestDifferentMTUs(t *testing.T) {
	if testenv.OnSIW() {
		t.Skip("on iWARP, TCP settles the MTU")
	}
	shell(t, `ip link add name mtu0 mtu 9000 type veth peer name mtu1 mtu 1500
		for i in 0 1; do
			ip address add 10.78.0.1$i/24 dev mtu$i
			echo 1 >/proc/sys/net/ipv4/conf/mtu$i/accept_local
			ip link set mtu$i up
			rdma link add rxe_mtu$i type rxe netdev mtu$i
		done; true`).Succeeds()
	s := start(t, words(t, "server", "-addr", "10.78.0.11:7471"))
	c := client(t, s.Listening(), "-source", "mtu0")
	fails(t, c, "FAIL  MTU", "RDMA 4096 here and 1024 on the server; interfaces 9000 and 1500", "ip link set INTERFACE mtu", "\nServer\n")
	shell(t, "ip link set mtu0 mtu 1500").Succeeds()
	passes(t, client(t, s.Listening(), "-source", "10.78.0.10", "-quick", "-json"))
	stop(s)
	shell(t, "rdma link delete rxe_mtu0; rdma link delete rxe_mtu1; ip link delete mtu0").Succeeds()
}
