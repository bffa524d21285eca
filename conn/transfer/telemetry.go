package transfer

import (
	"context"
	"log/slog"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// telemetry reports to a reactor's tracer, meter, logger and status page.
type telemetry struct{ engine *engine.Engine }

func telemetryOf(r *reactor.Reactor) telemetry { return telemetry{(*engine.Engine)(r)} }

func (t telemetry) logger() *slog.Logger { return t.engine.Loop().Logger() }

func (t telemetry) clients() *status.TransferClients { return status.Clients(t.engine) }

// isolate runs a callback off the loop. It logs a panic, and returns it as an error.
func (t telemetry) isolate(what string, callback func()) error {
	return t.engine.Loop().Isolate(what, callback)
}

func (t telemetry) bytesCounter() (metric.Int64Counter, error) {
	return t.engine.Config().Meters.Meter(tracing.Scope).Int64Counter("rdma.transfer.io",
		metric.WithUnit("By"), metric.WithDescription("Bytes that batches have moved, by link."))
}

func operationName(write bool) attribute.KeyValue {
	if write {
		return attribute.String("rdma.operation.name", "write")
	}
	return attribute.String("rdma.operation.name", "read")
}

func linkName(addr string) attribute.KeyValue { return attribute.String("rdma.transfer.link", addr) }

func linkLabels(addr string, write bool) metric.AddOption {
	return metric.WithAttributeSet(attribute.NewSet(linkName(addr), operationName(write)))
}

func (t telemetry) startSpan(ctx context.Context, region string, write bool, ranges int) trace.Span {
	_, span := t.engine.Tracer().Start(ctx, "rdma.transfer", trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(
		operationName(write), attribute.String("rdma.transfer.region", region), attribute.Int("rdma.transfer.ranges", ranges)))
	return span
}

func recordFailover(span trace.Span, addr string, cause error) {
	span.AddEvent("failover", trace.WithAttributes(linkName(addr), attribute.String("rdma.cause", cause.Error())))
}

func endSpan(span trace.Span, moved int64, err error) {
	span.SetAttributes(attribute.Int64("rdma.transfer.bytes", moved))
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}
