package loop

import (
	"cmp"
	"runtime/debug"
	"sync"
	"sync/atomic"
)

// A descriptor gets a direct watch after minStreak awaited messages in a row. Each direct watch that ends
// too soon to pay for itself doubles that, up to maxStreak.
const (
	minStreak = 16
	maxStreak = 4096
)

// Assist lets the goroutines that block on one connection do its share of the loop's work
// while the loop sleeps, which saves waking a thread in each direction. An assist runs that
// connection's job and the internal work below it. At anything else it stops, and wakes
// the loop. A loop that spins or is pinned has no assists.
type Assist struct {
	assist
	// source is the watch that the last streak messages came from.
	source         *watch
	streak, needed int
	panicOnFault   bool

	directWatch atomic.Pointer[directWatch]
}

// Delivered is called from the connection's job, for each message. Awaited means that it
// is small and that a goroutine was waiting for it.
func (a *Assist) Delivered(awaited bool) {
	l := a.loop
	p := l.poller
	if p == nil || l.cfg.Spin > 0 || len(l.cfg.CPUs) > 0 {
		return
	}
	a.job = cmp.Or(l.inner, l.running)
	switch {
	case !awaited:
		a.streak = 0
		d := a.directWatch.Load()
		if d != nil {
			d.end()
		}
	case a.source != p.busiest:
		a.source, a.streak = p.busiest, 0
	case a.source != nil && a.source.directWatch == nil && a.directWatch.Load() == nil:
		a.streak++
		if a.streak >= max(minStreak, a.needed) {
			a.streak = 0
			p.watchDirectly(a.source, a)
		}
	}
}

// Enter reports whether the caller has taken the sleeping loop's place, so that what it
// sends wakes nobody. It never waits. If so, Leave must follow at once.
func (a *Assist) Enter() bool {
	l := a.loop
	if !l.asleep.Load() || !l.held.TryLock() {
		return false
	}
	if a.job == nil || !l.asleep.CompareAndSwap(true, false) {
		l.held.Unlock()
		return false
	}
	l.assist, a.panicOnFault = a, debug.SetPanicOnFault(true)
	return true
}

// Leave does the work that has come up. The connection's callbacks may run in it, so the
// caller must hold none of their locks.
func (a *Assist) Leave() { a.finish(nil) }

// finish is Leave, after it has read a direct watch that is not nil. It reports whether that had
// input. The loop is given back even if a logger or a tracer panics, since the assist's
// goroutine may recover.
func (a *Assist) finish(d *directWatch) (gotInput bool) {
	l := a.loop
	more, returned := true, false
	defer func() {
		if !returned {
			l.resume()
		}
		l.assist, l.sent = nil, false
		debug.SetPanicOnFault(a.panicOnFault)
		l.poller.rest(more || l.stopping)
		l.held.Unlock()
	}()
	gotInput = d != nil && d.read()
	l.overtime = false
	more = l.rounds()
	returned = true
	return gotInput
}

// Wait is sync.Cond.Wait for one goroutine at a time, which reads the connection's
// descriptor meanwhile. It reports false, with mu never unlocked, if that has no direct watch.
func (a *Assist) Wait(mu sync.Locker) bool {
	d := a.directWatch.Load()
	if d == nil || !d.arrive() {
		return false
	}
	mu.Unlock()
	defer mu.Lock()
	d.wait()
	return true
}

// Signal ends a Wait. The caller holds its lock.
func (a *Assist) Signal() {
	d := a.directWatch.Load()
	if d != nil {
		d.signal()
	}
}

// Recall gives the descriptor back unless a goroutine is in Wait. It comes before work
// that needs the peer's answers, and may be called anywhere.
func (a *Assist) Recall() {
	d := a.directWatch.Load()
	if d != nil && d.recall() {
		a.loop.Post(d.end)
	}
}
