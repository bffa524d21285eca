//go:build linux

package tracing_test

import (
	"context"
	"fmt"
	"log"
	"sync"
	"testing"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// collect returns sums and histogram counts, keyed by name{attributes}.
func collect(t *testing.T, reader sdkmetric.Reader) map[string]int64 {
	var data metricdata.ResourceMetrics
	bed.Must(t, reader.Collect(context.Background(), &data))
	values := map[string]int64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		switch points := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range points.DataPoints {
				values[m.Name+"{"+p.Attributes.Encoded(attribute.DefaultEncoder())+"}"] = p.Value
			}
		case metricdata.Histogram[float64]:
			values[m.Name] = int64(points.DataPoints[0].Count)
		}
	}
	return values
}

// globalReader is set up once, because only the first global provider takes over instruments.
var globalReader = sync.OnceValue(func() sdkmetric.Reader {
	reader := sdkmetric.NewManualReader()
	otel.SetMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
	return reader
})

func TestLevelsAreRightIfTheProviderIsSetLate(t *testing.T) {
	const established = "rdma.connection.count{rdma.connection.state=Established}"
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	reader := globalReader()
	open := collect(t, reader)[established]
	p.Finish(t)
	closed := collect(t, reader)[established]
	if open != 2 || closed != 0 {
		t.Errorf("two reactors counted %d established connections, and %d after the close", open, closed)
	}
	bed.Must(t, p.Client.Reactor().Shutdown(bed.Context(t)))
	bed.Must(t, p.Server.Reactor().Shutdown(bed.Context(t)))
	_, reported := collect(t, reader)[established]
	if reported {
		t.Error("the provider still holds reactors that have ended")
	}
}

func TestMetricsCountWhatHappened(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	client := bed.Reactor(t, reactor.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})
	server := bed.Reactor(t, reactor.Config{})
	asked := false
	p := bed.ConnectOn(t, client, server, conn.Config{}, conn.Config{OnMessage: bed.Echo, MaxWindow: 1, OnRequest: func(r *conn.Request) {
		if asked {
			_ = r.Accept(nil)
			return
		}
		asked = true
		_ = r.RejectForNow("a reason that must not become a label")
	}})
	for _, size := range []int{10, 20_000} {
		bed.Must(t, p.Client.Send(make([]byte, size)))
		p.Client.Expect(t, make([]byte, size))
	}
	bed.Until(t, "the pool's use is published", func() bool { return collect(t, reader)["rdma.pool.usage{rdma.pool.state=used}"] > 0 })
	n := collect(t, reader)["rdma.connection.count{rdma.connection.state=Established}"]
	if n != 1 {
		t.Errorf("%d connections count as established", n)
	}
	p.Finish(t)
	bed.Until(t, "the pool is seen to be free", func() bool { return collect(t, reader)["rdma.pool.usage{rdma.pool.state=used}"] == 0 })

	got := collect(t, reader)
	for key, want := range map[string]int64{
		"rdma.connection.count{rdma.connection.state=Established}": 0,
		"rdma.connection.count{rdma.connection.state=Backoff}":     0,
		"rdma.connection.connect.duration":                         1,
		"rdma.connection.retries{error.type=rejected}":             1,
		"rdma.connection.closes{}":                                 1,
		"rdma.messages{network.io.direction=transmit}":             2,
		"rdma.messages{network.io.direction=receive}":              2,
		"rdma.io{network.io.direction=transmit}":                   20_010,
		"rdma.io{network.io.direction=receive}":                    20_010,
		"rdma.pool.usage{rdma.pool.state=used}":                    0,
	} {
		value, ok := got[key]
		if !ok || value != want {
			t.Errorf("%s is %d (present: %v), want %d", key, value, ok, want)
		}
	}
	if got["rdma.credit.stalls{}"] == 0 || got["rdma.loop.lag"] == 0 {
		t.Errorf("no stalls or no lag samples in %v", got)
	}
}

// Every transition is a span under the phase that it belongs to.
func Example() {
	spans := tracetest.NewSpanRecorder()
	r, err := reactor.New(reactor.Config{
		Provider:       iwarp.Provider{},
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)),
	})
	if err != nil {
		log.Panic(err)
	}
	defer r.Close()
	ln, err := conn.Listen(r, "127.0.0.1:0", conn.Config{})
	if err != nil {
		log.Panic(err)
	}
	_, dialErr := conn.Dial(context.Background(), r, ln.Addr().String(), conn.Config{})
	if dialErr != nil {
		log.Panic(dialErr)
	}
	var connect trace.SpanID
	for _, span := range spans.Ended() {
		if span.Name() == "rdma.connect" {
			connect = span.SpanContext().SpanID()
		}
	}
	for _, span := range spans.Ended() {
		if span.Parent().SpanID() == connect && span.SpanKind() == trace.SpanKindInternal {
			fmt.Println(span.Name())
		}
	}
	// Output:
	// Idle → ResolvingAddr
	// ResolvingAddr → ResolvingRoute
	// ResolvingRoute → Connecting
	// Connecting → Established
}
