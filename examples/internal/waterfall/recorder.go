package waterfall

import (
	"context"
	"slices"
	"sync"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// Recorder is a span exporter that keeps every span, and so suits a short run.
type Recorder struct {
	mu    sync.Mutex
	spans []Span
}

// ExportSpans keeps the spans.
func (r *Recorder) ExportSpans(_ context.Context, spans []sdktrace.ReadOnlySpan) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range spans {
		r.spans = append(r.spans, Span{s.Name(), s.SpanContext().SpanID().String(), s.Parent().SpanID().String(), s.StartTime(), s.EndTime()})
	}
	return nil
}

// Shutdown leaves the spans in place.
func (*Recorder) Shutdown(context.Context) error { return nil }

// Spans returns those that have ended so far.
func (r *Recorder) Spans() []Span {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.spans)
}
