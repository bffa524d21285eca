package conn

import (
	"fmt"
	"net"
	"strings"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// Errors of a call. The call has had no effect.
var (
	// ErrClosed reports the use of a connection or listener after Close or Abort,
	// or after it ended cleanly. It wraps net.ErrClosed.
	ErrClosed = cause.ErrClosed
	// ErrNotConnected means that the connection is still dialling, or again.
	ErrNotConnected = cause.ErrNotConnected
	// ErrBacklogFull means that the caller must wait for Config.OnWritable.
	ErrBacklogFull = cause.ErrBacklogFull
	// ErrMessageSize means that a message is over the connection's limit.
	ErrMessageSize = cause.ErrMessageSize
	// ErrInvalid means that an operation makes no sense as it was given.
	ErrInvalid = cause.ErrInvalid
	// ErrAddress means that an address is not of the form HOST:PORT.
	ErrAddress = address.ErrMalformed
)

// Causes of a connection's end. The errors of package verbs are others.
var (
	// ErrAborted means that Abort was called, or Close before the handshake ended.
	ErrAborted = cause.ErrAborted
	// ErrPeerDisconnected means that the peer went without a graceful close.
	ErrPeerDisconnected = cause.ErrPeerDisconnected
	// ErrProtocol means that the peer broke the managed protocol.
	ErrProtocol = cause.ErrProtocol
	// ErrTLS means that only one end has TLS, that its handshake failed, or that a
	// frame was tampered with. Errors of crypto/tls are wrapped beside it.
	ErrTLS = cause.ErrTLS
	// ErrOutage means that a break has outlasted Config.Resume. It wraps
	// os.ErrDeadlineExceeded.
	ErrOutage = cause.ErrOutage
	// ErrForgotten means that the connection cannot resume, because the server has
	// closed its listener, has restarted or has ended it.
	ErrForgotten = cause.ErrForgotten
	// ErrPanic means that one of the connection's callbacks panicked, or called
	// runtime.Goexit.
	ErrPanic = loop.ErrPanic
	// ErrHandshakeTimeout, ErrPeerSilent, ErrStalled and ErrCloseTimeout report
	// that the matching timeout of Config passed. They wrap os.ErrDeadlineExceeded.
	ErrHandshakeTimeout = cause.ErrHandshakeTimeout
	ErrPeerSilent       = cause.ErrPeerSilent
	ErrStalled          = cause.ErrStalled
	ErrCloseTimeout     = cause.ErrCloseTimeout
)

// ClosedError is the failure that ended a connection. It wraps both its cause and
// net.ErrClosed.
type ClosedError struct {
	Cause error
}

func (e *ClosedError) Error() string   { return "connection failed: " + e.Cause.Error() }
func (e *ClosedError) Unwrap() []error { return []error{e.Cause, net.ErrClosed} }

// DialError tells why dialling ended without a connection. It wraps both of its
// errors.
type DialError struct {
	// Addr is what was dialled.
	Addr string
	// State is where Cause arose, or where the dial stood if there is none.
	State fsm.State
	// Attempts counts those begun, and those that another dial made for this one.
	Attempts int
	// Device is the last one used, if any.
	Device string
	// Cause is the last real failure, if there was one.
	Cause error
	// Stop is what cut dialling short, such as the context's error. It is nil if
	// Cause was permanent or the retries ran out.
	Stop error
}

func (e *DialError) Error() string {
	var b strings.Builder
	fmt.Fprintf(&b, "dial %s: ", e.Addr)
	if e.Stop != nil {
		fmt.Fprintf(&b, "%v; ", e.Stop)
	}
	fmt.Fprintf(&b, "attempt %d, in %s", e.Attempts, e.State)
	if e.Device != "" {
		fmt.Fprintf(&b, " on %s", e.Device)
	}
	if e.Cause != nil {
		fmt.Fprintf(&b, ": %v", e.Cause)
	}
	return b.String()
}

func (e *DialError) Unwrap() []error {
	var errs []error
	for _, err := range []error{e.Stop, e.Cause} {
		if err != nil {
			errs = append(errs, err)
		}
	}
	return errs
}

// RejectedError is a listener's refusal of a dial.
type RejectedError struct {
	// Reason is the peer's text, or on a raw connection its private data.
	Reason string
	// Final means that the dial is not retried. A refusal from a paused, full or
	// closing listener never is, nor is one on a raw connection.
	Final bool

	rejection //nolint:unused // cause.Class looks for its method.
}

func (e *RejectedError) Error() string {
	when := " for now"
	if e.Final {
		when = ""
	}
	return fmt.Sprintf("rejected%s: %q", when, strings.TrimRight(e.Reason, "\x00"))
}

// InFlightError is returned by a waiting call whose context ended after the
// device had been given its memory. It wraps the context's error.
type InFlightError struct {
	Err error
	// Done is closed when the device has let go. Until then the memory may still
	// be read or written, and its region cannot finish being released.
	Done <-chan struct{}
}

func (e *InFlightError) Error() string { return "the operation is still in flight: " + e.Err.Error() }
func (e *InFlightError) Unwrap() error { return e.Err }

// rejection is embedded under a name that is not exported.
type rejection = cause.IsRejection //nolint:unused // See RejectedError.
