package datagram

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Errors that mean here what they mean in package conn, and are the same values.
var (
	// ErrClosed reports the use of an endpoint that has closed. It wraps
	// net.ErrClosed.
	ErrClosed = conn.ErrClosed
	// ErrBacklogFull means that the caller must wait for Config.OnWritable.
	ErrBacklogFull = conn.ErrBacklogFull
	// ErrMessageSize means that a datagram is over the MTU.
	ErrMessageSize = conn.ErrMessageSize
	// ErrAddress means that an address is malformed, or of the wrong kind.
	ErrAddress = conn.ErrAddress
	// ErrPanic means that one of the endpoint's callbacks panicked or called
	// runtime.Goexit.
	ErrPanic = conn.ErrPanic
)

// Errors of datagrams alone. The call has had no effect.
var (
	// ErrUnavailable means that the endpoint has lost its device, or is out of a
	// group for now, and is trying to get it back.
	ErrUnavailable = errors.New("unavailable for now")
	// ErrJoined means that the endpoint has joined the group already.
	ErrJoined = errors.New("already joined")
	// ErrNotJoined means that the endpoint never joined the group, or has left it.
	ErrNotJoined = errors.New("not joined")
	// ErrTooMany means that the endpoint has 256 groups, or 256 unfinished calls
	// of Resolve.
	ErrTooMany = errors.New("too many at once")
)

func timedOut(after time.Duration) error {
	return fmt.Errorf("no answer in %v: %w", after, os.ErrDeadlineExceeded)
}

var errNoCallback = fmt.Errorf("%w: done is nil, so the result would be lost", conn.ErrInvalid)
