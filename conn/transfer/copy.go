package transfer

import (
	"runtime/debug"
	"sync"
)

// messageBuffers holds room for the largest message.
var messageBuffers = sync.Pool{New: func() any { return new([maxMessage]byte) }}

// copyGuarded is copy for the application's memory, which may be a mapping whose
// file has shrunk. It reports false after a fault.
func copyGuarded(to, from []byte) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { ok = recover() == nil }()
	copy(to, from)
	return true
}
