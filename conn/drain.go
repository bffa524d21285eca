package conn

import (
	"errors"
	"fmt"
	"net"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// checksPerClose is how often a close is checked for progress within CloseTimeout.
const checksPerClose = 8

// closeWatch bounds a graceful close by the time that it makes no progress.
type closeWatch struct {
	timer    verbs.Timer
	progress uint64
	// idle counts the checks in a row that have found none.
	idle int
}

// drainState is what a shutdown of the reactor or the listener has done to a connection.
type drainState uint8

const (
	notDraining drainState = iota
	// drainAsked means that the loop has yet to act on it.
	drainAsked
	drainBegun
)

// askToDrain may be called anywhere.
func (c *Conn) askToDrain() {
	c.mu.Lock()
	if c.drain == notDraining {
		c.drain = drainAsked
	}
	c.unlockAndApply()
}

// beginDrain closes a dialled connection first and an accepted one last. So the replies
// to every request still flow, and two ends that drain at once do not wait for each other.
func (c *Conn) beginDrain() {
	switch {
	case !c.opened || c.dial != nil:
		c.closeFor(byLibrary)
	case c.current.In(fsm.Established, fsm.Suspended):
		c.endpoint.CloseLast()
		c.watchClose()
	}
}

// closeUnasked closes our direction for an application that has not. A reconnecting dial
// goes on.
func (c *Conn) closeUnasked() {
	c.backlog.Refuse(c.refusalAfter(nil))
	c.endDirection()
}

// endDirection ends our direction, now or after the break.
func (c *Conn) endDirection() {
	if c.resumption != nil {
		c.resumption.draining = true
	}
	c.fire(fsm.Close, nil)
}

// watchClose starts the time of a close, or of its next stage, from now.
func (c *Conn) watchClose() {
	if c.closeWatch == nil {
		c.closeWatch = &closeWatch{timer: c.shared.loop.NewTimer(c.checkClose)}
	}
	w := c.closeWatch
	w.progress, w.idle = c.endpoint.Progress(), 0
	w.timer.Reset(c.cfg.CloseTimeout / checksPerClose)
}

func (c *Conn) stopCloseWatch() {
	if c.closeWatch != nil {
		c.closeWatch.timer.Stop()
		c.closeWatch = nil
	}
}

func (c *Conn) checkClose() {
	w := c.closeWatch
	// A break has a limit of its own.
	if c.endpoint.Progress() != w.progress || c.current.In(fsm.Suspended) {
		c.watchClose()
		return
	}
	w.idle++
	switch {
	case w.idle < checksPerClose:
		c.endpoint.AskForProgress()
		w.timer.Reset(c.cfg.CloseTimeout / checksPerClose)
	case c.current.In(fsm.Established):
		c.stopWaitingForOthers()
	default:
		c.fire(fsm.Timeout, c.closeTimeout())
	}
}

// stopWaitingForOthers closes a draining connection whose peer or application has not.
func (c *Conn) stopWaitingForOthers() {
	if c.endpoint.RetainedBytes() > 0 {
		c.noteFailure(fmt.Errorf("a message was still retained: %w", c.closeTimeout()))
	}
	c.closeUnasked()
}

func (c *Conn) closeTimeout() error {
	return fmt.Errorf("%w after %v without progress", ErrCloseTimeout, c.cfg.CloseTimeout)
}

// noteRefusal fails a drain that has cost the application a send, which may have been
// the answer to work that it had copied away. It may be called anywhere.
func (c *Conn) noteRefusal(why error) {
	c.mu.Lock()
	endedItself := c.closedBy == byApplication || errors.Is(c.abort, ErrAborted)
	lost := c.drain != notDraining && c.everOpened && !endedItself && !c.refusalNoted
	c.refusalNoted = c.refusalNoted || lost
	c.mu.Unlock()
	if lost {
		c.noteFailure(fmt.Errorf("a send was refused during the shutdown: %w", why))
	}
}

// noteFailure tells the shutdowns that are under way. It may be called anywhere.
func (c *Conn) noteFailure(err error) {
	c.shared.NoteFailure(err)
	if c.request != nil {
		c.request.NoteFailure(err)
	}
}

// AllowDisconnect says whether nothing would be lost if the peer disconnected now, as when
// it has only been greeted. While that is so, ErrPeerDisconnected still reaches OnClose, but
// is not logged and fails no drain. The same always goes for an accepted connection that has
// carried nothing and has lent or described no memory, since a dial that is given up at the
// last moment ends that way.
func (c *Conn) AllowDisconnect(allow bool) { c.disconnectAllowed.Store(allow) }

// mayDisconnect reports whether the peer's disconnect has lost nothing.
func (c *Conn) mayDisconnect() bool {
	s := c.Stats()
	unused := s.MessagesSent+s.MessagesReceived+s.Reads+s.Writes+s.Atomics == 0 && !c.memoryExposed.Load()
	return c.disconnectAllowed.Load() || unused && c.request != nil
}

// reportEnd tells of an open connection that has ended with an error.
func (c *Conn) reportEnd(outcome error) {
	if errors.Is(c.cause, ErrAborted) || errors.Is(c.cause, ErrPeerDisconnected) && c.mayDisconnect() {
		return
	}
	if c.request != nil {
		c.request.NoteFailure(outcome)
	}
	if errors.Is(c.cause, net.ErrClosed) {
		return
	}
	c.shared.loop.Logger().Warn("connection failed", "remote", c.Info().Remote, "error", c.cause)
	if c.closeCutShort {
		c.shared.NoteLoss(outcome)
	} else {
		c.shared.NoteFailure(outcome)
	}
}

// cutsCloseShort reports whether a failure now loses what was sent before Close.
func (c *Conn) cutsCloseShort(cause error) bool {
	c.mu.Lock()
	closed := c.closedBy == byApplication
	c.mu.Unlock()
	return closed && !c.endpoint.Acknowledged() && (errors.Is(cause, ErrCloseTimeout) || !c.backlog.Empty())
}
