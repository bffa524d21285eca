package conn

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/resume"
	"github.com/rdmareactor/rdmareactor/conn/internal/secure"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// lastAttempt is how long a connection waits beyond Resume, for the dial that finds
	// a network which came back just in time.
	lastAttempt = time.Second
	// longestRest stands in for a HeartbeatTimeout that is longer, or switched off.
	longestRest = time.Minute
	// lastWordTime is how long an adapter gets to send a frame, before it would drop that
	// along with its queue pair.
	lastWordTime = 20 * time.Millisecond
)

// Break is a time in which a resumable connection had no working link.
type Break struct {
	// Cause is why the link was given up.
	Cause error
	// Duration runs from the last sign of the peer until messages flow again.
	Duration time.Duration
}

var (
	errReplaced = errors.New("the connection has moved to another link")
	errLastLink = errors.New("it has ended the connection, or closed its listener")
)

// resumption takes a resumable connection through its breaks, while it is open. Each
// new link is made by a Conn that the application never sees, which hands it over. A
// link that is only silent is kept until then, and ends the break if it is heard first.
type resumption struct {
	conn  *Conn
	links *resume.Path
	// redialler is nil on an accepted connection.
	redialler *connect.Redialler
	epoch     uint32
	// cause and began describe the latest break.
	cause error
	began time.Time
	// gone is why the server has refused another link, while the old one is still kept.
	gone error
	// lingering is a link that has been given up, but whose end would mislead the peer.
	lingering *connect.Link
	// hurried means that the break has had its last attempt.
	hurried bool
	// unanswered means that a silent link has failed, as when either end's device gives up
	// on a probe. An ordinary connection probes more rarely, and might have outlasted that.
	unanswered bool
	// draining means that our direction is to close, on whichever link.
	draining bool
}

func newResumption(c *Conn) *resumption {
	r, given := &resumption{conn: c, links: c.endpoint.Links()}, c.link.Ticket.Token
	tokens := func(uint32) wire.Token { return given }
	state := c.endpoint.TLS()
	if state != nil {
		tokens = func(epoch uint32) wire.Token { return secure.Token(state, epoch) }
	}
	if c.dial != nil {
		r.redialler = c.dial.NewRedialler(c.link, tokens, r)
	} else {
		c.request.Register(tokens)
	}
	// A resting dialler must find a break while its peer still waits.
	resting := min(cmp.Or(c.cfg.HeartbeatTimeout, longestRest), longestRest, c.cfg.Resume/2)
	r.links.Watch(r, resume.SilenceLimits{Resting: resting, Last: c.cfg.HeartbeatTimeout})
	return r
}

// holdsTicket reports whether a dial has come far enough to prove itself on another link.
func (c *Conn) holdsTicket() bool {
	e := c.endpoint
	return c.dial != nil && e != nil && e.Links() != nil && (c.cfg.TLS == nil || e.TLS() != nil)
}

// MayResume implements resume.Supervisor.
func (r *resumption) MayResume() bool { return r.redialler != nil || r.conn.request.ListenerOpen() }

// lost reports whether it has dealt with the failure of the link.
func (r *resumption) lost(why error) bool {
	c := r.conn
	switch {
	case !c.current.In(fsm.Established, fsm.Draining, fsm.Suspended), errors.Is(why, ErrProtocol), errors.Is(why, ErrTLS):
		return false
	case c.endpoint.EndedCleanly() && r.links.MayLeave():
		c.fire(fsm.Disconnect, nil)
	case r.links.Last() && r.redialler == nil && r.overdue():
		c.fire(fsm.Timeout, r.failure())
	case r.links.Last() && r.redialler == nil:
		return false
	case r.links.Last():
		c.fire(fsm.Fail, forgotten(cmp.Or(r.gone, errLastLink), why))
	default:
		wasSuspended := c.current.In(fsm.Suspended)
		r.suspend(why)
		failure, ofDevice := errors.AsType[*verbs.CompletionError](why)
		if ofDevice && failure.Status == verbs.StatusRetryExceeded || wasSuspended && c.link == nil && errors.Is(r.cause, ErrPeerSilent) {
			r.unanswered = true
		}
		if r.redialler != nil && !r.expiredFor(0) {
			r.redialler.Lost()
		}
	}
	return true
}

func forgotten(why, after error) error {
	return fmt.Errorf("%w: %w, after: %w", ErrForgotten, why, after)
}

func (r *resumption) suspend(why error) {
	c, silence := r.conn, r.links.Silence()
	kept := errors.Is(why, ErrPeerSilent)
	if !kept {
		// A listener that has closed meanwhile would take a disconnect for the end.
		r.giveUpLink(r.redialler != nil && errors.Is(why, errReplaced))
	}
	if !c.current.In(fsm.Suspended) {
		r.cause, r.began, r.gone = why, c.shared.loop.Now().Add(-silence), nil
		r.hurried, r.unanswered = false, false
		c.fire(fsm.Suspend, why)
	}
	if !kept {
		c.link = nil
	}
}

