//go:build !linux

package transfer

// No reactor runs on these systems.

func mapsFile([]byte) bool { return false }

func loadPages([][]byte) {}
