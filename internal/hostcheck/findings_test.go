package hostcheck

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// The files of a machine with one device, in the groups that go missing together.
var (
	inSysfs = []string{"sys/class/infiniband/dev/node_type"}
	modules = []string{"sys/class/infiniband_verbs/abi_version", "sys/class/infiniband_verbs/uverbs0/ibdev", "sys/class/misc/rdma_cm/dev"}
	nodes   = []string{"dev/infiniband/uverbs0", "dev/infiniband/rdma_cm"}
	docker  = []string{".dockerenv"}
)

// machine makes a host of files, each given as PATH or PATH=TEXT.
func machine(t *testing.T, groups ...[]string) Host {
	t.Helper()
	h := Host{root: t.TempDir(), LockedMemory: Unlimited}
	for _, group := range groups {
		for _, file := range group {
			path, text, _ := strings.Cut(file, "=")
			path = filepath.Join(h.root, path)
			err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text+"\n"), 0o600))
			if err != nil {
				t.Fatal(err)
			}
		}
	}
	h.Container = h.hasContainerMark()
	return h
}

func (h Host) withPort(transport verbs.Transport, p verbs.PortInfo) Host {
	h.Devices = []verbs.DeviceInfo{{Name: "dev", Transport: transport, Ports: []verbs.PortInfo{p}}}
	return h
}

func (h Host) withLimit(limit uint64) Host {
	h.LockedMemory = limit
	return h
}

func (h Host) failing(err error) Host {
	h.Err = err
	return h
}

// wantProblems wants each phrase among the problems, or none if it starts with
// "!". With no phrase it wants no problem.
func wantProblems(t *testing.T, h Host, phrases ...string) {
	t.Helper()
	found := Problems(h.Findings())
	got := fmt.Sprint(found)
	if len(phrases) == 0 && len(found) > 0 {
		t.Errorf("got %s, want no problem", got)
	}
	for _, phrase := range phrases {
		text, absent := strings.CutPrefix(phrase, "!")
		if strings.Contains(got, text) == absent {
			t.Errorf("got %s, want %q", got, phrase)
		}
	}
}

func TestEachProblemHasItsRemedy(t *testing.T) {
	h := machine(t, inSysfs, modules, nodes)
	wantProblems(t, h.withPort(verbs.InfiniBand, verbs.PortInfo{}), "subnet manager")
	wantProblems(t, h.withPort(verbs.RoCE, verbs.PortInfo{Interface: "eth1"}), "ip link set eth1 up")
	wantProblems(t, h.withPort(verbs.RoCE, verbs.PortInfo{Active: true}), "has no IP address")
	wantProblems(t, h.withPort(verbs.InfiniBand, verbs.PortInfo{Active: true}))
	wantProblems(t, h.withPort(verbs.RoCE, verbs.PortInfo{Active: true, Addrs: []netip.Addr{netip.IPv6Loopback()}}))
	wantProblems(t, h.withLimit(64<<10), "64 KiB is too low")
	wantProblems(t, h.withLimit(8<<20), "8 MiB is low")
	wantProblems(t, h.withLimit(Unlimited))
	wantProblems(t, h.failing(ibv.ErrNotBuilt), "-tags ibverbs")
	wantProblems(t, h.failing(errors.New("no driver")), "no driver", "ibverbs-providers")
	wantProblems(t, machine(t, inSysfs), "modprobe -a ib_uverbs", "!container")
	wantProblems(t, machine(t, inSysfs, modules[:2], nodes[:1]), "rdma_cm", "modprobe", "!container")
}

func TestADownPortIsNamedByItsInterfaceInSysfs(t *testing.T) {
	for _, file := range []string{"parent=eth7", "device/net/eth7/mtu"} {
		h := machine(t, modules, nodes, []string{"sys/class/infiniband/dev/" + file})
		wantProblems(t, h.withPort(verbs.RoCE, verbs.PortInfo{}), "ip link set eth7 up")
	}
}

func TestAnUnusableDeviceGivesOnlyItsReason(t *testing.T) {
	h := machine(t, inSysfs, modules, nodes).withPort(verbs.RoCE, verbs.PortInfo{Active: true})
	h.Devices[0].Unusable = "RoCE is switched off"
	wantProblems(t, h, "dev is unusable: RoCE is switched off", "!address")
}

func TestEachAddressNeedsAGID(t *testing.T) {
	port := verbs.PortInfo{Number: 1, Active: true, Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("fe80::1%eth0")}}
	with := func(value, kind string) Host {
		const folder = "sys/class/infiniband/dev/ports/1/"
		return machine(t, modules, nodes, []string{folder + "gids/3=" + value, folder + "gid_attrs/types/3=" + kind}).withPort(verbs.RoCE, port)
	}
	const mapped = "0000:0000:0000:0000:0000:ffff:c000:0201"
	good := with(mapped, "RoCE v2")
	wantProblems(t, good)
	if !strings.Contains(fmt.Sprint(good.Findings()), "192.0.2.1 at index 3") {
		t.Errorf("the GID is not among %v", good.Findings())
	}
	wantProblems(t, with(mapped, "IB/RoCE v1"), "only a RoCE v1 GID for 192.0.2.1")
	wantProblems(t, with("0000:0000:0000:0000:0000:0000:0000:0000", ""), "no GID for 192.0.2.1")
	wantProblems(t, with("fe80:0000:0000:0000:0000:0000:0000:0000", "").withPort(verbs.InfiniBand, port), "no GID", "subnet manager")
}

func TestAContainerGetsAdviceForAContainer(t *testing.T) {
	unreachable := errors.New("install ibverbs-providers, and load the module ib_uverbs")
	// Missing nodes tell of a container even where its runtime leaves no mark.
	for _, mark := range [][]string{docker, nil} {
		h := machine(t, inSysfs, modules, mark)
		wantProblems(t, h.failing(unreachable), "--device /dev/infiniband", "provider iwarp", "!ibverbs-providers", "!ib_uverbs")
		wantProblems(t, h.failing(ibv.ErrNotBuilt), "--device /dev/infiniband", "-tags ibverbs")
	}
	wantProblems(t, machine(t, inSysfs, modules, nodes[:1], docker), "rdma_cm", "--device /dev/infiniband", "!modprobe")
	wantProblems(t, machine(t, inSysfs, docker), "rdma_ucm` on the container's host", "--device /dev/infiniband")
	wantProblems(t, machine(t, docker).failing(verbs.ErrNoDevice), "no RDMA device", "on the container's host")

	h := machine(t, inSysfs, modules, nodes, docker, []string{"sys/class/infiniband_verbs/uverbs1/ibdev"})
	wantProblems(t, h)
	wantProblems(t, h.withPort(verbs.RoCE, verbs.PortInfo{Active: true}), "--network host", "!ip addr add")
	wantProblems(t, h.withPort(verbs.RoCE, verbs.PortInfo{}), "up` on the container's host")
	wantProblems(t, h.withLimit(64<<10), "--ulimit memlock=-1", "!limits.conf")
}
