package simulated

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// waitLimit is past every timeout and the longest delay between two dials.
const waitLimit = 40 * time.Second

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// eventually runs until nothing is wrong any more.
func (w *world) eventually(wrong func() string) {
	// Looking after every step would cost more than the steps.
	for waited := time.Duration(0); w.failure == nil && wrong() != ""; {
		if waited > waitLimit {
			w.failf("after %v, %s", waitLimit, wrong())
		}
		pause := 200*time.Microsecond + waited/2
		w.advance(pause)
		waited += pause
	}
}

// end either closes the reactors on whatever is going on, or first sees service
// come back and every connection close.
func (w *world) end() {
	w.ending = true
	w.endFaults()
	if w.failure == nil && !w.chance.oneIn(4) {
		w.unblock()
		w.eventually(w.notServed)
		w.closeConnections()
		w.eventually(w.notIdle)
	}
	for _, p := range w.processes {
		w.closeProcess(p)
	}
	w.eventually(func() string {
		if w.fabric.Live() != (verbstest.Resources{}) {
			return fmt.Sprintf("the closed reactors still have %+v", w.fabric.Live())
		}
		return ""
	})
	for len(w.retained) > 0 {
		w.release(0)
	}
	w.audit()
}

// unblock makes the applications stop holding anything up.
func (w *world) unblock() {
	w.note("the applications unblock everything")
	for len(w.retained) > 0 {
		w.release(0)
	}
	for len(w.requests) > 0 {
		w.answer(w.chance, 0)
	}
	for _, l := range w.listeners {
		if l.Listener != nil {
			l.Resume()
		}
	}
	for _, s := range w.sessions {
		s.paused = false
		s.Resume()
		if s.peerClosed && !s.closed {
			w.close(s)
		}
	}
}

// notServed names what a healthy fabric should have brought about.
func (w *world) notServed() string {
	for _, s := range w.sessions {
		// Nothing tells an idle connection of a peer that has vanished.
		if s.closed || s.peer() == nil || s.peer().closed || s.peer().process.closed {
			continue
		}
		if s.outgoing().undelivered() > 0 && !s.raw || s.pending > 0 || s.blocked && s.State() == fsm.Established {
			return fmt.Sprintf("%s has %d messages undelivered and %d operations pending; waits for OnWritable: %t",
				s.name, s.outgoing().undelivered(), s.pending, s.blocked)
		}
	}
	for _, d := range w.dials {
		if !w.scarce && d.State() != fsm.Established && !isClosed(d.Done()) && w.hasRoomAt(d.target) && !slices.ContainsFunc(d.rawRivals, w.mayBeFullAt) {
			return fmt.Sprintf("%s is in %s although %v is listened on: %v", d.name, d.State(), d.target, d.LastDialError())
		}
	}
	return ""
}

// hasPortOf reports whether l listens on addr's machine and port.
func (l *listener) hasPortOf(addr netip.AddrPort) bool {
	return l.listening() && l.addr.Port() == addr.Port() && l.process.machine.has(addr.Addr())
}

func (w *world) mayBeFullAt(addr netip.AddrPort) bool {
	return slices.ContainsFunc(w.listeners, func(l *listener) bool { return l.limited && l.hasPortOf(addr) })
}

// hasRoomAt allows for two listeners, of which one has lost its port to the other.
func (w *world) hasRoomAt(addr netip.AddrPort) bool {
	room := false
	for _, l := range w.listeners {
		if l.hasPortOf(addr) {
			if l.limited || l.addr.Addr() != addr.Addr() && !l.addr.Addr().IsUnspecified() {
				return false
			}
			room = true
		}
	}
	return room
}

func (w *world) closeConnections() {
	w.note("everything is closed")
	for _, d := range w.dials {
		_ = d.Close()
	}
	w.runUntil(time.Second, func() bool { return !slices.ContainsFunc(w.listeners, func(l *listener) bool { return l.starting }) })
	for _, l := range w.listeners {
		if l.Listener != nil {
			w.shutDown(l, time.Hour)
		}
	}
	for _, r := range w.regions {
		if !slices.ContainsFunc(w.loans, func(l *loan) bool { return l.region == r }) {
			_ = r.Close()
		}
	}
}

// notIdle names what a reactor without connections should not have.
func (w *world) notIdle() string {
	for _, s := range w.sessions {
		if !s.closed {
			return fmt.Sprintf("%s is still in %s", s.name, s.State())
		}
	}
	for _, p := range w.processes {
		e := (*engine.Engine)(p.Reactor)
		for m := range e.Members() {
			return fmt.Sprintf("%s still has a %T", p.name, m)
		}
		for _, d := range e.Hub().Devices() {
			u, inUse := d.Usage(), d.Pool().Stats().InUse
			if u.QPs+u.CQs+u.Posted+u.Promised+d.Committed()+inUse != 0 {
				return fmt.Sprintf("%s still has %+v, with %d buffers committed and %d in use", p.name, u, d.Committed(), inUse)
			}
		}
	}
	live := w.fabric.Live()
	if live.IDs+live.QPs+live.CQs+live.SRQs+live.Windows > 0 {
		return fmt.Sprintf("the idle reactors still have %+v", live)
	}
	return ""
}

// audit checks, once the reactors have ended, that all was reported and returned.
func (w *world) audit() {
	for _, s := range w.sessions {
		w.require(s.closed && isClosed(s.Done()), "%s opened and never closed", s.name)
	}
	for _, d := range w.dials {
		d.cancel()
		w.require(isClosed(d.Done()) && (d.session() != nil || d.failure != nil), "%s had no outcome", d.name)
	}
	for _, l := range w.listeners {
		w.require(l.Listener == nil || isClosed(l.Done()), "the listener on %v never ended", l.addr)
	}
	for _, d := range w.due {
		w.require(d.ran, "%s never ran", d.what)
	}
	for _, l := range w.loans {
		w.require(l.window == nil || isClosed(l.window.Done()), "a loan of %s outlived it", l.owner.name)
		w.require(l.final == nil || bytes.Equal(l.final, l.region.Bytes()), "memory of %s changed after its loan", l.owner.name)
	}
	for _, m := range w.machines {
		w.require(m.strict == nil || m.strict.Pinned() == 0, "memory is still pinned at %v", m.devices[0].addr)
	}
	for _, r := range w.regions {
		_ = r.Close()
		w.require(isClosed(r.Done()), "a region of %d bytes is still held", len(r.Bytes()))
	}
}
