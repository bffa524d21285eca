//go:build !race

package testenv

// Race reports whether the race detector is on, which makes code allocate.
const Race = false
