//go:build !linux

package pool

// Only the simulated fabric runs here, and it needs no mapping.

func mapSlab(size int) ([]byte, error) { return make([]byte, size), nil }

func unmapSlab([]byte) {}
