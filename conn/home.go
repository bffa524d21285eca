package conn

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/budget"
	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// trimPeriod is how long a buffer of ordinary memory stays idle, at least.
const trimPeriod = time.Second

// home is what the connections of one reactor share. All but its engine, loop
// and buffers is for the loop alone.
type home struct {
	*engine.Engine
	loop    *loop.Loop
	buffers bulk.Cache

	machine      *fsm.Machine
	batch        batch
	reassembly   budget.Budget[*managed]
	tickers      map[time.Duration]*ticker
	destinations map[destinationKey]*destination
	lookups      map[lookupKey]*lookup
	// unbinding counts the listeners whose ports are not yet free, and
	// afterUnbind holds the new ones that wait for that.
	unbinding   int
	afterUnbind []func()
}

func homeOf(r *reactor.Reactor) *home { return engine.Local((*engine.Engine)(r), newHome) }

func newHome(e *engine.Engine) *home {
	h := &home{
		Engine:       e,
		loop:         e.Loop(),
		machine:      fsm.NewMachine(fsm.Connection()),
		reassembly:   budget.New[*managed](e.Config().MaxReassembly),
		tickers:      map[time.Duration]*ticker{},
		destinations: map[destinationKey]*destination{},
		lookups:      map[lookupKey]*lookup{},
	}
	var trimLater func()
	timer := h.loop.NewTimer(func() {
		if h.buffers.Trim() {
			trimLater()
		}
	})
	trimLater = func() { timer.Reset(trimPeriod) }
	h.buffers.OnFirstIdle = func() { h.loop.Post(trimLater) }
	return h
}
