//go:build ibverbs && cgo

package ibv

import (
	"math/bits"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The memory policies of set_mempolicy(2), and the most nodes that Linux has.
const (
	policyDefault, policyPreferred = 0, 1
	maxNodes                       = 1024
)

// numaNode is where an adapter is attached. It is negative if that is not known.
type numaNode int

// prefer runs work so that the pages which it touches first come from the node, while that
// has room. It leaves alone a policy of the operator's, and a process that may not set one.
func (n numaNode) prefer(work func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if n >= 0 && n < maxNodes && memoryPolicy() == policyDefault {
		var nodes [maxNodes / bits.UintSize]uint
		nodes[n/bits.UintSize] = 1 << (n % bits.UintSize)
		_, _, errno := unix.Syscall(unix.SYS_SET_MEMPOLICY, policyPreferred, uintptr(unsafe.Pointer(&nodes)), maxNodes+1)
		if errno == 0 {
			defer unix.Syscall(unix.SYS_SET_MEMPOLICY, policyDefault, 0, 0) //nolint:errcheck // The default is always allowed.
		}
	}
	work()
}

// memoryPolicy returns the thread's, or -1.
func memoryPolicy() int {
	mode := int32(-1)
	_, _, _ = unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&mode)), 0, 0, 0, 0, 0)
	return int(mode)
}
