package rpc

import (
	"context"
	"errors"
	"net"

	"go.opentelemetry.io/otel/trace"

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

// observation is a call's telemetry on a server. Its method is nil if no handler was found.
type observation struct {
	span   trace.Span
	timing callmetrics.Timing
	method *method
}

func (o *observation) observed() bool { return o.span != nil || o.timing.Active() }

func (o *observation) end(err error) {
	if o.timing.Active() {
		o.timing.End(outcomeOf(o.method.label(), err))
	}
	endSpan(o.span, err)
}

// startSpan starts a child of ctx's span. The peer is the other end's address.
func (h host) startSpan(ctx context.Context, kind []trace.SpanStartOption, method, peerRole, peer string) trace.Span {
	_, span := h.Tracer().Start(ctx, method, kind...)
	if span.IsRecording() {
		callmetrics.Describe(span, system, method, peerRole, peer)
	}
	return span
}

func endSpan(span trace.Span, err error) {
	switch {
	case span == nil:
	case err == nil:
		callmetrics.EndSpan(span, outcomeOf("", nil), "")
	default:
		callmetrics.EndSpan(span, outcomeOf("", err), err.Error())
	}
}

// recordCalled ends a client's measurement.
func recordCalled(timing callmetrics.Timing, method string, err error) {
	if !timing.Active() {
		return
	}
	_, handled := errors.AsType[*RemoteError](err)
	method = timing.Name(method, err == nil || handled || errors.Is(err, ErrHandlerPanic))
	if errors.Is(err, ErrUnknownMethod) {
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
