package simulated

import (
	"net/netip"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/pool"
)

var smallBuffers = pool.Config{BufferSize: 2048, SlabSize: 16 << 10}

// check ends a test on a schedule that failed.
func (w *world) check(t *testing.T) {
	t.Helper()
	if w.failure != nil {
		t.Fatalf("%v\nthe history, in simulated seconds:\n%s", w.failure, w.story())
	}
}

// await fails the schedule unless something comes about.
func (w *world) await(what string, finished func() bool) bool {
	w.require(w.runUntil(waitLimit, finished), "%s did not happen", what)
	return w.failure == nil
}

// serve starts a reactor on the first machine, and listens on it.
func (w *world) serve(cfg conn.Config) *listener {
	m := w.machines[0]
	l := w.listen(w.chance, w.startProcess(m, smallBuffers, 0), netip.AddrPortFrom(m.devices[0].addr, 1), cfg)
	w.runUntil(time.Second, l.listening)
	return l
}

// call starts a reactor on the second machine, and dials from it.
func (w *world) call(l *listener, cfg conn.Config) *dial {
	return w.dial(w.chance, w.startProcess(w.machines[1], smallBuffers, 0), l.addr, cfg)
}

// connect returns the dialler's end of a new connection, or nil if the schedule
// has failed.
func (w *world) connect(listening, dialling conn.Config) *session {
	d := w.call(w.serve(listening), dialling)
	if !w.await("opening", func() bool { return d.session() != nil && d.session().peer() != nil }) {
		return nil
	}
	return d.session()
}
