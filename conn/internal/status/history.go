package status

import (
	"context"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// keptTransitions is how many the status page shows.
const keptTransitions = 8

// History reports one connection's transitions as spans, metrics and log lines, and
// keeps the latest. Use it on the loop.
type History struct {
	tracing.Lifecycle
	// Entered is when the present state began.
	Entered time.Time
	recent  fifo.Queue[Transition]
}

// Record reports a transition, and fills in the times of its step.
func (h *History) Record(e *engine.Engine, step *tracing.Step, dialled bool) {
	step.Entered, step.At, step.Lasting = h.Entered, e.Loop().Now(), step.From == fsm.Established
	switch {
	case step.To == fsm.Suspended:
		h.Begin(e.Tracer(), "rdma.resume", trace.SpanKindInternal, step.At)
	case step.Lasting:
		h.Begin(e.Tracer(), "rdma.close", trace.SpanKindInternal, step.At)
	case dialled:
		h.Begin(e.Tracer(), "rdma.connect", trace.SpanKindClient, h.Entered)
	default:
		h.Begin(e.Tracer(), "rdma.accept", trace.SpanKindServer, h.Entered)
	}
	h.Lifecycle.Record(e.Tracer(), *step)
	e.Metrics().Moved(step.Transition)
	logger := e.Loop().Logger()
	if step.Cause != nil && logger.Enabled(context.Background(), slog.LevelDebug) {
		logger.Debug("connection event", "from", step.From, "event", step.Event, "remote", step.Remote, "error", step.Cause)
	}
	if h.recent.Len() == keptTransitions {
		h.recent.Drop()
	}
	h.recent.Push(Transition{step.Transition, step.At})
	h.Entered = step.At
}

// RecordPath reports that the messages have moved to shared memory, or back.
func (h *History) RecordPath(e *engine.Engine, sharedMemory bool) {
	h.PathChanged(e.Tracer(), sharedMemory, e.Loop().Now())
	e.Metrics().PathChanged(sharedMemory)
}

// Recent returns the latest transitions, oldest first.
func (h *History) Recent() (all []Transition) {
	for i := range h.recent.Len() {
		all = append(all, *h.recent.At(i))
	}
	return all
}
