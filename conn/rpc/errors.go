package rpc

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Causes of a [CallError]. Others are a [*RemoteError], the context's error,
// conn.ErrMessageSize for a request or reply over its limit, conn.ErrClosed after
// Client.Close, and whatever ended the connection.
var (
	// ErrNotReady means that the client had no connection to send the call on.
	ErrNotReady = errors.New("the client is not ready")
	// ErrOverloaded means that the server or the client had too many calls, or held too much.
	ErrOverloaded = errors.New("overloaded")
	// ErrUnknownMethod means that the server has no handler of that name.
	ErrUnknownMethod = errors.New("unknown method")
	// ErrHandlerPanic means that the handler panicked or called runtime.Goexit; the
	// server logs how.
	ErrHandlerPanic = errors.New("the handler panicked")
)

// ErrAnswered is what a handler gets for answering a call twice.
var ErrAnswered = errors.New("the call has been answered already")

// CallError is the failure of a call.
type CallError struct {
	Method string
	// MayHaveRun is false if the call was never sent or the server refused it, so
	// that it is safe to repeat.
	MayHaveRun bool
	Err        error
}

func (e *CallError) Error() string {
	outcome := "did not run"
	_, answered := e.Err.(*RemoteError) //nolint:errorlint // Only the direct cause comes from this call's handler.
	if answered {
		outcome = "failed"
	} else if e.MayHaveRun {
		outcome = "may have run"
	}
	return fmt.Sprintf("call %q %s: %v", e.Method, outcome, e.Err)
}

func (e *CallError) Unwrap() error { return e.Err }

// RemoteError is an error that a handler gave to [Request.Fail].
type RemoteError struct {
	// Code is the application's own. Zero stands for an error of any other type.
	Code uint32
	// Message is cut to 4 KiB on its way.
	Message string
}

// Error quotes the message, since a peer wrote it.
func (e *RemoteError) Error() string {
	if e.Code == 0 {
		return fmt.Sprintf("remote error: %q", e.Message)
	}
	return fmt.Sprintf("remote error %d: %q", e.Code, e.Message)
}

// Is matches errors of the same code, other than zero, so that both ends can
// share sentinels.
func (e *RemoteError) Is(target error) bool {
	other, ok := target.(*RemoteError)
	return ok && e.Code != 0 && e.Code == other.Code
}

// failureOf never gives a refusal: a handler that passes on the ErrOverloaded of
// a call of its own has run all the same.
func failureOf(err error) wire.Failure {
	remote, ok := errors.AsType[*RemoteError](err)
	if ok {
		return wire.Failure{Status: wire.Failed, Code: remote.Code, Text: remote.Message}
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return wire.Failure{Status: wire.DeadlinePassed}
	}
	return wire.Failure{Status: wire.Failed, Text: err.Error()}
}

func errorOf(f wire.Failure) error {
	var cause error
	switch f.Status {
	case wire.Failed:
		return &RemoteError{Code: f.Code, Message: f.Text}
	case wire.Panicked:
		cause = ErrHandlerPanic
	case wire.TooLarge, wire.RequestTooLarge:
		cause = conn.ErrMessageSize
	case wire.Cancelled:
		cause = context.Canceled
	case wire.DeadlinePassed, wire.ExpiredInQueue:
		cause = context.DeadlineExceeded
	case wire.UnknownMethod:
		cause = ErrUnknownMethod
	case wire.Overloaded, wire.Exhausted:
		cause = ErrOverloaded
	default:
		cause = fmt.Errorf("unknown status %d", f.Status)
	}
	if f.Text == "" {
		return cause
	}
	return fmt.Errorf("%w: the server says %q", cause, f.Text)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", conn.ErrInvalid, fmt.Sprintf(format, args...))
}

func violation(err error) error { return fmt.Errorf("%w: %w", conn.ErrProtocol, err) }

func checkMethod(name string) error {
	if name == "" || len(name) > wire.MaxMethod {
		return invalid("a method's name has 1 to %d bytes, not %d", wire.MaxMethod, len(name))
	}
	return nil
}

func checkBody(what string, size, limit int) error {
	if size > limit {
		return fmt.Errorf("%w: the %s has %d bytes, and the limit is %d", conn.ErrMessageSize, what, size, limit)
	}
	return nil
}

// misplaced is the violation of a peer that sends a message where none of its kind belongs.
func misplaced(h wire.Header) error {
	return fmt.Errorf("a message of kind %d is out of place", h.Kind)
}
