//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// patrolPeriod bounds how long a removal goes unnoticed when no id is bound to
// the device. Software devices announce theirs to bound ids alone, and an id
// can be bound only to a device that still has an address.
const patrolPeriod = time.Second

// seen remembers the devices that librdmacm, whose contexts belong to the whole
// process, may be holding open.
var seen struct {
	sync.Mutex
	nodes map[string]os.FileInfo
}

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
	if seen.nodes == nil {
		seen.nodes = map[string]os.FileInfo{}
	}
	vanished := false
	for path, node := range seen.nodes {
		if !stillThere(path, node) {
			delete(seen.nodes, path)
			vanished = true
		}
	}
	paths, _ := filepath.Glob("/sys/class/infiniband_verbs/uverbs*")
	for _, path := range paths {
		if seen.nodes[path] == nil {
			if node, err := os.Stat(path); err == nil {
				seen.nodes[path] = node
			}
		}
	}
	return vanished
}

// rescan makes librdmacm close its context on each removed device, now or with
// the device's last id. The kernel waits for that. None of our objects live on
// those contexts.
func rescan() {
	// The rescan opens every other device, so all must be on record.
	deviceVanished()
	if list := C.rr_get_devices(); list != nil {
		C.rdma_free_devices(list)
	}
}

func (s *stack) lookForRemovals() {
	s.patrol.Reset(patrolPeriod)
	_ = s.watch.Want(verbs.Readable)
	if deviceVanished() {
		s.offload(verbs.LaneTeardown, rescan, func() {})
	}
	for _, d := range s.devices {
		if d.node != nil && !stillThere(d.nodePath, d.node) {
			d.remove()
		}
	}
}

// remove handles the first news of the device's removal.
func (d *device) remove() {
	if d.removed {
		return
	}
	d.removed, d.lost = true, true
	d.stack.offload(verbs.LaneTeardown, rescan, func() {})
	d.raise(verbs.DeviceEvent{Kind: verbs.DeviceRemoved})
	d.closeIfUnused()
}
