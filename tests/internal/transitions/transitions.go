// Package transitions finds the rows of the state table that a test has not reached.
package transitions

import (
	"context"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/rdmareactor/rdmareactor/fsm"
)

// Unreached is a span exporter that holds the transitions which no span has shown yet.
type Unreached struct{ Left []fsm.Transition }

// New watches either the transitions that only TLS and resuming take, or all the others.
func New(ofTLSAndResuming bool) (*Unreached, *sdktrace.TracerProvider) {
	u := &Unreached{slices.DeleteFunc(fsm.Connection().Transitions(), func(t fsm.Transition) bool {
		theirs := []fsm.State{fsm.Securing, fsm.Suspended}
		return (slices.Contains(theirs, t.From) || slices.Contains(theirs, t.To) || t.Event == fsm.HandOver) != ofTLSAndResuming
	})}
	return u, sdktrace.NewTracerProvider(sdktrace.WithSyncer(u), sdktrace.WithSampler(sdktrace.AlwaysSample()))
}

// Shutdown implements sdktrace.SpanExporter.
func (*Unreached) Shutdown(context.Context) error { return nil }

// ExportSpans implements sdktrace.SpanExporter.
func (u *Unreached) ExportSpans(_ context.Context, spans []sdktrace.ReadOnlySpan) error {
	for _, span := range spans {
		attrs := attribute.NewSet(span.Attributes()...)
		text := func(key attribute.Key) string {
			value, _ := attrs.Value(key)
			return value.AsString()
		}
		taken := fsm.Transition{From: fsm.State(text("rdma.state.from")), Event: fsm.Event(text("rdma.event")), To: fsm.State(text("rdma.state.to"))}
		u.Left = slices.DeleteFunc(u.Left, func(t fsm.Transition) bool { return t == taken })
	}
	return nil
}
