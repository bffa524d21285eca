package rdmagrpc

import (
	"context"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/engine"
)

// system names gRPC in spans and metrics.
const system = "grpc"

// telemetry is this package's own spans and metrics. It is zero at an end that has stats
// handlers, so that nothing which they record is doubled.
type telemetry struct {
	tracer  trace.Tracer
	metrics *callmetrics.Recorder
	// placeholder is nil unless tracer belongs to what otel gives out until a program sets a
	// provider. That records nothing, and yet allocates twice for each span.
	placeholder trace.TracerProvider
}

func newTelemetry(e *engine.Engine, metrics *callmetrics.Recorder) telemetry {
	t, provider := telemetry{tracer: e.Tracer(), metrics: metrics}, e.Config().Tracers
	if packageOf(provider) == "go.opentelemetry.io/otel/internal/global" {
		t.placeholder = provider
	}
	return t
}

// observation is the telemetry of one call.
type observation struct {
	// span is nil unless it records.
	span   trace.Span
	timing callmetrics.Timing
}

// start returns the context that has the call's span, if it has one.
func (t *telemetry) start(ctx context.Context, method string, kind []trace.SpanStartOption) (context.Context, observation) {
	o := observation{timing: t.metrics.Start()}
	if t.tracer == nil || t.placeholder != nil && t.placeholder == otel.GetTracerProvider() {
		return ctx, o
	}
	traced, span := t.tracer.Start(ctx, method, kind...)
	if span.IsRecording() {
		o.span = span
	} else if !span.SpanContext().IsValid() {
		return ctx, o
	}
	return traced, o
}

func (o *observation) record(method string, err error, failed func(codes.Code) bool) {
	if o.span == nil && !o.timing.Active() {
		return
	}
	st := status.Convert(err)
	outcome := callmetrics.Outcome{Method: method, Status: codeName(st.Code()), Failed: failed(st.Code())}
	if o.timing.Active() {
		o.timing.End(outcome)
	}
	if o.span != nil {
		callmetrics.EndSpan(o.span, outcome, st.Message())
	}
}

// w3c is how a trace and its baggage travel, so that either end may use otelgrpc instead.
var w3c = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})

// carrier is a propagation.TextMapCarrier. Its metadata may be nil.
type carrier struct{ md rpc.Metadata }

func (c *carrier) Get(key string) string { return first(c.md, key) }

func (c *carrier) Set(key, value string) {
	delete(c.md, key)
	c.md = with(c.md, key, value)
}

// Keys is for propagators that do not know their own.
func (*carrier) Keys() []string { return nil }
