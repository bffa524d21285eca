// Package cause holds the errors that the parts of a connection raise. Package
// conn exports and documents them.
package cause

import (
	"errors"
	"fmt"
	"net"
	"os"
)

// Errors of a call.
var (
	ErrClosed       = fmt.Errorf("rdma: %w", net.ErrClosed)
	ErrNotConnected = errors.New("not connected")
	ErrBacklogFull  = errors.New("the send backlog is full; wait for OnWritable or use SendWait")
	ErrMessageSize  = errors.New("message too large")
	ErrInvalid      = errors.New("invalid operation")
	ErrReleased     = Invalid("the region has been released")
)

// Causes of a connection's end.
var (
	ErrAborted                = errors.New("aborted")
	ErrPeerDisconnected       = errors.New("the peer disconnected without closing")
	ErrProtocol               = errors.New("protocol violation by the peer")
	ErrTLS                    = errors.New("TLS failed")
	ErrForgotten              = errors.New("the server no longer has the connection")
	ErrOutage           error = timeoutError("the connection was broken for too long")
	ErrHandshakeTimeout error = timeoutError("the handshake timed out")
	ErrPeerSilent       error = timeoutError("the peer missed its heartbeats")
	ErrStalled          error = timeoutError("the connection stalled")
	ErrCloseTimeout     error = timeoutError("the graceful close timed out")
)

type timeoutError string

func (e timeoutError) Error() string { return string(e) }
func (timeoutError) Unwrap() error   { return os.ErrDeadlineExceeded }

// Protocol marks err as the peer's violation of the protocol.
func Protocol(err error) error { return fmt.Errorf("%w: %w", ErrProtocol, err) }

// Invalid returns an error that wraps ErrInvalid.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
