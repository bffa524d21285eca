package backlog

import "sync/atomic"

// retainCharge is what a retained message counts for beside its bytes.
const retainCharge = 128

// Reason is a set of reasons not to deliver.
type Reason uint32

// The reasons.
const (
	Paused Reason = 1 << iota
	Full
	Retaining
	// Aborted outlasts the connection, where the others give way.
	Aborted
)

// Pauses holds a connection's reasons not to deliver. Any goroutine may use it.
type Pauses struct{ reasons atomic.Uint32 }

// Set adds reasons.
func (p *Pauses) Set(r Reason) { p.reasons.Or(uint32(r)) }

// Clear removes reasons, and reports whether any of them was set.
func (p *Pauses) Clear(r Reason) bool { return Reason(p.reasons.And(^uint32(r)))&r != 0 }

// Has reports whether any of the reasons is set.
func (p *Pauses) Has(r Reason) bool { return Reason(p.reasons.Load())&r != 0 }

// Any reports whether delivery is paused at all.
func (p *Pauses) Any() bool { return p.reasons.Load() != 0 }

// Gate decides whether a message may go to the application, for one of the series
// of connections that a reconnecting dial makes. It is for the loop alone.
type Gate struct {
	*Pauses
	// Limit is the number of retained bytes at which delivery pauses.
	Limit int

	retained           int
	ending, discarding bool
}

// Open reports whether the next message may be delivered.
func (g *Gate) Open() bool {
	reasons := Reason(g.reasons.Load())
	return (reasons == 0 || (g.ending && reasons&Aborted == 0)) && !g.discarding
}

// End lets what has arrived through in spite of any pause, since no more will come.
func (g *Gate) End() {
	g.ending = true
	g.Clear(Retaining)
}

// Ending reports whether End has been called.
func (g *Gate) Ending() bool { return g.ending }

// Discard closes the gate for good.
func (g *Gate) Discard() { g.discarding = true }

// Discarding reports whether Discard has been called.
func (g *Gate) Discarding() bool { return g.discarding }

// Retained returns the bytes that count against Limit.
func (g *Gate) Retained() int { return g.retained }

// Retain counts a message that the application keeps.
func (g *Gate) Retain(size int) {
	if g.retained += size + retainCharge; g.retained >= g.Limit && !g.ending {
		g.Set(Retaining)
	}
}

// Release undoes Retain.
func (g *Gate) Release(size int) {
	if g.retained -= size + retainCharge; g.retained < g.Limit && !g.ending {
		g.Clear(Retaining)
	}
}
