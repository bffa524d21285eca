package hostcheck

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rdmareactor/rdmareactor/internal/sysfs"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// Topic is what a finding is about.
type Topic string

// The topics.
const (
	TopicBuild        Topic = "build"
	TopicDevice       Topic = "device"
	TopicPort         Topic = "port"
	TopicGID          Topic = "GID"
	TopicNodes        Topic = "device nodes"
	TopicLockedMemory Topic = "locked memory"
	TopicInterface    Topic = "interface"
)

// Finding is one fact about a host.
type Finding struct {
	Topic Topic
	Fact  string
	// Advice says what to change, and is empty if all is well.
	Advice string
}

func (f Finding) String() string {
	if f.Advice == "" {
		return f.Fact
	}
	return f.Fact + ": " + f.Advice
}

// Problems keeps the findings that have advice.
func Problems(found []Finding) []Finding {
	return slices.DeleteFunc(slices.Clone(found), func(f Finding) bool { return f.Advice == "" })
}

// Findings describes the kernel's devices and what a program needs to use them.
func (h Host) Findings() (found []Finding) {
	built := !errors.Is(h.Err, ibv.ErrNotBuilt)
	if !built {
		found = append(found, Finding{TopicBuild, "the ibv provider is not built in, so no adapter can be used",
			"on Linux, install libibverbs-dev and librdmacm-dev, and build with cgo and -tags ibverbs"})
	}
	if errors.Is(h.Err, verbs.ErrNoDevice) {
		return append(found, Finding{TopicDevice, "there is no RDMA device", h.noDeviceAdvice()})
	}
	nodes := h.nodes()
	found = append(found, nodes)
	if h.Err != nil && built && nodes.Advice == "" {
		// With the nodes in order, the library is the likely cause.
		found = append(found, Finding{TopicDevice, h.Err.Error(), "check that rdma-core is installed, with a provider for this adapter (Debian's ibverbs-providers)"})
	}
	for _, d := range h.Devices {
		found = append(found, h.device(d)...)
	}
	return append(found, h.Memory())
}

func (h Host) noDeviceAdvice() string {
	advice := "load the adapter's driver, or make a software device with `rdma link add rxe0 type rxe netdev INTERFACE`"
	if h.Container {
		advice = "on the container's host, " + advice + "; if the host has a device, share its network or move the device here with `rdma dev set DEVICE netns NAME`"
	}
	return advice
}

// onHost adds where a command has to run, if that is not here.
func (h Host) onHost(command string) string {
	if h.Container {
		return "`" + command + "` on the container's host"
	}
	return "`" + command + "`"
}

func (h Host) device(d verbs.DeviceInfo) []Finding {
	if d.Unusable != "" {
		// No change to its ports or addresses would help.
		return []Finding{{TopicDevice, d.Name + " is unusable", d.Unusable}}
	}
	fact := fmt.Sprintf("%s (%s)", d.Name, d.Transport)
	for _, detail := range [][2]string{{"model", "hca_type"}, {"board", "board_id"}, {"firmware", "fw_ver"}} {
		value := h.read(deviceClass, d.Name, detail[1])
		if value != "" {
			fact += ", " + detail[0] + " " + value
		}
	}
	node, attached := sysfs.Class(filepath.Join(h.root, deviceClass)).Device(d.Name).NUMANode()
	if attached {
		fact += fmt.Sprintf(", NUMA node %d", node)
	}
	found := []Finding{{Topic: TopicDevice, Fact: fact}}
	for _, p := range d.Ports {
		port := h.port(d, p)
		found = append(found, port)
		if port.Advice == "" {
			found = append(found, h.gid(d, p)...)
		}
	}
	return found
}

func (h Host) port(d verbs.DeviceInfo, p verbs.PortInfo) Finding {
	link := h.interfaceOf(d, p)
	var fact, advice string
	switch {
	case !p.Active && d.Transport == verbs.InfiniBand:
		fact, advice = "is down", "check its cable, and that a subnet manager such as opensm runs"
	case !p.Active:
		fact, advice = "is down", "check its cable, and run "+h.onHost("ip link set "+link+" up")
	case len(p.Addrs) == 0 && d.Transport == verbs.InfiniBand:
		fact = fmt.Sprintf("is active, MTU %d; it has no IP address, so only pairing reaches it", p.MTU)
	case len(p.Addrs) == 0 && p.Interface == "" && h.Container:
		fact = "has no network interface in this container, which connecting needs"
		advice = "share the host's network (docker's --network host, or hostNetwork in Kubernetes), or give the container a macvlan or SR-IOV interface on that port"
	case len(p.Addrs) == 0:
		fact, advice = "has no IP address, which rdma_cm and routers need", "run `ip addr add ADDRESS/PREFIX dev "+link+"`"
	default:
		fact = fmt.Sprintf("is active, MTU %d", p.MTU)
		if p.Interface != "" {
			fact += ", interface " + p.Interface
		}
		rate := h.read(portFolder(d, p), "rate")
		if rate != "" {
			fact += ", " + rate
		}
	}
	return Finding{TopicPort, fmt.Sprintf("%s port %d %s", d.Name, p.Number, fact), advice}
}

// gid checks that an active port can be addressed. iWARP has no use for GIDs.
func (h Host) gid(d verbs.DeviceInfo, p verbs.PortInfo) []Finding {
	table, known := h.gids(d, p)
	if !known || d.Transport == verbs.IWARP {
		return nil
	}
	finding := func(fact, advice string) []Finding {
		return []Finding{{TopicGID, fmt.Sprintf("%s port %d has %s", d.Name, p.Number, fact), advice}}
	}
	if d.Transport == verbs.InfiniBand {
		if len(table) == 0 {
			return finding("no GID", "check that a subnet manager such as opensm runs")
		}
		return finding("the GID "+table[0].value.String(), "")
	}
	var listed []string
	for _, addr := range p.Addrs {
		addr = addr.WithZone("")
		at := slices.IndexFunc(table, func(g gid) bool { return g.value == addr && g.roceV2 })
		switch {
		case isLinkLocal6(addr):
			// Every interface has one, and few connections use it.
		case at >= 0:
			listed = append(listed, fmt.Sprintf("%v at index %s", addr, table[at].index))
		case slices.ContainsFunc(table, func(g gid) bool { return g.value == addr }):
			return finding("only a RoCE v1 GID for "+addr.String(), "that crosses no router and reaches no RoCE v2 peer; switch the adapter to RoCE v2 if it can")
		default:
			return finding("no GID for "+addr.String(), "its GID table is full or stale; remove the addresses that it does not need, and add this one again")
		}
	}
	if len(listed) == 0 {
		return finding("only link-local addresses", "run `ip addr add ADDRESS/PREFIX dev "+h.interfaceOf(d, p)+"`")
	}
	return finding("RoCE v2 GIDs for "+strings.Join(listed, ", "), "")
}

func isLinkLocal6(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() }
