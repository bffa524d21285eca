package endpoint

import "sync/atomic"

// Reason is a set of reasons not to deliver.
type Reason uint32

// The reasons.
const (
	Paused Reason = 1 << iota
	full
	retaining
	// Aborted outlasts the connection, where the others give way.
	Aborted
)

// Pauses holds a connection's reasons not to deliver. Any goroutine may use it.
type Pauses struct{ reasons atomic.Uint32 }

// Set adds reasons.
func (p *Pauses) Set(r Reason) { p.reasons.Or(uint32(r)) }

// Clear removes reasons, and reports whether any of them was set.
func (p *Pauses) Clear(r Reason) bool { return Reason(p.reasons.And(^uint32(r)))&r != 0 }

func (p *Pauses) has(r Reason) bool { return Reason(p.reasons.Load())&r != 0 }

// Any reports whether delivery is paused at all.
func (p *Pauses) Any() bool { return p.reasons.Load() != 0 }
