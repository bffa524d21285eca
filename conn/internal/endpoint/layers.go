package endpoint

import (
	"crypto/tls"
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/resume"
	"github.com/rdmareactor/rdmareactor/conn/internal/secure"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Terms are what the handshake of a queue pair has agreed.
type Terms struct {
	Dialled, Resumable, SharesMemory bool
	// Fetches means that we Read what the peer lends, and PeerFetches the reverse.
	Fetches, PeerFetches bool
	PeerHeartbeat        time.Duration
	// Host is the name that was dialled.
	Host     string
	Provider string
	Route    verbs.Path
}

// stackLayers puts resuming and then TLS between a queue pair and the messages, as far as
// they are wanted.
func (e *Endpoint) stackLayers(q *QP, terms Terms) {
	if !terms.Resumable && e.cfg.TLS == nil {
		return
	}
	limits := *e.limits
	e.limits, e.layer = &limits, q
	if terms.Resumable {
		limits.MessagesOnly = "it may resume on another device, where no key is valid"
		e.resume = resume.New(resume.Config{
			Shared: &e.shared.resumes, Buffers: e.shared.buffers, FrameBody: limits.FrameBody, Limit: e.backlog.cfg.Limit,
			Timeout: e.cfg.BreakTimeout, Dialled: terms.Dialled, Now: e.shared.loop.Now,
		})
		e.layer, e.linkFrameBody = e.resume, limits.FrameBody
	}
	var above path.Events = e
	if e.cfg.TLS != nil {
		e.secure = secure.New(secure.Config{
			TLS: e.cfg.tlsFor(terms), Dialled: terms.Dialled, Loop: e.shared.loop, Buffers: e.shared.buffers,
			FrameBody: limits.FrameBody, Local: terms.Route.Local, Remote: terms.Route.Remote,
		}, e.layer)
		limits.FrameBody, limits.MessagesOnly = secure.FrameBody(limits.FrameBody), "TLS cannot encrypt what a device moves by itself"
		e.secure.Notify(e)
		e.layer, above = e.secure, e.secure
	}
	if e.resume != nil {
		e.resume.Notify(above)
	}
}

// tlsFor checks the certificate against the host that was dialled, as tls.Dial does.
func (c *Config) tlsFor(terms Terms) *tls.Config {
	if !terms.Dialled || c.TLS.ServerName != "" {
		return c.TLS
	}
	named := c.TLS.Clone()
	named.ServerName = terms.Host
	return named
}

// attach opens a queue pair, whose frames go to the lowest layer.
func (e *Endpoint) attach(q *QP, terms Terms, first bool) {
	e.qp, q.endpoint, q.events = q, e, e
	switch {
	case e.resume != nil:
		q.resumeLink = e.resume.Attach(q, resume.Route{Provider: terms.Provider, Local: terms.Route.Local.Addr(), Remote: terms.Route.Remote}, first)
		q.layer, q.events = q.resumeLink, q.resumeLink
	case e.secure != nil:
		q.layer = e.secure
	}
	q.open(terms)
	e.job.Schedule()
}

var errFrameSize = errors.New("resumed with smaller frames")

// Resume goes on over a new queue pair, after Suspend. The owner gets the event Resume
// when the peer has said where.
func (e *Endpoint) Resume(q *QP, terms Terms) {
	if q.limits.FrameBody < e.linkFrameBody {
		e.owner.Lost(cause.Protocol(errFrameSize))
		return
	}
	e.attach(q, terms, false)
}

// Suspend gives up the current queue pair.
func (e *Endpoint) Suspend() {
	e.qp = nil
	e.resume.Detach()
}

// ReleaseFrames follows the destruction of a queue pair that Suspend has given up. It calls
// released when the endpoint holds none of the frames in that one's memory.
func (q *QP) ReleaseFrames(released func()) {
	if q.resumeLink == nil {
		released()
	} else {
		q.resumeLink.Close(released)
	}
}

// Open lets the messages flow.
func (e *Endpoint) Open() {
	if e.secure != nil {
		e.secure.Open()
	}
}

// advanceState raises the events that lead to a callback, which a layer cannot do in
// the middle of a frame.
func (e *Endpoint) advanceState() {
	switch {
	case e.state == fsm.Securing && e.secured():
		e.owner.Fire(fsm.Establish, nil)
	case e.state == fsm.Suspended && e.resume.Flowing():
		e.owner.Fire(fsm.Resume, nil)
	}
}

// secured reports whether the connection may open. With TLS, the listener ends the handshake
// only as it opens its own end.
func (e *Endpoint) secured() bool {
	if e.secure != nil {
		return e.TLS() != nil
	}
	return e.resume.EverHeard()
}

// Links returns the layer of a resumable endpoint, and otherwise nil.
func (e *Endpoint) Links() *resume.Path { return e.resume }

// TLS describes the handshake, once it has succeeded.
func (e *Endpoint) TLS() *tls.ConnectionState {
	if e.secure == nil {
		return nil
	}
	return e.secure.State()
}

// TLSError returns why the handshake has failed at this end, if it has.
func (e *Endpoint) TLSError() error {
	if e.secure == nil {
		return nil
	}
	return e.secure.Err()
}
