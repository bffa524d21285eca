// Package callmetrics records the durations and spans of calls, by the OpenTelemetry
// conventions for RPC. Every attribute of a metric comes from a bounded set.
package callmetrics

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/rdmareactor/rdmareactor/tracing"
)

// Other stands for the name of a method that is not known to exist.
const Other = "_OTHER"

// maxMethods is how many names a client keeps. A server that answers to any name could
// otherwise make the set as large as its callers like.
const maxMethods = 1024

// Recorder is the histogram of a client or a server. A nil one records nothing.
type Recorder struct {
	durations metric.Float64Histogram
	common    []attribute.KeyValue

	mu        sync.RWMutex
	confirmed map[string]bool
	options   map[Outcome][]metric.RecordOption
}

// Outcome is how a call ended.
type Outcome struct {
	Method, Status string
	// Failed makes Status the error.type as well.
	Failed bool
}

// NewServer returns a server's recorder.
func NewServer(provider metric.MeterProvider, system string) *Recorder {
	return newRecorder(provider, system, "rpc.server.call.duration", "Time from the arrival of a call to its end.")
}

// NewClient returns the recorder of a client of addr, which is HOST:PORT or a list.
func NewClient(provider metric.MeterProvider, system, addr string) *Recorder {
	r := newRecorder(provider, system, "rpc.client.call.duration", "Time from the start of a call to its end.")
	r.common = append(r.common, addressAttributes("server", addr)...)
	return r
}

func newRecorder(provider metric.MeterProvider, system, name, about string) *Recorder {
	// The conventions' buckets start at 5 ms, which would put most calls in the first.
	durations, err := provider.Meter(tracing.Scope).Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(about),
		metric.WithExplicitBucketBoundaries(25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3,
			0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10))
	if err != nil {
		otel.Handle(err)
	}
	return &Recorder{
		durations: durations, common: []attribute.KeyValue{attribute.String("rpc.system.name", system)},
		confirmed: make(map[string]bool), options: make(map[Outcome][]metric.RecordOption),
	}
}

// Timing is a call that is being measured, or zero.
type Timing struct {
	recorder *Recorder
	start    time.Duration
}

// epoch lets time.Since serve as a clock, at half the cost of time.Now.
var epoch = time.Now()

// Start begins to measure a call, if anything listens.
func (r *Recorder) Start() Timing {
	if r == nil || r.durations == nil || !r.durations.Enabled(context.Background()) {
		return Timing{}
	}
	return Timing{r, time.Since(epoch)}
}

// Active reports whether End will record anything. The other methods need it to.
func (t Timing) Active() bool { return t.recorder != nil }

// Name returns what a client may call a method: its name once a server has shown that
// it exists, as confirm says of this call, and Other until then.
func (t Timing) Name(method string, confirm bool) string {
	r := t.recorder
	r.mu.RLock()
	known := r.confirmed[method]
	r.mu.RUnlock()
	if !known && confirm {
		r.mu.Lock()
		known = len(r.confirmed) < maxMethods
		if known {
			r.confirmed[method] = true
		}
		r.mu.Unlock()
	}
	if !known {
		return Other
	}
	return method
}

// End records the call.
func (t Timing) End(o Outcome) {
	t.recorder.durations.Record(context.Background(), (time.Since(epoch) - t.start).Seconds(), t.recorder.optionsOf(o)...)
}

func (r *Recorder) optionsOf(o Outcome) []metric.RecordOption {
	r.mu.RLock()
	options := r.options[o]
	r.mu.RUnlock()
	if options != nil {
		return options
	}
	all := append(slices.Clone(r.common), attribute.String("rpc.method", o.Method), attribute.String("rpc.response.status_code", o.Status))
	if o.Failed {
		all = append(all, attribute.String("error.type", o.Status))
	}
	options = []metric.RecordOption{metric.WithAttributeSet(attribute.NewSet(all...))}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.options[o] = options
	return options
}
