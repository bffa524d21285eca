package conn

import (
	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging/budget"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// shared is what the connections of one reactor have in common.
type shared struct {
	*engine.Engine
	loop     *loop.Loop
	network  *connect.Network
	messages messaging.Shared
	machine  *fsm.Machine
	tickers  loop.Tickers
}

func sharedOf(e *engine.Engine) *shared { return engine.Local(e, newShared) }

func newShared(e *engine.Engine) *shared {
	return &shared{
		Engine: e, loop: e.Loop(), network: connect.NetworkOf(e), machine: fsm.NewMachine(fsm.Connection()),
		messages: messaging.Shared{
			Buffers: bulk.NewCache(e.Loop()), Reassembly: budget.New(e.Config().MaxReassembly), Counters: &e.Metrics().Counters,
		},
	}
}