// giveUpLink goes on without the current link. With linger, the peer is not told until
// another works.
func (r *resumption) giveUpLink(linger bool) {
	l := r.conn.link
	l.Abandon()
	r.conn.endpoint.Suspend()
	if linger {
		r.endLingering()
		r.lingering = l
	} else {
		l.Discard(func() {})
	}
}

func (r *resumption) endLingering() {
	if r.lingering != nil {
		r.lingering.Discard(func() {})
		r.lingering = nil
	}
}

// leave tells the peer not to wait for another link.
func (r *resumption) leave() {
	c := r.conn
	if !r.links.Leave() || c.link == nil || c.link.Limits.Device.Capabilities.InProcess {
		return
	}
	r.giveUpLink(true)
	c.link = nil
	c.shared.loop.NewTimer(r.endLingering).Reset(lastWordTime)
}

// limit is how long the break may last.
func (r *resumption) limit() time.Duration {
	cfg := r.conn.cfg
	if r.unanswered {
		return max(cfg.Resume, cfg.HeartbeatTimeout)
	}
	return cfg.Resume
}

// overdue reports whether the break has passed its limit. A peer that leaves then does so
// for that reason.
func (r *resumption) overdue() bool { return r.links.Outage() >= r.limit() }

// expiredFor reports whether the time for finding another link has been over for so long.
func (r *resumption) expiredFor(d time.Duration) bool {
	limit := r.limit()
	return r.links.Outage() >= limit+min(limit, lastAttempt)+d
}

// Broken implements resume.Supervisor. It ends no link sooner than an ordinary connection would.
func (r *resumption) Broken() {
	c := r.conn
	kept, patience := c.link != nil, c.cfg.HeartbeatTimeout
	over := r.expiredFor(0) || r.links.Last() && (!kept || patience > 0)
	switch {
	case !c.current.In(fsm.Suspended):
	case over && (!kept || r.links.Silence() >= patience), r.expiredFor(patience):
		c.fire(fsm.Timeout, r.failure())
	case r.redialler == nil:
	case over:
		r.redialler.Stop()
	case r.overdue() && !r.hurried:
		r.hurried = true
		r.redialler.Hurry()
	}
}

// failure says why a break has ended the connection.
func (r *resumption) failure() error {
	if r.gone != nil {
		return forgotten(r.gone, r.cause)
	}
	if !r.MayResume() {
		return fmt.Errorf("the listener has closed, so the connection cannot resume: %w", r.cause)
	}
	err := fmt.Errorf("%w: no link has worked for %v after: %w", ErrOutage, r.limit(), r.cause)
	if r.redialler != nil && r.redialler.Err() != nil {
		err = fmt.Errorf("%w; the last attempt: %w", err, r.redialler.Err())
	}
	return err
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
	switch {
	case why == nil:
		r.conn.fire(fsm.Disconnect, nil)
	case r.conn.link == nil:
		r.conn.fire(fsm.Fail, forgotten(why, r.cause))
	default:
		// A new server may have the port, while the old one finishes its work on this link.
		r.gone = why
		r.links.NoteLast()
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
	c.history.End(step, nil)
	if c.dial != nil {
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
	l.HandOver(c.endpoint.Resume)
}

// resumed is the action of Established, after a break.
func (r *resumption) resumed(step tracing.Step) {
	c, b := r.conn, Break{r.cause, step.At.Sub(r.began)}
	c.history.End(step, nil)
	if !r.links.Flowing() {
		// The link was lost while the event waited.
		c.fire(fsm.Suspend, r.cause)
		return
	}
	r.gone = nil
	r.endLingering()
	if r.redialler != nil {
		r.redialler.Recovered()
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

// end comes with Flushing, while the link can still send.
func (r *resumption) end(why error) {
	c, wasLast := r.conn, r.links.Last()
	r.endLingering()
	if why != nil && !errors.Is(why, ErrProtocol) {
		r.leave()
	}
	switch {
	case r.redialler != nil:
		// A listener that has not been heard all through an outage has given up too.
		unheard := errors.Is(why, ErrOutage) && r.links.Silence() >= r.links.Outage()
		r.redialler.Close(why != nil && !unheard && !wasLast && !errors.Is(why, ErrForgotten) && !c.shared.Closed())
	case c.endpoint.EndedCleanly():
		c.request.Unregister(c.cfg.Resume)
	default:
		c.request.Unregister(0)
	}
}
