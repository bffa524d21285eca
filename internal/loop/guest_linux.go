package loop

import (
	"cmp"
	"runtime/debug"
	"sync"
	"sync/atomic"
)

// A descriptor is lent after minStreak awaited messages in a row. Each loan that ends
// too soon to pay for itself doubles that, up to maxStreak.
const (
	minStreak = 16
	maxStreak = 4096
)

// Guest lets the goroutines that block on one connection do its share of the loop's work
// while the loop sleeps, which saves waking a thread in each direction. A guest runs that
// connection's job and the internal work below it. At anything else it stops, and wakes
// the loop. A loop that spins or is pinned has no guests.
type Guest struct {
	guest
	// source is the watch that the last streak messages came from.
	source         *watch
	streak, needed int
	panicOnFault   bool

	loan atomic.Pointer[loan]
}

// Delivered is called from the connection's job, for each message. Awaited means that it
// is small and that a goroutine was waiting for it.
func (g *Guest) Delivered(awaited bool) {
	l := g.loop
	p := l.poller
	if p == nil || l.cfg.Spin > 0 || len(l.cfg.CPUs) > 0 {
		return
	}
	g.job = cmp.Or(l.inner, l.running)
	switch {
	case !awaited:
		g.streak = 0
		n := g.loan.Load()
		if n != nil {
			n.end()
		}
	case g.source != p.busiest:
		g.source, g.streak = p.busiest, 0
	case g.source != nil && g.source.loan == nil && g.loan.Load() == nil:
		g.streak++
		if g.streak >= max(minStreak, g.needed) {
			g.streak = 0
			p.lend(g.source, g)
		}
	}
}

// Enter reports whether the caller has taken the sleeping loop's place, so that what it
// sends wakes nobody. It never waits. If so, Leave must follow at once.
func (g *Guest) Enter() bool {
	l := g.loop
	if !l.asleep.Load() || !l.held.TryLock() {
		return false
	}
	if g.job == nil || !l.asleep.CompareAndSwap(true, false) {
		l.held.Unlock()
		return false
	}
	l.guest, g.panicOnFault = g, debug.SetPanicOnFault(true)
	return true
}

// Leave does the work that has come up. The connection's callbacks may run in it, so the
// caller must hold none of their locks.
func (g *Guest) Leave() { g.finish(nil) }

// finish is Leave, after it has read a loan that is not nil. It reports whether that had
// input. The loop is given back even if a logger or a tracer panics, since the guest's
// goroutine may recover.
func (g *Guest) finish(n *loan) (gotInput bool) {
	l := g.loop
	more, returned := true, false
	defer func() {
		if !returned {
			l.resume()
		}
		l.guest, l.sent = nil, false
		debug.SetPanicOnFault(g.panicOnFault)
		l.poller.rest(more || l.stopping)
		l.held.Unlock()
	}()
	gotInput = n != nil && n.read()
	l.overtime = false
	more = l.rounds()
	returned = true
	return gotInput
}

// Wait is sync.Cond.Wait for one goroutine at a time, which reads the connection's
// descriptor meanwhile. It reports false, with mu never unlocked, if that is not lent.
func (g *Guest) Wait(mu sync.Locker) bool {
	n := g.loan.Load()
	if n == nil || !n.arrive() {
		return false
	}
	mu.Unlock()
	defer mu.Lock()
	n.wait()
	return true
}

// Signal ends a Wait. The caller holds its lock.
func (g *Guest) Signal() {
	n := g.loan.Load()
	if n != nil {
		n.signal()
	}
}

// Recall gives the descriptor back unless a goroutine is in Wait. It comes before work
// that needs the peer's answers, and may be called anywhere.
func (g *Guest) Recall() {
	n := g.loan.Load()
	if n != nil && n.recall() {
		g.loop.Post(n.end)
	}
}
