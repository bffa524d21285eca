//go:build race

package raceorder

import "sync/atomic"

var traffic atomic.Uint32

// Mark comes before a send and after a receive.
func Mark() { traffic.Add(1) }
