package rpc

import (
	"context"
	"net"
	"runtime/debug"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// host is a reactor's loop, logger and tracer.
type host struct{ *engine.Engine }

func hostOf(r *reactor.Reactor) host { return host{(*engine.Engine)(r)} }

// survivePanic is deferred around a callback that concerns one call alone.
func (h host) survivePanic() {
	if value := recover(); value != nil {
		h.logPanic("a call's callback panicked", value)
	}
}

func (h host) logPanic(message string, value any, args ...any) {
	h.Loop().Logger().Error(message, append(args, "panic", value, "stack", string(debug.Stack()))...)
}

// startSpan starts a child of ctx's span. The peer is the other end's HOST:PORT.
func (h host) startSpan(ctx context.Context, kind trace.SpanKind, method, peer string) trace.Span {
	role := "server"
	if kind == trace.SpanKindServer {
		role = "client"
	}
	// The address has been connected to or checked, so it parses.
	name, portText, _ := net.SplitHostPort(peer)
	port, _ := strconv.Atoi(portText)
	_, span := h.Tracer().Start(ctx, method, trace.WithSpanKind(kind), trace.WithAttributes(
		attribute.String("rpc.system", "rdmareactor"), attribute.String("rpc.method", method),
		attribute.String(role+".address", name), attribute.Int(role+".port", port)))
	return span
}

// post runs fn on the loop, or here if that has ended.
func (h host) post(fn func()) {
	if !h.Loop().Post(fn) {
		fn()
	}
}

func endSpan(span trace.Span, err error) {
	if span == nil {
		return
	}
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}
