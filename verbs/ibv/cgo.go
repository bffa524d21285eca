//go:build ibverbs && cgo && linux

package ibv

// #cgo LDFLAGS: -ldl
// #include <stdlib.h>
// #include "discovery.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var errClosed = fmt.Errorf("the RDMA object is closed: %w", net.ErrClosed)

// load binds rdma-core's functions, once for the process.
var load = sync.OnceValue(func() error {
	text := C.rr_load()
	if text == nil {
		return startDiscovery()
	}
	defer C.free(unsafe.Pointer(text))
	return fmt.Errorf("%w: %s", errNoLibraries, C.GoString(text))
})

// startDiscovery starts the thread of discovery.h. A thread inherits the CPUs and the
// priority of its creator, which may be a pinned loop, so a new goroutine does that.
func startDiscovery() error {
	started := make(chan error)
	go func() { started <- check(C.rr_start_discovery(), nil) }()
	return failed("start the thread that discovers devices", <-started)
}

// check takes the two results of a C call that returns zero on success. The
// libraries report failure as errno, as -errno, or as -1 with errno set.
func check(result C.int, errno error) error {
	switch result {
	case 0:
		return nil
	case -1:
		return cause(errno)
	}
	return syscall.Errno(max(result, -result))
}

// cause stands in for the errno that a failed call left unset.
func cause(errno error) error {
	if errno == nil {
		return syscall.EINVAL
	}
	return errno
}

// failed names the step that gave err, if any.
func failed(step string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", step, err)
}

// pinFailed is failed for the steps that lock memory.
func pinFailed(step string, errno error) error {
	var limit unix.Rlimit
	// The kernel says EPERM when the limit is zero.
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY &&
		(errors.Is(errno, unix.ENOMEM) || errors.Is(errno, unix.EPERM) && limit.Cur == 0) {
		return fmt.Errorf("%s: %w: the limit is %d KiB", step, verbs.ErrLockedMemory, limit.Cur>>10)
	}
	return failed(step, cause(errno))
}

// key identifies a C object in the events that name it.
func key[T any](object *T) uintptr { return uintptr(unsafe.Pointer(object)) }

// forget removes a destroyed object, unless a new one has its address by now.
func forget[T comparable](objects map[uintptr]T, at uintptr, object T) {
	if objects[at] == object {
		delete(objects, at)
	}
}

func clamp(n, least, most int) int { return max(least, min(n, most)) }

// cArray is scratch space in C memory, where requests can point to each other.
type cArray[T any] struct{ all []T }

// atLeast returns room for n elements or more, whose contents are undefined.
func (a *cArray[T]) atLeast(n int) []T {
	if n > len(a.all) || a.all == nil {
		a.grow(max(n, 2*len(a.all), 64))
	}
	return a.all
}

func (a *cArray[T]) grow(n int) {
	a.free()
	var element T
	// C.malloc never returns nil.
	a.all = unsafe.Slice((*T)(C.malloc(C.size_t(uintptr(n)*unsafe.Sizeof(element)))), n)
}

func (a *cArray[T]) free() {
	C.free(unsafe.Pointer(unsafe.SliceData(a.all)))
	a.all = nil
}
