// Package path is the interface of the layers that a connection may have between its
// messages and its queue pair: resuming and TLS. A path moves frames in order and knows
// nothing of what they mean. Everything here is for the loop alone.
package path

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// Path carries frames. Any of its methods may raise Writable, and only Flush and Tick
// may raise Failed, because the others can run under the backlog's lock.
type Path interface {
	// Reserve returns empty memory for the body of the next data frame, whose
	// capacity is size or, past Limits.FrameBody, as much of that as one frame takes.
	// If it returns nil, Writable follows. Commit or Cancel follows at once otherwise.
	Reserve(size int) []byte
	// Commit sends the reserved frame, at the next Flush.
	Commit(kind wire.Kind, body []byte)
	// Send is Reserve and Commit for a body of up to a frame's size, and reports whether it could.
	Send(kind wire.Kind, body []byte) bool
	// Cancel ends the reservation without a frame.
	Cancel()
	// Announce sets the status that later frames carry. If no data frame follows,
	// a control frame does, which needs no credit.
	Announce(Status)
	// Flush ends a turn. It reports whether the path has nothing left to send and
	// no completion to wait for.
	Flush(Hints) (idle bool)
	// Release gives back the memory and the credit of a data frame. It may follow
	// the end of the path.
	Release(Buffer)
	// Tick advances the path's clock. It reports whether anything since the last
	// tick, other than a frame, has shown that the peer is alive. An error means
	// that the path has stalled.
	Tick(elapsed time.Duration) (alive bool, err error)
}

// Events is the owner of a path.
type Events interface {
	// Frame hands over what has arrived. A data frame must be released, even if
	// the result is an error, which blames the peer. A layer does nothing after it has
	// passed on a frame that is Alone, because the owner may have sent and released by then.
	Frame(*Frame) error
	// Writable asks for a turn, because something that had to wait may now go on.
	Writable()
	// Failed says that the path is lost. It may be said more than once.
	Failed(cause error)
}

// Status is the owner's part of a frame's header.
type Status struct {
	Flags wire.Flags
	// Fetched counts the peer's lent messages that have been read.
	Fetched uint8
}

// Hints tell a path what its owner is doing.
type Hints struct {
	// Waiting means that the owner awaits a status from the peer.
	Waiting bool
	// Behind means that it is not keeping up with what arrives.
	Behind bool
	// Closing means that it wants to know when everything has been sent.
	Closing bool
}

// Frame is a frame that has arrived. A control frame has no Buffer, and its Body
// lasts only for the call.
type Frame struct {
	Kind   wire.Kind
	Status Status
	Body   []byte
	Buffer Buffer
	// Alone means that no frame is right behind it, and that the call may run the
	// application's code and never return. Whoever keeps the frame for later clears it.
	Alone bool
}

// Buffer is the memory of a frame that has arrived.
type Buffer struct {
	Bytes []byte
	Key   uint32
}
