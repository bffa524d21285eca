package hostcheck

import "golang.org/x/sys/unix"

// LockedMemory returns the process's limit in bytes, or Unlimited.
func LockedMemory() uint64 {
	var limit unix.Rlimit
	// This fails only for an unknown resource.
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur
}
