package conn

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/secure"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// checkPeriod is how often an accepted connection asks whether to go on waiting.
	checkPeriod = 250 * time.Millisecond
	// deadDiallerChecks is how many it waits after a dialler without a device has
	// disconnected, which would be back at once if it were alive.
	deadDiallerChecks = 12
)

// Break is a time in which a resumable connection had no working link.
type Break struct {
	// Cause is why the link was given up.
	Cause error
	// Duration runs from the last sign of the peer until messages flow again.
	Duration time.Duration
}

var errReplaced = errors.New("the connection has moved to another link")

// resumption takes a resumable connection through its breaks, while it is open. Each
// new link is made by a Conn that the application never sees, which hands it over.
type resumption struct {
	conn *Conn
	// redialler is nil on an accepted connection, which has check instead.
	redialler *connect.Redialler
	check     verbs.Timer
	epoch     uint32
	// cause and began describe the latest break.
	cause error
	began time.Time
	// checksLeft is negative unless the dialler seems to have died.
	checksLeft int
	// draining means that our direction is to close, on whichever link.
	draining bool
}

func newResumption(c *Conn) *resumption {
	r, given := &resumption{conn: c}, c.link.Ticket.Token
	tokens := func(uint32) wire.Token { return given }
	if state := c.session.TLS(); state != nil {
		tokens = func(epoch uint32) wire.Token { return secure.Token(state, epoch) }
	}
	if c.dial != nil {
		r.redialler = c.dial.NewRedialler(c.link, tokens, r)
	} else {
		c.request.Register(tokens)
		r.check = c.shared.loop.NewTimer(r.checkWaiting)
	}
	return r
}

// lost reports whether the connection outlives the failure of its link.
func (r *resumption) lost(why error) bool {
	c := r.conn
	switch {
	case !c.current.In(fsm.Established, fsm.Draining, fsm.Suspended), errors.Is(why, ErrProtocol), errors.Is(why, ErrTLS):
		return false
	case c.session.NeedsNoLink():
		c.fire(fsm.Disconnect, nil)
	case r.redialler == nil && !c.request.ListenerOpen():
		return false
	default:
		r.suspend(why)
		if r.redialler != nil {
			r.redialler.Lost(why)
		}
	}
	return true
}

func (r *resumption) suspend(why error) {
	c, dialled := r.conn, r.redialler != nil
	// A listener takes a disconnect as a sign that the dialler may have died.
	silence := c.session.Suspend(dialled && (errors.Is(why, ErrPeerSilent) || errors.Is(why, errReplaced)))
	if !c.current.In(fsm.Suspended) {
		r.cause, r.began, r.checksLeft = why, c.shared.loop.Now().Add(-silence), -1
		if !dialled && errors.Is(why, ErrPeerDisconnected) && c.session.PeerHasNoDevice() {
			r.checksLeft = deadDiallerChecks
		}
		c.fire(fsm.Suspend, why)
	}
	c.link = nil
}

// suspended is the action of Suspended.
func (r *resumption) suspended() {
	if r.conn.timer.Reset(r.conn.cfg.Resume); r.check != nil {
		r.check.Reset(checkPeriod)
	}
}

func (r *resumption) checkWaiting() {
	c := r.conn
	switch r.checksLeft--; {
	case !c.current.In(fsm.Suspended):
	case r.checksLeft == 0:
		c.fire(fsm.Fail, r.cause)
	case c.request.ListenerOpen():
		r.check.Reset(checkPeriod)
	default:
		c.fire(fsm.Fail, fmt.Errorf("the listener has closed, so the connection cannot resume: %w", r.cause))
	}
}

func (r *resumption) timeout() error {
	return fmt.Errorf("%w: no link for %v after: %w", ErrOutage, r.conn.cfg.Resume, r.cause)
}

// Dial implements connect.Resumer.
func (r *resumption) Dial(present func(connect.Owner) *connect.Dialer, failed func()) (cancel func()) {
	c := r.conn.newSuccessor(nil)
	c.history.Follow(r.conn.history.Context())
	c.cfg.OnDialError = func(*Conn, *DialError) { failed() }
	c.dial = &dial{Dialer: present(owner{c}), conn: c}
	c.dial.begin()
	return c.Abort
}

// Gone implements connect.Resumer.
func (r *resumption) Gone(why error) {
	if why == nil {
		r.conn.fire(fsm.Disconnect, nil)
	} else {
		r.conn.fire(fsm.Fail, fmt.Errorf("%w: %w, after: %w", ErrForgotten, why, r.cause))
	}
}

// newSuccessor returns a connection that is to make a link for c. It may be called anywhere.
func (c *Conn) newSuccessor(request *connect.Request) *Conn {
	successor := newConn(c.shared, &settings{Config: Config{HandshakeTimeout: c.cfg.HandshakeTimeout}, connect: c.cfg.connect}, request)
	successor.resumes = c
	return successor
}

// handOver ends a successor whose link is established.
func (c *Conn) handOver(step tracing.Step) {
	l, r := c.link, c.resumes.resumption
	wanted := r != nil && c.resumes.current.In(fsm.Established, fsm.Draining, fsm.Suspended) && l.Ticket.Epoch > r.epoch
	if c.history.End(step, nil); c.dial != nil {
		c.dial.began = time.Time{}
		c.dial.Connected()
		wanted = wanted && r.redialler.Connected(c.dial.Dialer, l)
	}
	if wanted {
		r.adopt(l)
	} else {
		l.Discard(func() {})
	}
}

func (r *resumption) adopt(l *connect.Link) {
	c := r.conn
	if c.link != nil {
		r.suspend(errReplaced)
	}
	r.epoch, c.link = l.Ticket.Epoch, l
	l.MoveTo(owner{c})
	c.session.Resume(l)
}

// resumed is the action of Established, after a break.
func (r *resumption) resumed(step tracing.Step) {
	c, b := r.conn, Break{r.cause, step.At.Sub(r.began)}
	if c.history.End(step, nil); !c.session.Flowing() {
		// The link was lost while the event waited.
		c.fire(fsm.Suspend, r.cause)
		return
	}
	c.shared.Metrics().Resumed(b.Duration, cause.Class(b.Cause))
	c.shared.loop.Logger().Info("connection resumed", "remote", step.Remote, "provider", step.Provider, "after", b.Duration, "cause", b.Cause)
	c.mu.Lock()
	c.describeLinkLocked()
	c.breaks, c.timeBroken = c.breaks+1, c.timeBroken+b.Duration
	c.mu.Unlock()
	if r.draining {
		c.fire(fsm.Close, nil)
	}
	if c.cfg.OnResume != nil {
		c.guard(func() { c.cfg.OnResume(c, b) })
	}
}

// end comes with Flushing.
func (r *resumption) end(why error) {
	c := r.conn
	if r.redialler != nil {
		r.redialler.Close(why != nil && !errors.Is(why, ErrOutage) && !errors.Is(why, ErrForgotten) && !c.shared.Closed())
		return
	}
	if r.check.Stop(); c.session.EndedCleanly() {
		c.request.Unregister(c.cfg.Resume)
	} else {
		c.request.Unregister(0)
	}
}
