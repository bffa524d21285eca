// Package reactor runs the event loop on which connections live. One goroutine
// serves the provider's connection-manager, completion and device events,
// timers, and tasks from other goroutines; every callback of package conn runs
// on it, and so must not block.
package reactor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// maxTasks is how many of the application's tasks and timers may be waiting.
const maxTasks = 1 << 16

var (
	// ErrClosed reports the use of a closed reactor. It wraps net.ErrClosed.
	ErrClosed = loop.ErrClosed
	// ErrBusy reports that 65,536 tasks and timers are waiting already.
	ErrBusy = errors.New("too many tasks are waiting for the reactor")
)

// Config describes a reactor. The zero value is a good default. Operators can fill in
// some of the fields that are zero, as [Config.WithEnvironment] says.
type Config struct {
	// Provider is the RDMA implementation. Nil means [Any], which uses RDMA where that
	// works and TCP elsewhere. To insist on RDMA, name ibv.Provider: if it has no usable
	// device, New fails and says why.
	Provider verbs.Provider
	// Spin is how long the loop polls without sleeping after its last activity,
	// trading a core for latency. Zero or GOMAXPROCS=1 means never, and a negative value
	// never whatever RDMAREACTOR_SPIN says.
	Spin time.Duration
	// TypeOfService is the IP TOS or traffic-class byte of the connections and datagram
	// endpoints that set none.
	TypeOfService uint8
	// CPUs pins the loop's thread to these CPUs. Empty means no pinning.
	CPUs []int
	// CompletionVector picks the interrupt vector of the reactor's completion
	// queues, modulo the number that a device has.
	CompletionVector int
	// Pool sizes the registered buffers on each device.
	Pool pool.Config
	// MaxReassembly bounds the bytes of all large messages that are arriving at
	// one time, and so the size of one. Zero means 256 MiB.
	MaxReassembly int
	// SharedMemory says whether a busy connection between two processes of this host
	// moves its messages to shared memory. Both ends must allow it.
	SharedMemory SharedMemory
	// SharedMemoryUsers lists the user ids, beside this process's own, that it shares
	// memory with.
	SharedMemoryUsers []int
	// TracerProvider and MeterProvider receive the telemetry. Nil means otel's
	// global provider.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
	// Logger is told of stalls, panics and failures. Nil means that warnings and errors
	// go to slog.Default. For silence, give it slog.DiscardHandler.
	Logger *slog.Logger
}

// Reactor is an event loop with an open provider. Its methods may be called from
// any goroutine, but those that take a context wait, and so not in a callback.
type Reactor engine.Engine

// New opens the provider and starts the loop. On systems other than Linux it
// returns an error that wraps errors.ErrUnsupported.
func New(cfg Config) (*Reactor, error) {
	if cfg.MaxReassembly < 0 || cfg.CompletionVector < 0 {
		return nil, errors.New("reactor: MaxReassembly and CompletionVector cannot be negative")
	}
	cfg, err := cfg.WithEnvironment()
	if err != nil {
		return nil, fmt.Errorf("reactor: %w", err)
	}
	poolCfg, err := cfg.Pool.Resolve()
	if err != nil {
		return nil, fmt.Errorf("reactor: %w", err)
	}
	inner := engine.Config{
		Provider:      cfg.Provider,
		Loop:          loop.Config{Spin: max(cfg.Spin, 0), CPUs: cfg.CPUs, Logger: cfg.Logger},
		Devices:       device.Config{Pool: poolCfg, CompletionVector: cfg.CompletionVector},
		MaxReassembly: cmp.Or(cfg.MaxReassembly, 256<<20),
		TypeOfService: cfg.TypeOfService,
		Tracers:       cmp.Or(cfg.TracerProvider, otel.GetTracerProvider()),
		Meters:        cmp.Or(cfg.MeterProvider, otel.GetMeterProvider()),
	}
	inner.SharedMemory, err = cfg.sharedMemory()
	if err != nil {
		return nil, err
	}
	e, err := start(inner)
	if err != nil {
		return nil, fmt.Errorf("reactor: %w", err)
	}
	r := (*Reactor)(e)
	err = r.checkUsable()
	if err != nil {
		_ = r.Shutdown(context.Background())
		return nil, fmt.Errorf("reactor: %w", err)
	}
	return r, nil
}

func (r *Reactor) engine() *engine.Engine { return (*engine.Engine)(r) }

// Provider names the provider in use, such as "ibv", "iwarp" or "any".
func (r *Reactor) Provider() string {
	if r.engine().Config().Devices.Fallback != nil {
		return Any{}.Name()
	}
	return r.engine().Config().Provider.Name()
}

// Close aborts every connection, closes every listener and ends the loop. It
// does not wait; Done tells when all is released.
func (r *Reactor) Close() error {
	r.engine().Close()
	return nil
}

// Done is closed when the loop has ended and released everything.
func (r *Reactor) Done() <-chan struct{} { return r.engine().Loop().Done() }

// Shutdown is Close, and then waits for Done. What has not been sent is lost; use
// Drain to deliver it.
func (r *Reactor) Shutdown(ctx context.Context) error {
	r.engine().Close()
	return r.engine().Loop().Await(ctx, r.Done())
}

// Drain closes everything on the reactor gracefully, and waits for Done. First servers
// answer the calls that they have, then clients finish theirs and streams close, and
// last all connections, listeners and datagram endpoints send what they were given and
// close. An accepted connection goes on answering until its peer has closed.
//
// Nil means that nothing was lost: no connection failed, no send was refused, and no
// earlier Close was cut short. If ctx ends first, Drain calls Close and returns ctx's
// error. If Close is called first, it returns ErrClosed.
func (r *Reactor) Drain(ctx context.Context) error { return r.engine().Drain(ctx) }

// Post runs task on the loop, in order with other posted tasks. A task that
// panics or calls runtime.Goexit is logged, and the loop continues.
func (r *Reactor) Post(task func()) error {
	return r.submit(func() { r.run(task) })
}

// AfterFunc runs task on the loop after d, unless stop is called first or the
// reactor is closed. Stop may be called anywhere; called on the loop, it is
// certain to keep a task that has not run from running.
func (r *Reactor) AfterFunc(d time.Duration, task func()) (stop func(), err error) {
	l := r.engine().Loop()
	t := &timedTask{reactor: r, task: task}
	t.timer = l.NewTimer(t.fire)
	err = r.submit(func() {
		if !t.finished.Load() {
			t.timer.Reset(d)
		}
	})
	if err != nil {
		t.finished.Store(true)
	}
	return t.stop, err
}

// Yield tells the loop that the running callback has woken a goroutine, so that it
// gives way at the end of the turn. It cuts the latency of handing a message to another
// goroutine, where Config.Spin is set or the turn has also sent a message.
func (r *Reactor) Yield() { r.engine().Loop().Yield() }

func (r *Reactor) submit(task func()) error {
	e := r.engine()
	err := ErrClosed
	if e.Tasks().Add(1) > maxTasks {
		err = ErrBusy
	} else if !e.Closed() && e.Loop().Post(task) {
		return nil
	}
	e.Tasks().Add(-1)
	return err
}

func (r *Reactor) run(task func()) {
	r.engine().Tasks().Add(-1)
	r.engine().Loop().Guard("a task", task, nil)
}
