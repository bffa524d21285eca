// Package raceorder shows the race detector that a receive follows its send, which raw
// system calls and shared memory hide from it. Without the detector it does nothing.
package raceorder
