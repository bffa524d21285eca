//go:build !linux

package hostcheck

// LockedMemory returns Unlimited, since only Linux has a provider.
func LockedMemory() uint64 { return Unlimited }
