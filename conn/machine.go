package conn

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
)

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
		c.firing = false
		if c.events.Len() > 0 {
			c.shared.loop.Schedule(loop.Poll, c.runEvents)
		}
	}()
	// Actions log, trace and call the application, so an assist leaves them to the loop.
	for c.events.Len() > 0 && !c.shared.loop.Assisted() {
		ev := c.events.Pop()
		t, moved := c.shared.machine.Fire(&c.current, ev.name)
		if moved {
			c.timer.Stop()
			c.enter(c.record(t, ev.cause))
		}
	}
}

func (c *Conn) record(t fsm.Transition, cause error) tracing.Step {
	step := tracing.Step{Transition: t, Cause: cause, Attempt: 1}
	if c.dial != nil {
		step.Attempt, step.Remote = c.dial.AttemptOf(t), c.dial.Remote
	}
	if c.link != nil {
		c.link.Describe(&step)
	} else if c.opened {
		step.Remote = c.Info().Remote
	}
	if c.endpoint != nil {
		c.endpoint.SetState(t.To)
	}
	c.history.Record(c.shared.Engine, &step, c.dial != nil)
	c.mu.Lock()
	c.state = t.To
	c.mu.Unlock()
	return step
}

// enter starts the new state's deadline and does its work.
func (c *Conn) enter(step tracing.Step) {
	// Each attempt of a dial keeps its own deadlines.
	if c.current.In(fsm.Requested, fsm.Accepting, fsm.Securing) {
		c.timer.Reset(c.cfg.HandshakeTimeout)
	}
	switch step.To {
	case fsm.ResolvingAddr:
		c.dial.Attempt()
	case fsm.Connecting:
		c.dial.routed()
	case fsm.Requested:
		if c.request.Consider(c.cfg.OnRequest != nil) {
			c.guard(func() { c.cfg.OnRequest(&Request{c}) })
		}
	case fsm.Accepting:
		c.request.Accept()
	case fsm.Securing:
		c.startEndpoint()
	case fsm.Established:
		if step.From == fsm.Suspended {
			c.resumption.resumed(step)
		} else {
			c.open(step)
		}
	case fsm.Draining:
		c.watchClose()
		c.job.Schedule()
	case fsm.Disconnecting:
		c.stopCloseWatch()
		c.timer.Reset(c.cfg.CloseTimeout)
		c.link.Stop()
		err := c.link.Disconnect()
		if err != nil {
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
		if step.Event == fsm.HandOver {
			c.handOver(step)
		}
		c.retire(step)
	default:
	}
}

func (c *Conn) deadlinePassed() {
	switch c.current.State() {
	case fsm.Disconnecting:
		c.fire(fsm.Timeout, c.closeTimeout())
	case fsm.Securing:
		stage := "in TLS"
		if c.cfg.TLS == nil {
			stage = "waiting for the listener to open its end"
		}
		c.fire(fsm.Timeout, fmt.Errorf("%w after %v, %s", ErrHandshakeTimeout, c.cfg.HandshakeTimeout, stage))
	default:
		c.fire(fsm.Timeout, c.link.HandshakeTimeout())
	}
}

// turn runs what the application is owed, and then the endpoint. If a callback
// panics or exits, the next turn goes on behind it.
func (c *Conn) turn() {
	returned := false
	// This is guard, without its closures.
	defer func() {
		if !returned {
			c.shared.loop.Recovered("a callback", recover(), c.callbackFailed)
		}
	}()
	switch {
	case !c.backlog.RunCallbacks():
	case c.failure == nil && c.endpoint != nil:
		c.endpoint.Turn()
	case c.failure != nil && (c.endpoint == nil || c.endpoint.Finish(c.failure)):
		c.released()
	}
	returned = true
}

// guard runs the application's code. If that fails, so does this connection.
func (c *Conn) guard(fn func()) { c.shared.loop.Guard("a callback", fn, c.callbackFailed) }

func (c *Conn) callbackFailed(err error) {
	if c.endpoint != nil {
		c.endpoint.Discard()
	}
	c.fire(fsm.Fail, err)
	c.job.Schedule()
}
