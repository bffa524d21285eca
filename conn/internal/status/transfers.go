package status

import (
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/engine"
)

// Transfer describes an unfinished batch of package transfer.
type Transfer struct {
	// Operation is "read" or "write".
	Operation, Region string
	// Server is the address of the client's first link to connect.
	Server string
	// State is "moving", "queued", "notifying", "no link" or "failing".
	State          string
	Started        time.Time
	Landed, Total  int64
	Links, LinksUp int
	// Err is why it is failing.
	Err error
}

// TransferClient is a client of package transfer.
type TransferClient interface {
	// Transfers describes its unfinished batches, in no order.
	Transfers() []Transfer
}

// TransferClients is the set of a reactor's open clients. It may be used anywhere.
type TransferClients struct{ set sync.Map }

// Clients returns the engine's set.
func Clients(e *engine.Engine) *TransferClients {
	return engine.Local(e, func(*engine.Engine) *TransferClients { return new(TransferClients) })
}

// Add lists a client until Remove.
func (s *TransferClients) Add(c TransferClient) { s.set.Store(c, nil) }

// Remove undoes Add.
func (s *TransferClients) Remove(c TransferClient) { s.set.Delete(c) }

// All yields the clients in no order. They may come and go meanwhile.
func (s *TransferClients) All(yield func(TransferClient) bool) {
	s.set.Range(func(c, _ any) bool { return yield(c.(TransferClient)) })
}
