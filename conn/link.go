package conn

import (
	"bytes"
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/backlog"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/raw"
	"github.com/rdmareactor/rdmareactor/fsm"
)

// Bounds of the period of a tick.
const (
	slowestTick = time.Second
	fastestTick = 10 * time.Millisecond
)

// session moves the messages of an established link, managed or raw.
type session interface {
	Deliver()
	Send(closing bool) (drained bool)
	Tick(elapsed time.Duration) error
	EndedCleanly() bool
}

// link joins one attempt at a connection to its session. It is for the loop alone.
type link struct {
	*connect.Link
	conn *Conn
	gate backlog.Gate
	// session is nil until the link is open, and then either managed or raw.
	session session
	managed *messaging.Session
	raw     *raw.Session

	stopTicks func()
	// deliversFirst tells who got the first use of the backlog's latest room.
	deliversFirst bool
	// closeWhenIdle means that the peer has closed, and that our own close follows
	// as soon as the application holds nothing.
	closeWhenIdle bool
	inCallback    bool
	// failure is what unfinished ops get. It is set once the queue pair is gone.
	failure error
}

func (c *Conn) newLink() *connect.Link {
	c.link = &link{Link: c.shared.network.NewLink(&c.cfg.connect, owner{c}, &c.oneSided), conn: c}
	c.link.gate = backlog.Gate{Pauses: &c.queue.Pauses, Limit: c.cfg.MaxRetained}
	return c.link.Link
}

// open starts the session.
func (l *link) open() {
	c, cfg := l.conn, l.conn.cfg
	period := min(slowestTick, cfg.StallTimeout/4)
	var events path.Events = l
	if l.Raw != nil {
		l.raw = &raw.Session{
			Queue: &c.queue, Gate: &l.gate, Path: l.Raw, Message: l.Message,
			Totals: c.shared.messages.Counters, Messages: &c.received.Messages, Bytes: &c.received.Bytes,
		}
		l.session = l.raw
		c.queue.Attach(l.raw)
	} else {
		terms := cfg.sessionTerms(l.Link)
		l.managed = messaging.New(terms, &c.shared.messages, l, &c.queue, &l.gate, &c.received, l.Path)
		l.managed.Stagger(c.shared.loop.Random().Float64())
		l.session, events, period = l.managed, l.managed, l.managed.TickPeriod(period)
		l.Path.Start(l.Peer.Credits, terms.MaxDelay())
	}
	l.QP.Open(events, &l.Limits, cfg.StallTimeout)
	l.stopTicks = c.shared.tickers.Subscribe(c.shared.loop, max(fastestTick, period), l.tick)
	l.HandOver(events)
	l.Schedule()
}

func (l *link) tick(elapsed time.Duration) {
	if !l.QP.Sending() {
		return
	}
	l.conn.queue.Tick()
	if err := l.session.Tick(elapsed); err != nil {
		l.conn.fire(fsm.Timeout, err)
	}
}

// turn runs what the application is owed, and then posts what it has sent. If a
// callback panics or exits, the next turn goes on behind it.
func (c *Conn) turn() {
	c.queue.Settle()
	if !c.queue.RunCallbacks() || c.link == nil {
		return
	}
	switch l := c.link; {
	case l.failure != nil:
		l.finish()
	case l.session != nil && l.QP.Sending():
		l.deliver()
		if l.QP.Sending() && l.session.Send(c.current.State() == fsm.Draining) {
			c.fire(fsm.Drain, nil)
		}
	}
}

// deliver lets OnMessage and OnWritable go first in turn when the backlog has room
// again. Either can fill it, which on an accepted connection shuts the other out.
func (l *link) deliver() {
	c := l.conn
	if c.queue.HadRoom() {
		if l.deliversFirst = !l.deliversFirst; l.deliversFirst {
			l.session.Deliver()
		}
		if c.queue.Writable() && c.cfg.OnWritable != nil {
			c.cfg.OnWritable(c)
		}
	}
	l.session.Deliver()
	if l.closeWhenIdle && l.gate.Retained() == 0 && !l.gate.Has(backlog.Paused) {
		// This is Close, except that a reconnecting dial goes on.
		l.closeWhenIdle = false
		c.queue.Refuse(c.refusalAfter(nil))
		c.fire(fsm.Close, nil)
	}
}

// Message calls OnMessage.
func (l *link) Message(message []byte) {
	if onMessage := l.conn.cfg.OnMessage; onMessage != nil {
		l.inCallback = true
		onMessage(l.conn, Message{message, l})
		l.inCallback = false
	}
}

// PeerClosed implements messaging.Owner.
func (l *link) PeerClosed() {
	c := l.conn
	if l.closeWhenIdle = c.cfg.OnPeerClose == nil; !l.closeWhenIdle && !l.gate.Has(backlog.Aborted) {
		c.cfg.OnPeerClose(c)
	}
}

// Schedule implements messaging.Owner.
func (l *link) Schedule() { l.conn.job.Schedule() }

// Writable implements path.Events for a raw link, which has no frames.
func (l *link) Writable() { l.Schedule() }

func (l *link) retain(message []byte) ([]byte, messaging.Retention) {
	l.gate.Retain(len(message))
	if l.managed == nil {
		return bytes.Clone(message), messaging.Retention{}
	}
	return l.managed.Retain(message)
}

// tearDown destroys the queue pair. Only then is what it was using returned.
func (l *link) tearDown() {
	c := l.conn
	if l.session != nil {
		l.stopTicks()
		c.queue.Detach()
	}
	if c.request != nil {
		c.request.SendRefusal(c.cause)
	}
	l.Close(l.destroyed)
}

func (l *link) destroyed() error {
	c := l.conn
	if l.managed != nil && l.managed.EndedCleanly() && errors.Is(c.cause, ErrPeerDisconnected) {
		// The peer's last frame was polled after its disconnect.
		c.cause = nil
	}
	if l.failure = c.outcome(); l.failure == nil {
		l.failure = ErrClosed
	}
	l.gate.End()
	// What has arrived is delivered before the ops that are left are failed.
	c.queue.Later(func(error) { l.deliverRest() }, nil)
	return l.failure
}

func (l *link) deliverRest() {
	if l.session != nil {
		l.session.Deliver()
	}
}

// finish takes as many turns as the backlog's callbacks need.
func (l *link) finish() {
	c := l.conn
	l.deliverRest()
	if !c.queue.Discard(l.failure) || !c.queue.RunCallbacks() {
		return
	}
	if l.managed != nil {
		l.managed.Close()
	}
	l.Finish()
	c.released()
}
