package backlog

import (
	"sync/atomic"
	"time"
)

// retainCharge is what a retained message counts for beside its bytes.
const retainCharge = 128

// Limits of one connection's turn. The clock is read after two messages, and then at
// intervals that grow up to maxStride, so a lone message never pays for it.
const (
	timePerTurn     = 500 * time.Microsecond
	messagesPerTurn = 4096
	maxStride       = 32
)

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

	// Clock is what a turn is limited by.
	Clock func() time.Duration

	retained           int
	ending, discarding bool
	// spent counts this turn's messages, and the clock is read when it reaches nextCheck.
	spent, nextCheck int
	deadline         time.Duration
	outOfTime        bool
}

// BeginTurn renews the budget that Spend draws on.
func (g *Gate) BeginTurn() { g.spent, g.nextCheck, g.outOfTime = 0, 2, false }

// Spend reports whether this turn has time for one more message.
func (g *Gate) Spend() bool {
	g.spent++
	return g.spent < g.nextCheck || g.checkClock()
}

func (g *Gate) checkClock() bool {
	now := g.Clock()
	if g.spent == 2 {
		g.deadline = now + timePerTurn
	}
	g.outOfTime = g.spent > messagesPerTurn || now > g.deadline
	if !g.outOfTime {
		g.nextCheck += min(3*g.nextCheck, maxStride)
	}
	return !g.outOfTime
}

// OutOfTime reports whether Spend has refused a message in this turn.
func (g *Gate) OutOfTime() bool { return g.outOfTime }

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
