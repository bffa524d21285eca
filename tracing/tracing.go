// Package tracing turns state transitions into OpenTelemetry spans and the
// loop's counters into metrics. It uses the API only: the application chooses
// the SDK, through reactor.Config or otel's global providers.
package tracing

import (
	"context"
	"net/netip"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Scope is the instrumentation scope of every span and metric.
const Scope = "github.com/rdmareactor/rdmareactor"

// Step is one transition with its circumstances.
type Step struct {
	fsm.Transition
	// Entered is when the state that is left began, and At when it ended.
	Entered, At time.Time
	// Cause is the error behind the event, if any.
	Cause error
	// Attempt counts a dial's attempts from 1.
	Attempt       int
	Local, Remote netip.AddrPort
	Device        string
	// Lasting marks a state without a deadline. Its span is an instant, and the
	// time spent in it is an attribute.
	Lasting bool
	// Provider carries the connection, and Fallback is why the preferred one does not.
	Provider string
	Fallback error
	// Pairing is set if the connection was paired.
	Pairing *verbs.Pairing
}

// Lifecycle is the trace of one connection or membership: a series of phases,
// such as connecting and closing, with a child span for each transition. No
// span is open between phases. The zero value is ready for use.
type Lifecycle struct {
	phase  trace.Span
	parent trace.SpanContext
}

// Follow makes later phases children of a span, which may be a peer's.
func (l *Lifecycle) Follow(parent trace.SpanContext) { l.parent = parent }

// Context identifies the open phase, or else the span that later ones follow.
func (l *Lifecycle) Context() trace.SpanContext {
	if l.phase != nil {
		return l.phase.SpanContext()
	}
	return l.parent
}

// Begin opens a phase, unless one is open.
func (l *Lifecycle) Begin(tracer trace.Tracer, name string, kind trace.SpanKind, at time.Time) {
	if l.phase == nil {
		ctx := trace.ContextWithSpanContext(context.Background(), l.parent)
		_, l.phase = tracer.Start(ctx, name, trace.WithSpanKind(kind), trace.WithTimestamp(at))
	}
}

// Record adds a transition to the open phase, if that is sampled.
func (l *Lifecycle) Record(tracer trace.Tracer, s Step) {
	if l.phase == nil || !l.phase.IsRecording() {
		return
	}
	attrs := append(s.place(),
		attribute.String("rdma.state.from", string(s.From)),
		attribute.String("rdma.state.to", string(s.To)),
		attribute.String("rdma.event", string(s.Event)),
	)
	start := s.Entered
	if s.Lasting {
		start = s.At
		attrs = append(attrs, attribute.Float64("rdma.state.duration", s.At.Sub(s.Entered).Seconds()))
	}
	if s.Cause != nil {
		attrs = append(attrs, attribute.String("rdma.cause", s.Cause.Error()))
	}
	_, span := tracer.Start(trace.ContextWithSpan(context.Background(), l.phase), string(s.From)+" → "+string(s.To),
		trace.WithTimestamp(start), trace.WithAttributes(attrs...))
	if s.Cause != nil {
		span.SetStatus(codes.Error, s.Cause.Error())
	}
	span.End(trace.WithTimestamp(s.At))
}

// PathChanged adds an instant span, if the connection is sampled, for a move of its
// messages to shared memory or back.
func (l *Lifecycle) PathChanged(tracer trace.Tracer, sharedMemory bool, at time.Time) {
	if !l.Context().IsSampled() {
		return
	}
	path := "queue_pair"
	if sharedMemory {
		path = "shared_memory"
	}
	_, span := tracer.Start(trace.ContextWithSpanContext(context.Background(), l.Context()), "rdma.path",
		trace.WithTimestamp(at), trace.WithAttributes(attribute.String("rdma.path", path)))
	span.End(trace.WithTimestamp(at))
}

// End closes the open phase at its last step, as failed if err is not nil.
func (l *Lifecycle) End(last Step, err error) {
	if l.phase == nil {
		return
	}
	if l.phase.IsRecording() {
		l.phase.SetAttributes(last.place()...)
		if err != nil {
			l.phase.SetStatus(codes.Error, err.Error())
		}
	}
	l.phase.End(trace.WithTimestamp(last.At))
	l.phase = nil
}

func (s Step) place() []attribute.KeyValue {
	attrs := append(make([]attribute.KeyValue, 0, 13), attribute.Int("rdma.attempt", s.Attempt))
	if s.Local.IsValid() {
		attrs = append(attrs,
			attribute.String("network.local.address", s.Local.Addr().String()),
			attribute.Int("network.local.port", int(s.Local.Port())))
	}
	if s.Remote.IsValid() {
		attrs = append(attrs,
			attribute.String("network.peer.address", s.Remote.Addr().String()),
			attribute.Int("network.peer.port", int(s.Remote.Port())))
	}
	if s.Device != "" {
		attrs = append(attrs, attribute.String("rdma.device", s.Device))
	}
	if s.Provider != "" {
		attrs = append(attrs, attribute.String("rdma.provider", s.Provider))
	}
	if s.Pairing != nil {
		attrs = append(attrs, attribute.String("rdma.pairing", s.Pairing.String()))
	}
	if s.Fallback != nil {
		attrs = append(attrs, attribute.String("rdma.fallback", s.Fallback.Error()))
	}
	return attrs
}
