package conn

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// keptTransitions is how many the status page shows.
const keptTransitions = 8

type event struct {
	name  fsm.Event
	cause error
}

// fire runs an event through the table, and then the new state's action. Events
// that an action raises wait until it has returned.
func (c *Conn) fire(name fsm.Event, cause error) {
	if c.events.Push(event{name, cause}); c.events.Len() > 1 {
		return
	}
	for c.events.Len() > 0 {
		ev := *c.events.Front()
		if t, moved := c.home.machine.Fire(&c.current, ev.name); moved {
			c.timer.Stop()
			c.enter(c.record(t, ev.cause))
		}
		c.events.Pop()
	}
}

func (c *Conn) fail(cause error) { c.fire(fsm.Fail, cause) }

func (c *Conn) record(t fsm.Transition, cause error) tracing.Step {
	h, now := c.home, c.home.loop.Now()
	step := tracing.Step{Transition: t, Entered: c.entered, At: now, Cause: cause, Attempt: 1, Lasting: t.From == fsm.Established}
	if c.dialer != nil {
		step.Attempt, step.Remote = c.dialer.attemptOf(t), c.dialer.remote
	}
	if l := c.link; l != nil {
		step.Local, step.Device = l.path.Local, l.deviceName()
		if l.path.Remote.IsValid() {
			step.Remote = l.path.Remote
		}
	}
	switch {
	case t.From == fsm.Established:
		c.trace.Begin(h.Tracer(), "rdma.close", trace.SpanKindInternal, now)
	case c.dialer != nil:
		c.trace.Begin(h.Tracer(), "rdma.connect", trace.SpanKindClient, c.entered)
	default:
		c.trace.Begin(h.Tracer(), "rdma.accept", trace.SpanKindServer, c.entered)
	}
	c.trace.Record(h.Tracer(), step)
	h.Metrics().Moved(t)
	if logger := h.loop.Logger(); cause != nil && logger.Enabled(context.Background(), slog.LevelDebug) {
		logger.Debug("connection event", "from", t.From, "event", t.Event, "remote", step.Remote, "error", cause)
	}
	if c.history.Len() == keptTransitions {
		c.history.Pop()
	}
	c.history.Push(status.Transition{Transition: t, At: now})
	c.entered = now
	c.mu.Lock()
	c.state = t.To
	c.mu.Unlock()
	return step
}

// enter starts the new state's deadline and does its work.
func (c *Conn) enter(step tracing.Step) {
	switch step.To {
	case fsm.ResolvingAddr:
		c.timer.Reset(c.cfg.HandshakeTimeout)
		c.dialer.resolveAddr()
	case fsm.ResolvingRoute:
		c.timer.Reset(c.cfg.HandshakeTimeout)
		c.dialer.resolveRoute()
	case fsm.Connecting:
		c.timer.Reset(c.cfg.HandshakeTimeout)
		c.dialer.connect()
	case fsm.Requested:
		c.timer.Reset(c.cfg.HandshakeTimeout)
		c.request.consider()
	case fsm.Accepting:
		c.timer.Reset(c.cfg.HandshakeTimeout)
		c.request.accept()
	case fsm.Established:
		c.open(step)
	case fsm.Draining:
		c.timer.Reset(c.cfg.CloseTimeout)
		c.link.work.Schedule()
	case fsm.Disconnecting:
		c.timer.Reset(c.cfg.CloseTimeout)
		c.link.disconnect()
	case fsm.Flushing:
		// Its deadline is the QP's bounded wait for the device.
		c.flush(step)
	case fsm.Backoff:
		c.retire(step)
		c.dialer.backOff()
	case fsm.Closed:
		c.retire(step)
		c.finish(step)
	default:
	}
}

func (c *Conn) deadlinePassed() {
	switch {
	case c.current.In(fsm.Backoff):
		c.dialer.delayOver()
	case c.current.In(fsm.Draining, fsm.Disconnecting):
		c.fire(fsm.Timeout, fmt.Errorf("%w after %v", ErrCloseTimeout, c.cfg.CloseTimeout))
	default:
		err := fmt.Errorf("%w after %v", ErrHandshakeTimeout, c.cfg.HandshakeTimeout)
		if c.link != nil && c.link.resolveErr != nil {
			err = fmt.Errorf("%w: %w", err, c.link.resolveErr)
		}
		c.fire(fsm.Timeout, err)
	}
}

// call runs one of the application's callbacks.
func (c *Conn) call(callback func(*Conn)) {
	if callback != nil {
		defer c.survivePanic()
		callback(c)
	}
}

// survivePanic, when deferred, turns a panic into the end of this connection.
func (c *Conn) survivePanic() {
	if value := recover(); value != nil {
		c.home.loop.Logger().Error("a callback panicked", "panic", value, "stack", string(debug.Stack()))
		if l := c.link; l != nil {
			l.discarding = true
		}
		c.fail(fmt.Errorf("%w: %v", ErrPanic, value))
	}
}
