//go:build linux && rdmavm

package programs

import (
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// confined runs an example, with its arguments, as the last words of a shell
// script that has its own mounts.
func confined(t *testing.T, script, command string) *process.Process {
	t.Helper()
	needGuest(t)
	words := strings.Fields(command)
	words[0] = testenv.Example(t, words[0])
	return process.New(t, "unshare", append([]string{"--mount", "sh", "-ec", script + ` "$@"`, "sh"}, words...)...).Start()
}

func needGuest(t *testing.T) {
	t.Helper()
	if !testenv.InGuest() {
		t.Fatal("this test runs only under tests/vm/run")
	}
}

func TestProvidersEchoWithEachOther(t *testing.T) {
	needGuest(t)
	if !testenv.OnSIW() {
		t.Skip("iWARP does not talk to RoCE")
	}
	for serving, dialling := range map[string]string{"ibv": "iwarp", "iwarp": "ibv"} {
		t.Run(dialling+" client", func(t *testing.T) {
			server, addr := echoServer(t, "-provider", serving)
			out := echo(t, "client", "-provider", dialling, "-addr", addr, "-n", "100", "-conns", "2", "-inflight", "8").Start().Succeeds()
			process.Contains(t, out, "200 messages")
			pipeThrough(t, echo(t, "client", "-provider", dialling, "-addr", addr, "-stdin"), 2e6)
			stop(server)
		})
	}
}

func TestHiddenDevices(t *testing.T) {
	const (
		unreachable = "mount -t tmpfs none /dev/infiniband; "
		absent      = unreachable + "mount -t tmpfs none /sys/class/infiniband; "
	)
	t.Run("absent", func(t *testing.T) {
		confined(t, absent+"exec", "echo server -provider ibv").Fails(1, "no RDMA device", "rdma link add")
		process.Contains(t, confined(t, absent+"exec", "devices").Succeeds(), "no RDMA device", "will use the provider any")
	})
	t.Run("unreachable", func(t *testing.T) {
		confined(t, unreachable+"exec", "echo server -provider ibv").Fails(1, "cannot use RDMA device", "/dev/infiniband")
		confined(t, unreachable+"exec", "devices -provider ibv").Fails(1, "RDMA is not usable", "/dev/infiniband")
		process.Contains(t, confined(t, unreachable+"exec", "echo").Succeeds(), "provider    iwarp", "cannot use RDMA device", "round trip")
	})
}

// A container has its own /dev and network, and sees the host's devices in sysfs.
func TestDevicesInAContainer(t *testing.T) {
	const marked = "export container=test; "
	t.Run("without nodes", func(t *testing.T) {
		p := confined(t, marked+"mount -t tmpfs none /dev/infiniband; exec", "devices -provider ibv")
		p.Fails(1, "--device /dev/infiniband")
		process.Contains(t, p.Out.String(), "--device /dev/infiniband")
		for _, forAHost := range []string{"ibverbs-providers", "ib_uverbs", "ip link set"} {
			all := p.Out.String() + p.Err.String()
			if strings.Contains(all, forAHost) {
				t.Errorf("the advice has %q:\n%s", forAHost, all)
			}
		}
	})
	t.Run("without the interface", func(t *testing.T) {
		out := confined(t, marked+"exec unshare --net", "devices").Succeeds()
		process.Contains(t, out, "rxe0 port 1 has no network interface in this container", "--network host")
		if strings.Contains(out, "ip addr add") {
			t.Errorf("the advice is to add an address:\n%s", out)
		}
	})
}

func TestLockedMemoryLimit(t *testing.T) {
	const limited = "ulimit -l 64; exec setpriv --bounding-set -ipc_lock"
	_, addr := echoServer(t)
	confined(t, limited, "echo client -provider ibv -addr "+addr).Fails(1, "locked-memory limit", "64 KiB", "ulimit -l")
	process.Contains(t, confined(t, limited, "devices").Succeeds(), "limit of 64 KiB is too low", "ulimit -l")
	process.Contains(t, confined(t, limited, "echo").Succeeds(), "provider    iwarp", "locked-memory limit")
}

func TestDevicesExplainsAPortThatIsDown(t *testing.T) {
	needGuest(t)
	shell := func(script string) { process.New(t, "sh", "-ec", script).Start().Succeeds() }
	shell("ip link add down0 type dummy; rdma link add siwdown type siw netdev down0")
	defer shell("rdma link delete siwdown; ip link delete down0")
	process.Contains(t, devices(t).Succeeds(), "siwdown port 1 is down", "ip link set down0 up")
}

func TestDevicesNamesTheStepThatFails(t *testing.T) {
	// The guest has no network card, and no route but to its own subnets.
	needGuest(t)
	devices(t, "-to", "[2001:db8:9::1]:7471", "-timeout", "2s").Fails(1, "resolving the address to a device failed")
}
