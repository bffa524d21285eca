package stream

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
)

const (
	// quietTime is how long a drain leaves a stream open that has no work under way.
	quietTime = 2 * time.Second
	// defaultCloseTimeout is that of package conn.
	defaultCloseTimeout = 30 * time.Second
)

// Work that a drain has given up on.
var (
	errUnanswered  = errors.New("a stream was neither answered nor closed after its last Read")
	errUnread      = errors.New("a stream had bytes that the program never read")
	errNoReply     = errors.New("a Read was still waiting for a reply")
	errStuckWrite  = errors.New("a Write was still waiting for the peer to read")
	errNotAccepted = errors.New("a stream that the peer had written to was never accepted")
	errLateWrite   = errors.New("an accepted stream was written to after the drain had closed it")
)

// drain is a stream's part in a graceful shutdown. The dialler ends its direction first,
// and the accepted end last, when its program closes it. The loop alone uses it.
type drain struct {
	begun, left bool
	// activity is what had moved at the last tick, and idle the time since that changed.
	activity uint64
	idle     time.Duration
}

// member is a stream as its reactor sees it.
type member struct{ stream *Conn }

func (m member) Evict() { m.stream.leave() }

func (m member) Drain() { m.stream.beginDrain() }

// join makes the reactor's drain wait for the stream. Accepted streams are drained first,
// since their programs may need dialled ones in order to answer.
func (c *Conn) join() {
	stage := engine.Clients
	if c.listener != nil {
		stage = engine.Servers
	}
	c.element = c.engine().JoinAt(stage, member{c})
	switch {
	case c.element != nil || c.engine().Closed():
	case c.listener != nil:
		c.beginDrain()
	default:
		c.closeForDrain()
	}
}

func (c *Conn) leave() {
	if c.drain.left {
		return
	}
	c.drain.left = true
	c.timer.Stop()
	c.engine().Leave(c.element)
	if c.listener != nil {
		c.listener.forget(c)
	}
}

func (c *Conn) beginDrain() {
	if c.drain.begun || c.drain.left {
		return
	}
	c.drain.begun = true
	c.needTick()
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	if c.listener != nil {
		_ = c.controlLocked(controlStop, 0)
		return
	}
	c.out.ending = controlEnd
	c.endIfAsked()
}

// receiveStop refuses further Writes. The program has until the next tick to end the
// direction itself, so that the peer can tell a whole stream from one that was cut short.
func (c *Conn) receiveStop() error {
	if c.listener != nil {
		return errControl
	}
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	c.out.ending = cmp.Or(c.out.ending, controlStopped)
	c.tickAfter(tickPeriod)
	return nil
}

func (c *Conn) receiveStopped() error {
	if c.listener == nil || !c.drain.begun {
		return errControl
	}
	return c.receiveEnd(errDraining)
}

// endIfAsked ends our direction for a drain, between two Writes. c.out.mu is held.
func (c *Conn) endIfAsked() {
	w := &c.out
	switch {
	case w.midWrite:
	case w.ending == controlEnd:
		_ = c.finishWriting(controlEnd, errDraining)
	case w.ending == controlStopped:
		_ = c.finishWriting(controlStopped, errPeerDraining)
	}
}

// tickDrain closes a stream that its program has left open and no longer uses.
func (c *Conn) tickDrain() {
	d := &c.drain
	if !d.begun || d.left {
		return
	}
	c.needTick()
	activity, work := c.workUnderWay()
	if activity != d.activity {
		d.activity, d.idle = activity, 0
		return
	}
	d.idle += tickPeriod
	limit := cmp.Or(c.cfg.Conn.CloseTimeout, defaultCloseTimeout)
	if work == nil || c.queued.Load() {
		limit = min(limit, quietTime)
	}
	if d.idle < limit {
		return
	}
	if work != nil {
		c.noteLoss(fmt.Errorf("%w after %v without progress: %w", conn.ErrCloseTimeout, limit, work))
	}
	c.closeForDrain()
	// The connection's own close takes over from here.
	if c.connEnded || work != nil {
		c.leave()
	}
}

// workUnderWay returns a number that grows while the stream is in use, and what would be
// lost if it were closed now.
func (c *Conn) workUnderWay() (activity uint64, work error) {
	r, w := &c.in, &c.out
	r.mu.Lock()
	defer r.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	activity = c.progress.Load() + w.sent + r.received - uint64(r.unread.size)
	accepted := c.listener != nil
	switch {
	case accepted && r.unread.size > 0 && c.queued.Load():
		work = errNotAccepted
	case accepted && r.unread.size > 0:
		work = errUnread
	case w.connClosed:
	case w.midWrite:
		work = errStuckWrite
	case accepted && w.failure == nil && c.readLast.Load():
		work = errUnanswered
	case !accepted && r.dst != nil && w.sent > 0:
		work = errNoReply
	}
	return activity, work
}

// closeForDrain closes the connection. What has arrived can still be read.
func (c *Conn) closeForDrain() {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	_ = c.finishWriting(controlEnd, errDraining)
	c.closeConnLocked()
}

// noteLoss fails the shutdowns that are under way. It may be called anywhere.
func (c *Conn) noteLoss(err error) {
	c.engine().NoteFailure(err)
	if c.listener == nil {
		return
	}
	c.listener.noteLoss(err)
	if c.listener.engine != c.engine() {
		c.listener.engine.NoteFailure(err)
	}
}
