package main

import "golang.org/x/sys/unix"

func lockedMemoryLimit() uint64 {
	var limit unix.Rlimit
	// This fails only for an unknown resource.
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur
}
