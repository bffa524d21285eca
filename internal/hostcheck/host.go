// Package hostcheck looks at a machine's RDMA set-up and says what to change. It
// serves cmd/rdmacheck and examples/devices.
package hostcheck

import (
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/ibv"
)

// Host is what a machine has.
type Host struct {
	// Devices and Err are the results of ibv.Devices.
	Devices []verbs.DeviceInfo
	Err     error
	// LockedMemory is the process's limit in bytes, or Unlimited.
	LockedMemory uint64
	Container    bool

	// root is where /sys and /dev are found.
	root string
}

// Inspect looks at this machine. It opens every device, and so may block.
func Inspect() Host {
	h := Host{LockedMemory: LockedMemory(), root: "/"}
	h.Devices, h.Err = ibv.Devices()
	h.Container = h.hasContainerMark() || cmp.Or(os.Getenv("container"), os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("APPTAINER_CONTAINER")) != ""
	return h
}

// hasContainerMark looks for the files of Docker, Podman and systemd.
func (h Host) hasContainerMark() bool {
	return slices.ContainsFunc([]string{".dockerenv", "run/.containerenv", "run/systemd/container"}, func(mark string) bool {
		_, err := os.Stat(filepath.Join(h.root, mark))
		return err == nil
	})
}

// Kernel returns the release of the running Linux, or nothing on another system.
func Kernel() string { return Host{root: "/"}.read("proc/sys/kernel/osrelease") }

const deviceClass = "sys/class/infiniband"

// read returns a small file's text, or nothing if it cannot be read.
func (h Host) read(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(h.root, filepath.Join(path...)))
	return strings.TrimSpace(string(text))
}

// list returns the names in a folder, or none if it cannot be read.
func (h Host) list(path ...string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(h.root, filepath.Join(path...)))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func portFolder(d verbs.DeviceInfo, p verbs.PortInfo) string {
	return filepath.Join(deviceClass, d.Name, "ports", strconv.Itoa(p.Number))
}

// interfaceOf also finds the interface of a port that is down, which has lost the
// GIDs by which the provider knows it.
func (h Host) interfaceOf(d verbs.DeviceInfo, p verbs.PortInfo) string {
	var only string
	names := h.list(deviceClass, d.Name, "device/net")
	if len(names) == 1 {
		only = names[0]
	}
	return cmp.Or(p.Interface, h.read(deviceClass, d.Name, "parent"), only, "INTERFACE")
}

// gid is an entry of a port's GID table. On RoCE its value is an IP address.
type gid struct {
	index  string
	value  netip.Addr
	roceV2 bool
}

// gids returns the entries in use, and whether the table could be read.
func (h Host) gids(d verbs.DeviceInfo, p verbs.PortInfo) (used []gid, known bool) {
	folder := portFolder(d, p)
	indices := h.list(folder, "gids")
	for _, index := range indices {
		value, err := netip.ParseAddr(h.read(folder, "gids", index))
		// An unused entry has no GUID in its second half.
		raw := value.As16()
		if err == nil && [8]byte(raw[8:]) != [8]byte{} {
			used = append(used, gid{index, value.Unmap(), h.read(folder, "gid_attrs/types", index) == "RoCE v2"})
		}
	}
	return used, len(indices) > 0
}
