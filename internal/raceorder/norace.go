//go:build !race

package raceorder

// Mark comes before a send and after a receive.
func Mark() {}
