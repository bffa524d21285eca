// Package path is the seam between messages and whatever carries them. A path
// moves frames in order and knows nothing of what they mean. Unless a comment
// says otherwise, everything here is for the loop alone.
package path

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// MinRate is the speed, in bytes a second, from which a path counts as working
// however much is queued on it. It is 100 kbit/s less a fifth for headers.
const MinRate = 10_000

// Ahead is the size by which Reserve is asked for a whole frame that nothing is
// waiting for yet. A path grants it only while it has memory to spare.
const Ahead = -1

// Path carries frames. Any of its methods may raise Writable, and only Flush and Tick
// may raise Failed, because the others can run under the backlog's lock.
type Path interface {
	// Reserve returns empty memory for the body of the next data frame, whose
	// capacity is size or, past Limits.FrameBody, as much of that as one frame takes.
	// If it returns nil, Writable follows. There is one
	// reservation at a time, and any goroutine may fill it.
	Reserve(size int) []byte
	// Commit sends the reserved frame, at the next Flush.
	Commit(kind wire.Kind, body []byte)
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
	// the result is an error, which blames the peer.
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
}

// Buffer is the memory of a frame that has arrived.
type Buffer struct {
	Bytes []byte
	Key   uint32
}

// Pinner is a path whose frames the application may hold on to.
type Pinner interface {
	// MayPin returns the memory that a buffer is in, or nil if the path cannot
	// spare it beside those that are pinned already.
	MayPin(buffer Buffer, pinned int) Memory
}

// Memory stays mapped while it is pinned. Unpin may be called anywhere.
type Memory interface {
	Pin()
	Unpin()
}

// OneSided is a path that can reach registered memory. A method that returns
// false or zero has to wait, and Writable follows.
type OneSided interface {
	// Resume posts more of the work that no longer holds up the backlog.
	Resume()
	// Reading reports whether a Read of the application's is unfinished.
	Reading() bool
	// Post posts what it can of an operation that is not a message, and reports
	// whether the next may start.
	Post(*Op) bool
	// Prepare reports whether a message may start, or has failed with Op.Err.
	Prepare(*Op) bool
	// CommitOp is Commit for a frame of a message. It adds up to gather bytes of
	// the op's slices to the body. A frame that gathers is reserved at full size.
	CommitOp(kind wire.Kind, body []byte, op *Op, gather int)

	// CanExpose reports whether Expose would succeed now. An error means that the
	// message has to be sent in frames.
	CanExpose(parts []Slice) (bool, error)
	// Expose lets the peer read the parts of a message, and appends their keys.
	Expose(op *Op, parts []Slice, to []wire.Piece) []wire.Piece
	// Withdraw ends the oldest Expose, whose message the peer has read.
	Withdraw()
	// Fetch starts to read the first bytes of a piece to an offset in a buffer, and
	// returns how many. Fetches finish in order, with a call of Fetched.
	Fetch(from wire.Piece, into *bulk.Buffer, offset int, by Fetcher) int
}

// Fetcher hears that the bytes of its oldest Fetch have landed.
type Fetcher interface{ Fetched(n int) }
