// Package engine is the inside of a reactor, as the packages built on one see
// it: the loop, the devices, the telemetry, and the members that must end
// before it does.
package engine

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// publishPeriod is how stale the metrics of the message path can be.
const publishPeriod = time.Second

// Config describes an engine; nothing in it is left to a default.
type Config struct {
	Provider      verbs.Provider
	Loop          loop.Config
	Devices       device.Config
	MaxReassembly int
	TypeOfService uint8
	SharedMemory  SharedMemory
	Tracers       trace.TracerProvider
	Meters        metric.MeterProvider
}

// SharedMemory says whether connections within this host use it, and with whom.
type SharedMemory struct {
	On    bool
	Users []int
	// Churn is for tests. Unless it is zero, rings are offered at the first frame, one
	// frame in Churn stays on the queue pair, and the rings come and go at random.
	Churn int
}

// Engine has no exported fields, so that reactor.Reactor, which is defined as
// one, shows nothing of it. Convert with (*engine.Engine)(r).
type Engine struct {
	cfg     Config
	loop    *loop.Loop
	hub     *device.Hub
	tracer  trace.Tracer
	metrics *tracing.Metrics
	publish verbs.Timer

	membership
	closed   atomic.Bool
	tasks    atomic.Int32
	locals   sync.Map
	lifetime context.Context
	end      context.CancelFunc
}

// New starts a loop and opens the provider on it.
func New(cfg Config) (*Engine, error) {
	e := &Engine{cfg: cfg, tracer: cfg.Tracers.Tracer(tracing.Scope)}
	var err error
	e.metrics, err = tracing.NewMetrics(cfg.Meters)
	if err != nil {
		return nil, err
	}
	cfg.Loop.Lag = e.metrics.Lagged
	simulated, ok := cfg.Provider.(loop.Simulated)
	if ok {
		cfg.Loop.Simulator = simulated.Simulator()
	}
	if cfg.Loop.Simulator != nil {
		// Rings are set up over real sockets and in real time, which would stop a simulation.
		e.cfg.SharedMemory.On = false
	}
	e.loop, err = loop.New(cfg.Loop)
	if err != nil {
		e.metrics.Close()
		return nil, err
	}
	e.hub, err = loop.Call(context.Background(), e.loop, e.open)
	if err != nil {
		_ = e.loop.Await(context.Background(), e.loop.Done())
		e.metrics.Close()
		return nil, err
	}
	e.lifetime, e.end = context.WithCancel(context.Background())
	return e, nil
}

func (e *Engine) open() (*device.Hub, error) {
	hub, err := device.Open(e.loop, e.cfg.Provider, e.cfg.Devices, e.metrics)
	if err != nil {
		e.loop.Stop()
		return nil, err
	}
	e.cursors = map[**list.Element]struct{}{}
	e.step.Init(e.loop, loop.Settle, e.advance)
	e.publish = e.loop.NewTimer(func() {
		hub.UpdateCounters()
		e.metrics.Publish()
		e.publish.Reset(publishPeriod)
	})
	e.publish.Reset(publishPeriod)
	return hub, nil
}

// Config returns what the engine was made from. It may be called anywhere.
func (e *Engine) Config() *Config { return &e.cfg }

// Loop returns the loop. It may be called anywhere.
func (e *Engine) Loop() *loop.Loop { return e.loop }

// Hub returns the devices, for use on the loop.
func (e *Engine) Hub() *device.Hub { return e.hub }

// Tracer may be used anywhere.
func (e *Engine) Tracer() trace.Tracer { return e.tracer }

// Metrics are for use on the loop.
func (e *Engine) Metrics() *tracing.Metrics { return e.metrics }

// Lifetime ends with Close or the end of a drain. It may be used anywhere.
func (e *Engine) Lifetime() context.Context { return e.lifetime }

// Tasks counts the application's tasks that wait for the loop.
func (e *Engine) Tasks() *atomic.Int32 { return &e.tasks }

// Closed reports whether Lifetime has ended. It may be called anywhere.
func (e *Engine) Closed() bool { return e.closed.Load() }

// Local returns the engine's one value of type T, for a package's own state. It
// may be called anywhere; if calls race, create may run twice.
func Local[T any](e *Engine, create func(*Engine) *T) *T {
	var key *T
	value, ok := e.locals.Load(key)
	if !ok {
		value, _ = e.locals.LoadOrStore(key, create(e))
	}
	return value.(*T)
}
