package transfer

import (
	"container/list"

	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// member makes a reactor's drain wait for a server or a client.
type member struct {
	engine *engine.Engine
	// drain starts a graceful end, and evict a prompt one. They run on the loop, and
	// must lead to leave.
	drain, evict func()
	// element is for the loop alone.
	element *list.Element
}

// join drains the new member at once if the reactor is past its stage.
func join(r *reactor.Reactor, stage engine.Stage, drain, evict func()) *member {
	m := &member{engine: (*engine.Engine)(r), drain: drain, evict: evict}
	m.engine.Loop().Post(func() {
		m.element = m.engine.JoinAt(stage, m)
		switch {
		case m.element != nil:
		case m.engine.Closed():
			evict()
		default:
			drain()
		}
	})
	return m
}

// leave lets the drain go on. A failure becomes the drain's error.
func (m *member) leave(failure error) {
	m.engine.Loop().Post(func() {
		if failure != nil {
			m.engine.NoteFailure(failure)
		}
		m.engine.Leave(m.element)
	})
}

// Drain implements engine.Drainer.
func (m *member) Drain() { m.drain() }

// Evict implements engine.Member. A reactor that is closed waits for no callback.
func (m *member) Evict() {
	m.evict()
	m.engine.Leave(m.element)
}
