//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// scanPeriod bounds how long a removal goes unnoticed when no id is bound to
// the device. Software devices announce theirs to bound ids alone, and an id
// can be bound only to a device that still has an address.
const scanPeriod = time.Second

// seen remembers the devices that librdmacm, whose contexts belong to the whole
// process, may be holding open.
var seen = struct {
	sync.Mutex
	nodes map[string]os.FileInfo
}{nodes: map[string]os.FileInfo{}}

// stillThere tells a sysfs node from a later one of the same name.
func stillThere(path string, node os.FileInfo) bool {
	now, err := os.Stat(path)
	if err != nil {
		return !os.IsNotExist(err)
	}
	return os.SameFile(node, now)
}

// deviceVanished reports whether a device has gone since the last call.
func deviceVanished() bool {
	seen.Lock()
	defer seen.Unlock()
	vanished := false
	for path, node := range seen.nodes {
		if !stillThere(path, node) {
			delete(seen.nodes, path)
			vanished = true
		}
	}
	for path, node := range deviceNodes() {
		if seen.nodes[path] == nil {
			seen.nodes[path] = node
		}
	}
	return vanished
}

func deviceNodes() map[string]os.FileInfo {
	nodes := map[string]os.FileInfo{}
	paths, _ := filepath.Glob("/sys/class/infiniband_verbs/uverbs*")
	for _, path := range paths {
		node, err := os.Stat(path)
		if err == nil {
			nodes[path] = node
		}
	}
	return nodes
}

// rescan makes librdmacm close its context on each removed device, now or with
// the device's last id. The kernel waits for that. None of our objects live on
// those contexts.
func rescan() {
	list, _ := openCMDevices()
	freeCMDevices(list)
}

// openCMDevices has librdmacm open every device, and returns their sysfs paths too. They go on
// record at once, because a device can come and go between two scans.
func openCMDevices() (list **C.struct_ibv_context, paths []string) {
	list = C.rr_get_devices()
	for entry := list; entry != nil && *entry != nil; {
		paths = append(paths, C.GoString(&(*entry).device.dev_path[0]))
		entry = (**C.struct_ibv_context)(unsafe.Add(unsafe.Pointer(entry), unsafe.Sizeof(*entry)))
	}
	seen.Lock()
	defer seen.Unlock()
	for _, path := range paths {
		_, known := seen.nodes[path]
		if !known {
			// One that has gone already has no node, and so counts as vanished.
			seen.nodes[path], _ = os.Stat(path)
		}
	}
	return list, paths
}

func freeCMDevices(list **C.struct_ibv_context) {
	if list != nil {
		C.rdma_free_devices(list)
	}
}

func (s *stack) rescanIfNeeded() {
	if deviceVanished() {
		s.offload(verbs.LaneTeardown, rescan, nothing)
	}
}

// scan looks for devices that have come or gone, and for sockets that siw has lost.
func (s *stack) scan() {
	s.scanTimer.Reset(scanPeriod)
	_ = s.watch.Want(verbs.Readable)
	// This finds a change of credentials before a client does.
	s.fetchEvents()
	s.rescanIfNeeded()
	for _, d := range s.devices {
		if d.node != nil && !stillThere(d.nodePath, d.node) {
			d.remove()
		}
	}
	nodes := deviceNodes()
	if !maps.EqualFunc(nodes, s.nodes, os.SameFile) {
		s.nodes, s.nodesChanged = nodes, true
		s.refresh()
	}
	s.checkSockets()
}

// noteHeld has the next scan renew cmDevices if that holds a device which no scan has seen.
// It may be gone by then, and its removal would wait for us for ever.
func (s *stack) noteHeld(paths []string) {
	for _, path := range paths {
		_, scanned := s.nodes[path]
		if !scanned {
			s.nodes[path] = nil
		}
	}
}

// remove handles the first news of the device's removal.
func (d *device) remove() {
	if d.removed {
		return
	}
	d.removed, d.lost = true, true
	for id := range d.stack.guarded {
		id.forgetSockets(d)
	}
	d.stack.offload(verbs.LaneTeardown, rescan, nothing)
	d.raise(verbs.DeviceEvent{Kind: verbs.DeviceRemoved})
	d.closeIfUnused()
}
