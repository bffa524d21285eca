package simulated

import (
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Bounds that keep a schedule small.
const maxProcesses, maxListeners, maxDials = 6, 6, 10

// trait says when an action may be taken.
type trait uint8

const (
	// always is part of every schedule; each has only some of the others, so that
	// no action keeps the states that another needs from arising.
	always trait = 1 << iota
	// waits cannot be taken in a callback.
	waits
	// harms is left out of the schedules that have no faults.
	harms
)

type action struct {
	weight int
	traits trait
	take   func(*world, rng)
}

func onSession(act func(*world, rng, *session)) func(*world, rng) {
	return func(w *world, d rng) { withOne(d, w.sessions, (*session).open, func(s *session) { act(w, d, s) }) }
}

// onRunningSession is for a call that waits for the session's loop.
func onRunningSession(act func(*world, rng, *session)) func(*world, rng) {
	return onSession(func(w *world, d rng, s *session) {
		if !s.process.machine.frozen && !s.process.closed {
			act(w, d, s)
		}
	})
}

func onProcess(act func(*world, rng, *process)) func(*world, rng) {
	return func(w *world, d rng) { withOne(d, w.processes, (*process).running, func(p *process) { act(w, d, p) }) }
}

func onListener(act func(*world, rng, *listener)) func(*world, rng) {
	return func(w *world, d rng) {
		withOne(d, w.listeners, func(l *listener) bool { return l.Listener != nil }, func(l *listener) { act(w, d, l) })
	}
}

var allActions = []action{
	{20, always | waits, func(w *world, d rng) { w.takeSteps(oneOf(d, 1, 2, 3, 5, 8, 13, 30, 100)) }},
	{6, always | waits, func(w *world, d rng) { w.advance(oneOf(d, 100*time.Microsecond, 5*time.Millisecond)) }},
	{3, waits, func(w *world, d rng) { w.advance(oneOf(d, 200*time.Millisecond, time.Second, 6*time.Second)) }},
	{1, waits, (*world).startAtRandom},
	{2, always, onProcess(func(w *world, d rng, p *process) {
		if len(w.listeners) < maxListeners {
			w.listenAtRandom(d, p)
		}
	})},
	{4, always, onProcess(func(w *world, d rng, p *process) {
		if len(w.dials) < maxDials {
			w.dialAtRandom(d, p)
		}
	})},
	{3, always, func(w *world, d rng) {
		if len(w.requests) > 0 {
			w.answer(d, d.IntN(len(w.requests)))
		}
	}},
	{14, always, onSession(func(w *world, d rng, s *session) { _ = w.send(s, w.content(randomSize(d, s))) })},
	{3, 0, onSession(func(w *world, d rng, s *session) {
		size := oneOf(d, 3, 150, 900)
		for n := oneOf(d, 5, 20, 150); n > 0 && w.send(s, w.content(size)) == nil; n-- {
			if size == 900 {
				n -= 2
			}
		}
	})},
	{8, 0, onSession(func(w *world, d rng, s *session) { w.postMessage(d, s, conn.Op{}) })},
	{2, 0, onSession(func(w *world, _ rng, s *session) { w.postFlush(s) })},
	{2, waits, onRunningSession((*world).giveUpSending)},
	{4, waits, onRunningSession((*world).sendWhenRoom)},
	{3, 0, onSession(func(w *world, _ rng, s *session) { w.lend(s) })},
	{8, always, func(w *world, d rng) { withOne(d, w.loans, (*loan).usable, func(l *loan) { w.useLoan(d, l) }) }},
	{2, 0, func(w *world, d rng) {
		withOne(d, w.loans, func(l *loan) bool { return !l.revoked }, func(l *loan) { w.revoke(d, l) })
	}},
	{4, always, func(w *world, d rng) {
		if len(w.retained) > 0 {
			w.release(d.IntN(len(w.retained)))
		}
	}},
	{3, 0, onSession(func(w *world, _ rng, s *session) { w.pause(s) })},
	{3, always, onSession(func(w *world, _ rng, s *session) { w.resume(s) })},
	{2, 0, onSession(func(w *world, _ rng, s *session) { w.close(s) })},
	{1, 0, onSession(func(w *world, _ rng, s *session) { w.abort(s) })},
	{1, 0, func(w *world, d rng) { withOne(d, w.dials, nil, func(this *dial) { w.stop(d, this) }) }},
	{1, 0, onListener(func(w *world, _ rng, l *listener) {
		w.note("%v pauses", l.addr)
		l.Pause()
	})},
	{2, always, onListener(func(w *world, _ rng, l *listener) {
		w.note("%v resumes", l.addr)
		l.Resume()
	})},
	{1, 0, onListener(func(w *world, _ rng, l *listener) {
		w.note("%v closes", l.addr)
		l.closed = true
		_ = l.Close()
	})},
	{1, 0, onListener(func(w *world, d rng, l *listener) { w.shutDown(l, oneOf(d, 0, 20*time.Microsecond, time.Hour)) })},
	{1, harms, onProcess(func(w *world, _ rng, p *process) { w.closeProcess(p) })},
	{1, harms, func(w *world, _ rng) { w.setCut(true) }},
	{1, harms | waits, func(w *world, d rng) { w.setFrozen(oneOf(d, w.machines...), true) }},
	{1, harms, raising(verbs.DeviceRemoved, verbs.DeviceFatal)},
	{1, harms, raising(verbs.PortDown, verbs.AddressChanged)},
	{1, harms, raising(verbs.CQError, verbs.SRQError, verbs.QPFatal, verbs.QPAccessError)},
	{2, harms, (*world).inject},
	{4, always, func(w *world, _ rng) { w.endFaults() }},
}

// randomSize covers empty, inline, packed, split and lent messages, and the edges
// of the buffers between them.
func randomSize(d rng, s *session) int {
	size := oneOf(d, 0, 1, 40, 160, 600, 990, 2010, 2900, 4060, 7000, 7000, 33_000) + d.IntN(40)*d.IntN(2)
	if s.raw {
		return min(size, rawSize)
	}
	return size
}

func (w *world) startAtRandom(d rng) {
	m := oneOf(d, w.machines...)
	if !m.frozen && len(w.processes) < maxProcesses {
		w.startWithRandomPool(d, m)
	}
}

func (w *world) startWithRandomPool(d rng, m *machine) {
	size := oneOf(d, 1024, 1024, 2048, 4096)
	buffers := pool.Config{BufferSize: size, SlabSize: size * oneOf(d, 8, 32), MaxBytes: size * oneOf(d, 16, 40, 1024, 1024)}
	w.scarce = w.scarce || buffers.MaxBytes < 1024*size
	w.startProcess(m, buffers, oneOf(d, 0, 40_000))
}

// setUp picks the schedule's actions, and starts it with some connections.
func (w *world) setUp(d rng) {
	calm := d.oneIn(3)
	for _, a := range allActions {
		if a.traits&always != 0 || d.oneIn(2) && (!calm || a.traits&harms == 0) {
			w.actions = append(w.actions, slices.Repeat([]action{a}, a.weight)...)
		}
	}
	w.retains, w.panics, w.callbackActions = d.oneIn(2), d.oneIn(8), oneOf(d, 0, 10, 40)
	for _, m := range w.machines {
		w.startWithRandomPool(d, m)
	}
	if d.oneIn(2) {
		w.startAtRandom(d)
	}
	w.listenAtRandom(d, oneOf(d, w.processes...))
	w.dialAtRandom(d, oneOf(d, w.processes...))
	w.takeSteps(oneOf(d, 0, 100, 100))
}

// actInCallback lets a callback take an action.
func (w *world) actInCallback() {
	if w.ending || w.callbackActions == 0 || !w.chance.oneIn(3) {
		return
	}
	a := oneOf(w.chance, w.actions...)
	if a.traits&waits == 0 {
		w.callbackActions--
		w.note("in that callback:")
		a.take(w, w.chance)
	}
}
