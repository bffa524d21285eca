package endpoint

import (
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/resume"
	"github.com/rdmareactor/rdmareactor/conn/internal/ring"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// Shared is what the connections of one reactor have in common.
type Shared struct {
	loop   *loop.Loop
	hub    *device.Hub
	totals *tracing.Counters
	// bufferSize is that of the pool.
	bufferSize   int
	buffers      *bulk.Cache
	reassembly   *flow.Reassembly
	sharedMemory *engine.SharedMemory
	rings        *ring.Hub
	resumes      resume.Shared
	tickers      loop.Tickers
	shortage     shortage

	// The rest is scratch space, which holds nothing while a callback runs. The batch is
	// reached through QP.batch.
	batch batch
	// frame has just arrived, and control is as much of a control frame's body as any has a use for.
	frame   path.Frame
	control [64]byte
	// whole and pieces are for lending a message.
	whole  [1]Slice
	pieces [wire.MaxPieces]wire.Piece
}

// SharedOf may be called anywhere.
func SharedOf(e *engine.Engine) *Shared { return engine.Local(e, newShared) }

func newShared(e *engine.Engine) *Shared {
	cfg := e.Config()
	return &Shared{
		loop: e.Loop(), hub: e.Hub(), totals: &e.Metrics().Counters, bufferSize: cfg.Devices.Pool.BufferSize,
		buffers: bulk.NewCache(e.Loop()), reassembly: flow.NewReassembly(cfg.MaxReassembly),
		sharedMemory: &cfg.SharedMemory, rings: ring.NewHub(e.Loop(), cfg.SharedMemory.Users),
	}
}

// Counters outlast a connection's endpoints and queue pairs. Any goroutine may read them.
type Counters struct {
	// Messages and Bytes count what has arrived.
	Messages, Bytes         atomic.Uint64
	Lent, Fetched           atomic.Uint64
	Reads, Writes, Atomics  atomic.Uint64
	BytesRead, BytesWritten atomic.Uint64
	CreditStalls            atomic.Uint64
}

// addReceived counts messages here and in the reactor's totals.
func (c *Counters) addReceived(totals *tracing.Counters, messages, bytes int) {
	totals.MessagesReceived += int64(messages)
	totals.BytesReceived += int64(bytes)
	c.Messages.Add(uint64(messages))
	c.Bytes.Add(uint64(bytes))
}
