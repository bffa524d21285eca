package rpc

import (
	"container/list"
	"runtime"
	"sync"

	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// host is a reactor's loop, logger and tracer.
type host struct{ *engine.Engine }

func hostOf(r *reactor.Reactor) host { return host{(*engine.Engine)(r)} }

// later runs fn on the loop, or on a goroutine if that has ended. The caller may hold locks.
func (h host) later(fn func()) {
	if !h.Loop().Post(fn) {
		go fn()
	}
}

// callback runs the application's code from within later.
func (h host) callback(fn func()) {
	if h.Closed() && !h.Loop().OnLoop() {
		h.Loop().GuardOffLoop("a call's callback", fn, nil)
	} else {
		h.Loop().Guard("a call's callback", fn, nil)
	}
}

// stepSize is how many calls or frames are handled before the loop does other work.
const stepSize = 256

// sweepLocked runs work, which ends up to n calls and calls step after each. More than a
// few are left to a goroutine of the group, in which step releases the lock at intervals.
func sweepLocked(mu *sync.Mutex, group *sync.WaitGroup, n int, work func(step func())) {
	if n <= stepSize {
		work(func() {})
		return
	}
	group.Go(func() {
		mu.Lock()
		defer mu.Unlock()
		steps := 0
		work(func() {
			steps++
			if steps%stepSize == 0 {
				mu.Unlock()
				runtime.Gosched()
				mu.Lock()
			}
		})
	})
}

// member lets a reactor's drain wait for a server, one of its connections or a client. It is
// for the loop alone.
type member struct {
	engine  *engine.Engine
	element *list.Element
	drain   func()
}

// join calls drain when the reactor is drained, which may be at once.
func (m *member) join(h host, stage engine.Stage, drain func()) {
	m.engine, m.drain = h.Engine, drain
	m.element = h.JoinAt(stage, m)
	if m.element == nil {
		drain()
	}
}

func (m *member) leave() {
	if m.element != nil {
		m.engine.Leave(m.element)
	}
}

// Drain implements engine.Drainer.
func (m *member) Drain() { m.drain() }

// Evict implements engine.Member. A reactor that is closed waits for no handler;
// servers and clients end with its Lifetime.
func (m *member) Evict() { m.leave() }
