package cause

import (
	"context"
	"errors"
	"net"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Rejection is the error of a listener's refusal.
type Rejection interface {
	error
	rejection()
}

// IsRejection makes the error that embeds it a Rejection.
type IsRejection struct{}

func (IsRejection) rejection() {} //nolint:unused // Class looks for it.

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

var errorClasses = []struct {
	err   error
	class string
}{
	{ErrOutage, "outage"},
	{ErrForgotten, "forgotten"},
	{ErrTLS, "tls"},
	{ErrAborted, "aborted"},
	{context.Canceled, "aborted"},
	{ErrProtocol, "protocol"},
	{loop.ErrPanic, "panic"},
	{ErrHandshakeTimeout, "handshake_timeout"},
	{ErrPeerSilent, "heartbeat_timeout"},
	{ErrStalled, "stalled"},
	{ErrCloseTimeout, "close_timeout"},
	{verbs.ErrAccess, "access"},
	{ErrPeerDisconnected, "peer_disconnected"},
	{syscall.ECONNREFUSED, "refused"},
	{pool.ErrExhausted, "resources"},
	{verbs.ErrLockedMemory, "resources"},
	{net.ErrClosed, "aborted"},
}

// Class names an error for metrics, from a fixed set.
func Class(err error) string {
	if err == nil {
		return ""
	}
	for _, c := range errorClasses {
		if errors.Is(err, c.err) {
			return c.class
		}
	}
	switch {
	case is[Rejection](err):
		return "rejected"
	case is[*net.DNSError](err):
		return "lookup"
	case is[*verbs.DeviceError](err):
		return "device"
	case is[*verbs.CompletionError](err):
		return "completion"
	case is[*verbs.CMError](err):
		return "connection_manager"
	}
	return "_OTHER"
}
