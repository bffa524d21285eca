package conn

import (
	"context"
	"fmt"
	"log/slog"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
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
//
// A callback may end its goroutine. So an event whose action calls the application
// is fired from a job, a task or a timer, and that action defers whatever follows.
func (c *Conn) fire(name fsm.Event, cause error) {
	c.events.Push(event{name, cause})
	c.runEvents()
}

func (c *Conn) runEvents() {
	if c.firing {
		return
	}
	c.firing = true
	defer func() {
		if c.firing = false; c.events.Len() > 0 {
			c.shared.loop.Schedule(loop.Poll, c.runEvents)
		}
	}()
	for c.events.Len() > 0 {
		ev := c.events.Pop()
		if t, moved := c.shared.machine.Fire(&c.current, ev.name); moved {
			c.timer.Stop()
			c.enter(c.record(t, ev.cause))
		}
	}
}

func (c *Conn) record(t fsm.Transition, cause error) tracing.Step {
	s, now := c.shared, c.shared.loop.Now()
	step := tracing.Step{Transition: t, Entered: c.entered, At: now, Cause: cause, Attempt: 1, Lasting: t.From == fsm.Established}
	if c.dial != nil {
		step.Attempt, step.Remote = c.dial.AttemptOf(t), c.dial.Remote
	}
	if l := c.link; l != nil {
		step.Local, step.Device = l.Route.Local, l.DeviceName()
		if l.Route.Remote.IsValid() {
			step.Remote = l.Route.Remote
		}
	}
	switch {
	case t.From == fsm.Established:
		c.trace.Begin(s.Tracer(), "rdma.close", trace.SpanKindInternal, now)
	case c.dial != nil:
		c.trace.Begin(s.Tracer(), "rdma.connect", trace.SpanKindClient, c.entered)
	default:
		c.trace.Begin(s.Tracer(), "rdma.accept", trace.SpanKindServer, c.entered)
	}
	c.trace.Record(s.Tracer(), step)
	s.Metrics().Moved(t)
	if logger := s.loop.Logger(); cause != nil && logger.Enabled(context.Background(), slog.LevelDebug) {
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
	if c.current.In(fsm.ResolvingAddr, fsm.ResolvingRoute, fsm.Connecting, fsm.Requested, fsm.Accepting) {
		c.timer.Reset(c.cfg.HandshakeTimeout)
	} else if c.current.In(fsm.Draining, fsm.Disconnecting) {
		c.timer.Reset(c.cfg.CloseTimeout)
	}
	switch step.To {
	case fsm.ResolvingAddr:
		c.dial.ResolveAddr(c.newLink())
	case fsm.ResolvingRoute:
		c.dial.ResolveRoute()
	case fsm.Connecting:
		c.dial.connect()
	case fsm.Requested:
		if c.request.Consider(c.cfg.OnRequest != nil) {
			c.guard(func() { c.cfg.OnRequest(&Request{c}) })
		}
	case fsm.Accepting:
		c.request.Accept()
	case fsm.Established:
		c.open(step)
	case fsm.Draining:
		c.job.Schedule()
	case fsm.Disconnecting:
		c.link.Stop()
		if err := c.link.Disconnect(); err != nil {
			c.link.Failed(err)
		}
	case fsm.Flushing:
		// Its deadline is the queue pair's bounded wait for the device.
		c.flush(step)
	case fsm.Backoff:
		defer c.dial.BackOff()
		c.retire(step)
	case fsm.Closed:
		defer c.finish(step)
		c.retire(step)
	default:
	}
}

func (c *Conn) deadlinePassed() {
	if c.current.In(fsm.Draining, fsm.Disconnecting) {
		c.fire(fsm.Timeout, fmt.Errorf("%w after %v", ErrCloseTimeout, c.cfg.CloseTimeout))
	} else {
		c.fire(fsm.Timeout, c.link.HandshakeTimeout())
	}
}

// guard runs the application's code. If that fails, so does this connection.
func (c *Conn) guard(fn func()) {
	c.shared.loop.Guard("a callback", fn, func(err error) {
		if l := c.link; l != nil {
			l.gate.Discard()
			l.inCallback = false
		}
		c.fire(fsm.Fail, err)
		c.job.Schedule()
	})
}
