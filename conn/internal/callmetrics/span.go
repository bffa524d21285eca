package callmetrics

import (
	"net"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

// The options of the span at each end. They are shared, so that a call whose span records
// nothing allocates none.
var (
	ClientSpan = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindClient)}
	ServerSpan = []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindServer)}
)

// Describe gives a span the attributes of its call. The other end has the role "client" or
// "server", and its address is HOST:PORT or a list of those.
func Describe(span trace.Span, system, method, role, addr string) {
	all := []attribute.KeyValue{attribute.String("rpc.system.name", system), attribute.String("rpc.method", method)}
	span.SetAttributes(append(all, addressAttributes(role, addr)...)...)
}

func addressAttributes(role, addr string) []attribute.KeyValue {
	host, portText, _ := net.SplitHostPort(addr)
	port, err := strconv.Atoi(portText)
	if err != nil {
		return []attribute.KeyValue{attribute.String(role+".address", addr)}
	}
	return []attribute.KeyValue{attribute.String(role+".address", host), attribute.Int(role+".port", port)}
}

// EndSpan ends the span of a call. The text describes a failure.
func EndSpan(span trace.Span, o Outcome, text string) {
	span.SetAttributes(attribute.String("rpc.response.status_code", o.Status))
	if o.Failed {
		span.SetAttributes(attribute.String("error.type", o.Status))
		span.SetStatus(codes.Error, text)
	}
	span.End()
}
