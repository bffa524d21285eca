package transfer

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// The errors of this package. It also uses conn.ErrInvalid for a bad argument,
// conn.ErrClosed after a Close, and conn.ErrBacklogFull for too many batches or
// open regions.
var (
	// ErrNotFound means that the server has published nothing under the name.
	ErrNotFound = errors.New("no such region")
	// ErrDenied means that this peer lacks the right to read or write the region.
	ErrDenied = errors.New("permission denied")
	// ErrWithdrawn means that the server has withdrawn the region. One that it
	// publishes later under the same name must be opened anew.
	ErrWithdrawn = errors.New("the region was withdrawn")
	// ErrReplaced means that the version which a batch needs has been replaced. The
	// Remote stays usable, and later batches get the new version.
	ErrReplaced = errors.New("the region was replaced")
	// ErrRestarted means that the region was opened on a server that has since been
	// restarted. The client carries on with the new one, where the name can be opened again.
	ErrRestarted = errors.New("the server has restarted, so the region must be opened again")
	// ErrDifferentServer means that an address leads to another server than the rest.
	ErrDifferentServer = errors.New("the address leads to a different server")
	// ErrNoLink means that no link has worked for ClientConfig.OutageTimeout, or that
	// links kept failing under a batch.
	ErrNoLink = errors.New("no live link")
	// ErrInDoubt accompanies the error of a batch whose remote ranges may still
	// change, or whose notice may have been delivered. Without it, a failed batch has
	// no further effect, and its notice is never delivered.
	ErrInDoubt = errors.New("the outcome is in doubt")
)

var (
	errUnfenced      = fmt.Errorf("%w: the remote ranges may still change", ErrInDoubt)
	errNoticeInDoubt = fmt.Errorf("%w: the notice may have been delivered", ErrInDoubt)
	errFault         = errors.New("memory cannot be accessed; it may be a mapping that is read-only, or whose file was truncated")
	errCallback      = fmt.Errorf("at the server, %w", conn.ErrPanic)
	errShuttingDown  = fmt.Errorf("%w: the server is shutting down", ErrWithdrawn)
	errInCallback    = invalid("a call that waits would stop a reactor's loop; make it on another goroutine")
	errNoNotices     = fmt.Errorf("the server has no OnNotice: %w", errors.ErrUnsupported)
)

// inCallback reports whether the caller must not wait.
func inCallback() bool { return loop.OnAnyLoop() }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", conn.ErrInvalid, fmt.Sprintf(format, args...))
}

// limitError is a conn.ErrBacklogFull without that one's advice, which is for connections.
type limitError string

func (e limitError) Error() string { return string(e) }
func (limitError) Unwrap() error   { return conn.ErrBacklogFull }

func tooMany(limit int, what, remedy string) error {
	return limitError(fmt.Sprintf("a client can have at most %d %s; %s", limit, what, remedy))
}

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", conn.ErrProtocol, fmt.Sprintf(format, args...))
}

// statusError returns the error that a server's answer stands for.
func statusError(m message) error {
	switch m.code {
	case statusOK:
		return nil
	case statusNotFound:
		return ErrNotFound
	case statusDenied:
		return ErrDenied
	case statusWithdrawn:
		return ErrWithdrawn
	case statusReplaced:
		return ErrReplaced
	case statusFault:
		return fmt.Errorf("the server's %w", errFault)
	case statusForgotten:
		return fmt.Errorf("the server has forgotten this client; %w", errNoticeInDoubt)
	case statusNoNotices:
		return errNoNotices
	case statusPanic:
		if m.kind == kindNoticed {
			return fmt.Errorf("%w; %w", errCallback, errNoticeInDoubt)
		}
		return errCallback
	}
	return fmt.Errorf("the server refused: %q", m.body[:min(len(m.body), maxText)])
}

// statusOf is the inverse of statusError, for the errors of an Open.
func statusOf(err error) (status uint8, text []byte) {
	switch {
	case errors.Is(err, ErrNotFound):
		return statusNotFound, nil
	case errors.Is(err, ErrDenied):
		return statusDenied, nil
	case errors.Is(err, ErrWithdrawn):
		return statusWithdrawn, nil
	case errors.Is(err, ErrReplaced):
		return statusReplaced, nil
	case errors.Is(err, errCallback):
		return statusPanic, nil
	}
	text = []byte(err.Error())
	return statusOther, text[:min(len(text), maxText)]
}
