//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func tracedBed(t *testing.T) (*bed, *tracetest.SpanRecorder) {
	spans := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	return newBedOn(t, reactor.Config{TracerProvider: provider}, rpc.ServerConfig{}, rpc.ClientConfig{}), spans
}

func childOf(t *testing.T, spans *tracetest.SpanRecorder, parent trace.SpanContext) (child sdktrace.ReadOnlySpan) {
	t.Helper()
	testbed.Until(t, "a child span has ended", func() bool {
		for _, s := range spans.Ended() {
			if s.Parent().SpanID() == parent.SpanID() && s.SpanContext().TraceID() == parent.TraceID() {
				child = s
			}
		}
		return child != nil
	})
	return child
}

func TestSpansJoinTheCallersTrace(t *testing.T) {
	b, spans := tracedBed(t)
	state, err := trace.ParseTraceState("vendor=1")
	testbed.Must(t, err)
	var traces byte
	for _, form := range forms {
		for _, c := range []struct {
			end    func(rpc.Request, context.CancelFunc) error
			status codes.Code
		}{
			{func(r rpc.Request, _ context.CancelFunc) error { return r.Reply(nil) }, codes.Unset},
			{func(r rpc.Request, _ context.CancelFunc) error { return r.Respond(rpc.Response{}) }, codes.Unset},
			{func(r rpc.Request, _ context.CancelFunc) error { return r.Fail(errors.New("no")) }, codes.Error},
			{func(_ rpc.Request, cancel context.CancelFunc) error {
				cancel()
				return nil
			}, codes.Error},
		} {
			traces++
			caller := trace.NewSpanContext(trace.SpanContextConfig{
				TraceID: trace.TraceID{traces}, SpanID: trace.SpanID{1}, TraceFlags: trace.FlagsSampled, TraceState: state,
			})
			ctx, cancel := context.WithCancel(trace.ContextWithSpanContext(testbed.Context(t), caller))
			pending := form(ctx, b.client, rpc.Call{Method: "hold"})
			r := testbed.Receive(t, b.held)
			handlers := trace.SpanContextFromContext(r.Context())
			testbed.Must(t, c.end(r, cancel))
			testbed.Receive(t, pending)
			cancel()

			client := childOf(t, spans, caller)
			server := childOf(t, spans, client.SpanContext())
			for kind, s := range map[trace.SpanKind]sdktrace.ReadOnlySpan{trace.SpanKindClient: client, trace.SpanKindServer: server} {
				if s.SpanKind() != kind || s.Name() != "hold" || s.Status().Code != c.status || !slices.Contains(s.Attributes(), attribute.String("rpc.method", "hold")) {
					t.Errorf("the %v span is a %v named %q, with %v and %v", kind, s.SpanKind(), s.Name(), s.Status(), s.Attributes())
				}
			}
			if !handlers.Equal(server.SpanContext()) || handlers.TraceState().Get("vendor") != "1" {
				t.Errorf("the handler is in %v, and the server's span is %v", handlers, server.SpanContext())
			}
			if !slices.Contains(client.Attributes(), attribute.Int("server.port", int(b.server.Addr().Port()))) || !slices.Contains(client.Attributes(), attribute.String("rpc.system.name", "rdmareactor")) {
				t.Errorf("the client's span has %v", client.Attributes())
			}
		}
	}
}

func TestOnlySampledCallsHaveSpans(t *testing.T) {
	b, spans := tracedBed(t)
	unsampled := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{2}, Remote: true})
	for _, caller := range []trace.SpanContext{unsampled, {}} {
		start(trace.ContextWithSpanContext(testbed.Context(t), caller), b.client, rpc.Call{Method: "hold"})
		got := trace.SpanContextFromContext(testbed.Receive(t, b.held).Context())
		if !got.Equal(caller) {
			t.Errorf("%v reached the handler as %v", caller, got)
		}
	}
	if slices.ContainsFunc(spans.Started(), func(s sdktrace.ReadWriteSpan) bool { return s.Name() == "hold" }) {
		t.Error("a call has a span")
	}
}

func TestBaggageReachesTheHandler(t *testing.T) {
	b := newBed(t, rpc.ServerConfig{}, rpc.ClientConfig{})
	sent, err := baggage.Parse("tenant=a%20b")
	testbed.Must(t, err)
	start(baggage.ContextWithBaggage(testbed.Context(t), sent), b.client, rpc.Call{Method: "hold"})
	got := baggage.FromContext(testbed.Receive(t, b.held).Context())
	if got.Member("tenant").Value() != "a b" {
		t.Errorf("the handler got %v", got)
	}
}
