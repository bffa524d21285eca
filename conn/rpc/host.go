package rpc

import (
	"container/list"
	"context"
	"net"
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

// stepSize is how many calls or frames are handled before the loop does other work.
const stepSize = 256

// member lets a reactor's drain wait for a server, a session or a client. It is
// for the loop alone.
type member struct {
	engine *engine.Engine
	place  *list.Element
	drain  func()
}

// join calls drain when the reactor is drained, which may be at once.
func (m *member) join(h host, stage engine.Stage, drain func()) {
	m.engine, m.drain = h.Engine, drain
	if m.place = h.JoinAt(stage, m); m.place == nil {
		drain()
	}
}

func (m *member) leave() {
	if m.place != nil {
		m.engine.Leave(m.place)
		m.place = nil
	}
}

// Drain implements engine.Drainer.
func (m *member) Drain() { m.drain() }

// Evict implements engine.Member. A reactor that is closed waits for no handler;
// servers and clients end with its Lifetime.
func (m *member) Evict() { m.leave() }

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
		attribute.String("rpc.system", system), attribute.String("rpc.method", method),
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
