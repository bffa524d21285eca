package rpc

import (
	"context"
	"errors"
	"net"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
)

// system names this protocol in spans and metrics.
const system = "rdmareactor"

// statuses name the causes of failure. A handler's own codes are not among them,
// because there may be any number.
var statuses = []struct {
	cause error
	name  string
}{
	{context.Canceled, "CANCELLED"},
	{context.DeadlineExceeded, "DEADLINE_EXCEEDED"},
	{ErrNotReady, "NOT_READY"},
	{ErrOverloaded, "OVERLOADED"},
	{ErrUnknownMethod, "UNKNOWN_METHOD"},
	{ErrHandlerPanic, "PANICKED"},
	{conn.ErrMessageSize, "MESSAGE_SIZE"},
	{conn.ErrInvalid, "INVALID"},
	{errors.ErrUnsupported, "UNSUPPORTED"},
	{net.ErrClosed, "CLOSED"},
}

func outcomeOf(method string, err error) callmetrics.Outcome {
	if err == nil {
		return callmetrics.Outcome{Method: method, Status: "OK"}
	}
	for _, s := range statuses {
		if errors.Is(err, s.cause) {
			return callmetrics.Outcome{Method: method, Status: s.name, Failed: true}
		}
	}
	return callmetrics.Outcome{Method: method, Status: "FAILED", Failed: true}
}

// recordServed ends a server's measurement. m is nil if no handler was found.
func recordServed(timing callmetrics.Timing, m *method, err error) {
	if timing.Active() {
		timing.End(outcomeOf(m.label(), err))
	}
}

// recordCalled ends a client's measurement.
func recordCalled(timing callmetrics.Timing, method string, err error) {
	if !timing.Active() {
		return
	}
	_, handled := errors.AsType[*RemoteError](err)
	if method = timing.Name(method, err == nil || handled || errors.Is(err, ErrHandlerPanic)); errors.Is(err, ErrUnknownMethod) {
		method = callmetrics.Other
	}
	timing.End(outcomeOf(method, err))
}

// label is the method's name in telemetry, where a client must not be able to make
// up values.
func (m *method) label() string {
	if m == nil || m.unknown {
		return callmetrics.Other
	}
	return m.name
}

func (c *ClientConfig) recorder(h host, addr string) *callmetrics.Recorder {
	if c.NoMetrics {
		return nil
	}
	return callmetrics.NewClient(h.Config().Meters, system, addr)
}
