// Package raw joins a connection's backlog straight to its queue pair, and adds
// nothing to the wire. Everything here is for the loop alone.
package raw

import (
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/backlog"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/qp"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// Session is both directions of a raw connection.
type Session struct {
	Queue *backlog.Queue
	Gate  *backlog.Gate
	Path  *qp.Raw
	// Message calls the application. If it does not return, the next Deliver goes
	// on behind it.
	Message func([]byte)

	Totals *tracing.Counters
	// Messages and Bytes count what has arrived.
	Messages, Bytes *atomic.Uint64

	// Current is the message that is being delivered.
	Current qp.Arrival
	// counted is how many of the path's arrivals are in the totals.
	counted int
}

// Deliver hands over what the gate lets through.
func (s *Session) Deliver() {
	arrived := s.Path.Arrived()
	if arrived.Len() == 0 {
		return
	}
	for ; s.counted < arrived.Len(); s.counted++ {
		size := arrived.At(s.counted).Length
		s.Totals.MessagesReceived, s.Totals.BytesReceived = s.Totals.MessagesReceived+1, s.Totals.BytesReceived+int64(size)
		s.Messages.Add(1)
		s.Bytes.Add(uint64(size))
	}
	s.Queue.BeginDelivery()
	for arrived.Len() > 0 && s.Gate.Open() && s.Gate.Spend() {
		s.Current, s.counted = arrived.Pop(), s.counted-1
		s.Message(s.Path.Take(s.Current))
	}
}

// Send gives the queue pair what it will take. With closing, it reports whether
// everything has been sent.
func (s *Session) Send(closing bool) (drained bool) {
	// Receives go back before the answers that may draw more messages.
	s.Path.Repost()
	s.Path.Resume()
	empty := s.Queue.Drain()
	return s.Path.Flush() && closing && empty
}

// SendOp implements backlog.Sink.
func (s *Session) SendOp(op *path.Op) bool {
	if op.Kind != path.Send {
		return s.Path.Post(op)
	}
	finished := s.Path.Send(op)
	if op.Started {
		s.Totals.MessagesSent, s.Totals.BytesSent = s.Totals.MessagesSent+1, s.Totals.BytesSent+int64(op.Size)
	}
	return finished
}

// Progress returns a number that changes whenever data moves, in either direction.
func (s *Session) Progress() uint64 { return s.Messages.Load() + s.Path.Progress() }

// Tick advances the session's clock. An error is a timeout that ends it.
func (s *Session) Tick(elapsed time.Duration) error { return s.Path.Tick(elapsed) }

// EndedCleanly reports whether a disconnect now would lose nothing.
func (s *Session) EndedCleanly() bool { return s.Queue.Empty() && s.Path.Completed() }
