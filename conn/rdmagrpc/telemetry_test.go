//go:build linux

package rdmagrpc_test

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"testing"

	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/baggage"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Our own spans and otelgrpc's say the same, join each other, and are never both recorded.
func TestOneSpanAtEachEnd(t *testing.T) {
	for name, with := range map[string]struct{ client, server bool }{
		"ours": {}, "otelgrpc": {true, true}, "otelgrpc at the client": {client: true}, "otelgrpc at the server": {server: true},
	} {
		t.Run(name, func(t *testing.T) {
			spans := tracetest.NewSpanRecorder()
			provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
			options := []otelgrpc.Option{
				otelgrpc.WithTracerProvider(provider),
				otelgrpc.WithPropagators(propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})),
			}
			var (
				client rdmagrpc.ClientConfig
				server rdmagrpc.ServerConfig
			)
			if with.client {
				client.StatsHandlers = []stats.Handler{otelgrpc.NewClientHandler(options...)}
			}
			if with.server {
				server.StatsHandlers = []stats.Handler{otelgrpc.NewServerHandler(options...)}
			}
			r, handlers := newReactor(t, reactor.Config{TracerProvider: provider}), make(chan context.Context, 1)
			s := serve(t, r, anyPort, server, service{unary: func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
				handlers <- ctx
				return nil, status.Error(codes.NotFound, "gone")
			}}.register)
			sent, err := baggage.Parse("tenant=a")
			must(t, err)
			err = unaryError(baggage.ContextWithBaggage(patient(t), sent), pb.NewTestServiceClient(connect(t, r, s.Addr().String(), client)))
			expectStatus(t, err, codes.NotFound, "gone")
			s.GracefulStop()
			checkSpans(receive(t, handlers), t, spans.Ended())
		})
	}
}

// otel lets a program set its provider after the libraries that use it have started. It can be
// set only once, so this test runs in a process of its own.
func TestGlobalProviderMayBeSetLate(t *testing.T) {
	const inChild = "RDMAREACTOR_TEST_GLOBAL_TRACER"
	if os.Getenv(inChild) == "" {
		child := exec.CommandContext(patient(t), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), inChild+"=1")
		output, err := child.CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		return
	}
	c := pair(t, rdmagrpc.ServerConfig{}, rdmagrpc.ClientConfig{}, service{})
	must(t, unaryError(patient(t), c))
	spans := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)))
	must(t, unaryError(patient(t), c))
	calls := slices.DeleteFunc(spans.Started(), func(s sdktrace.ReadWriteSpan) bool { return s.Name() != "grpc.testing.TestService/UnaryCall" })
	if len(calls) != 2 {
		t.Fatalf("the call has %d spans", len(calls))
	}
}

func checkSpans(handlers context.Context, t *testing.T, all []sdktrace.ReadOnlySpan) {
	const name = "grpc.testing.TestService/UnaryCall"
	all = slices.DeleteFunc(all, func(s sdktrace.ReadOnlySpan) bool { return s.Name() != name })
	if len(all) != 2 {
		t.Fatalf("the call has %d spans", len(all))
	}
	slices.SortFunc(all, func(a, b sdktrace.ReadOnlySpan) int { return int(a.SpanKind() - b.SpanKind()) })
	server, client := all[0], all[1]
	if client.SpanKind() != trace.SpanKindClient || server.SpanKind() != trace.SpanKindServer || client.Parent().IsValid() || server.Parent().SpanID() != client.SpanContext().SpanID() {
		t.Errorf("a %v span with the parent %v does not lead to a %v span", client.SpanKind(), client.Parent(), server.SpanKind())
	}
	if client.Status().Code != otelcodes.Error || server.Status().Code != otelcodes.Unset {
		t.Errorf("NOT_FOUND is %v at the client and %v at the server", client.Status(), server.Status())
	}
	for _, s := range all {
		for key, value := range map[string]string{"rpc.system.name": "grpc", "rpc.method": name, "rpc.response.status_code": "NOT_FOUND"} {
			if !slices.Contains(s.Attributes(), attribute.String(key, value)) {
				t.Errorf("the %v span lacks %s in %v", s.SpanKind(), key, s.Attributes())
			}
		}
	}
	if !trace.SpanContextFromContext(handlers).Equal(server.SpanContext()) || baggage.FromContext(handlers).Member("tenant").Value() != "a" {
		t.Errorf("the handler is in %v, with the baggage %q", trace.SpanContextFromContext(handlers), baggage.FromContext(handlers))
	}
}
