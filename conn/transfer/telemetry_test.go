//go:build linux

package transfer_test

import (
	"maps"
	"slices"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestTelemetry(t *testing.T) {
	const size = 1 << 20
	spans, reader := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	b := newBed(t, setup{clientSide: reactor.Config{TracerProvider: tracers, MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}})
	remote := b.share(b.memory(1, size), transfer.RegionConfig{})
	b.useAll(remote)
	ctx, parent := tracers.Tracer("test").Start(t.Context(), "parent")
	succeeds(t, remote.Write(ctx, whole(b.region(2, size))))
	wantError(t, outcome(t, remote.Read(ctx, whole(b.region(2, size+1)))), conn.ErrInvalid)

	batches := slices.DeleteFunc(spans.Ended(), func(s sdktrace.ReadOnlySpan) bool { return !s.Parent().Equal(parent.SpanContext()) })
	if len(batches) != 2 || batches[0].Name() != "rdma.transfer" || batches[0].Status().Code == codes.Error || batches[1].Status().Code != codes.Error {
		t.Fatalf("the spans are %+v", tracetest.SpanStubsFromReadOnlySpans(batches))
	}
	for _, want := range []attribute.KeyValue{
		attribute.String("rdma.operation.name", "write"), attribute.String("rdma.transfer.region", "region"),
		attribute.Int("rdma.transfer.ranges", 1), attribute.Int("rdma.transfer.bytes", size),
	} {
		if !slices.Contains(batches[0].Attributes(), want) {
			t.Errorf("the span lacks %v", want)
		}
	}

	got, want := map[string]int64{}, map[string]int64{}
	for _, l := range b.client.Links() {
		got[l.Addr+" write"], want[l.Addr+" read"], want[l.Addr+" write"] = 0, l.BytesRead, l.BytesWritten
	}
	var collected metricdata.ResourceMetrics
	testbed.Must(t, reader.Collect(t.Context(), &collected))
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if m.Name != "rdma.transfer.io" {
			continue
		}
		for _, point := range m.Data.(metricdata.Sum[int64]).DataPoints {
			link, _ := point.Attributes.Value("rdma.transfer.link")
			operation, _ := point.Attributes.Value("rdma.operation.name")
			got[link.AsString()+" "+operation.AsString()] = point.Value
		}
	}
	if !maps.Equal(got, want) {
		t.Errorf("the metrics say %v, and the links %v", got, want)
	}
}
