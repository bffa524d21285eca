package connect

import (
	"crypto/rand"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// keptClosed is how many cleanly closed connections a listener remembers.
const keptClosed = 4096

var refusalOfUnknownTicket = wire.Refusal{Cause: wire.Unknown, Final: true, Reason: "the listener has no such connection"}

// Tokens gives the token of each epoch of a connection. It may be called anywhere.
type Tokens func(epoch uint32) wire.Token

// tickets finds a listener's resumable connections. Listener.mu guards it.
type tickets struct {
	byID map[wire.ConnectionID]*resumable
	// closed holds those that ended cleanly, oldest first, in case the dialler missed that.
	closed fifo.Queue[*resumable]
	timer  verbs.Timer
}

type resumable struct {
	id     wire.ConnectionID
	tokens Tokens
	// request is the connection's first, and nil once it has closed.
	request *Request
	// pending holds the requests to resume it that are in their handshake.
	pending []*Request
	expires time.Time
}

func newTicket() *wire.Ticket {
	t := new(wire.Ticket)
	_, _ = rand.Read(t.ID[:])
	_, _ = rand.Read(t.Token[:])
	return t
}

// Register lets the dialler of a connection resume it, or abort it.
func (r *Request) Register(tokens Tokens) {
	ln := r.listener
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.tickets.byID == nil {
		ln.tickets.byID, ln.tickets.timer = map[wire.ConnectionID]*resumable{}, ln.network.loop.NewTimer(ln.forgetClosed)
	}
	r.resumable = &resumable{id: r.link.Ticket.ID, tokens: tokens, request: r}
	ln.tickets.byID[r.resumable.id] = r.resumable
}

// registerEarly lets a dialler that gives up say so before its first frame has arrived. With
// TLS it has no token until after that.
func (r *Request) registerEarly() {
	given := r.link.Ticket
	if given != nil && r.Resumes == nil && !r.listener.cfg.TLS {
		r.Register(func(uint32) wire.Token { return given.Token })
	}
}

// Unregister undoes Register. A clean end is remembered for a time.
func (r *Request) Unregister(remember time.Duration) {
	ln, c := r.listener, r.resumable
	ln.mu.Lock()
	defer ln.mu.Unlock()
	c.request = nil
	if remember == 0 || ln.closing {
		delete(ln.tickets.byID, c.id)
		return
	}
	c.expires = ln.network.loop.Now().Add(remember)
	ln.tickets.closed.Push(c)
	if ln.tickets.closed.Len() == 1 {
		ln.network.loop.Post(ln.forgetClosed)
	} else if ln.tickets.closed.Len() > keptClosed {
		delete(ln.tickets.byID, ln.tickets.closed.Pop().id)
	}
}

func (ln *Listener) forgetClosed() {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ts, now := &ln.tickets, ln.network.loop.Now()
	for ts.closed.Len() > 0 && !(*ts.closed.Front()).expires.After(now) {
		delete(ts.byID, ts.closed.Pop().id)
	}
	ts.closed.Trim()
	if ts.closed.Len() > 0 {
		ts.timer.Reset((*ts.closed.Front()).expires.Sub(now))
	}
}

// ListenerOpen reports whether the connection can still be resumed.
func (r *Request) ListenerOpen() bool {
	r.listener.mu.Lock()
	defer r.listener.mu.Unlock()
	return !r.listener.closing
}

// screenResumeLocked is screen for a hello that presents a ticket. It asks nobody, and
// takes no place among the listener's connections.
func (ln *Listener) screenResumeLocked(r *Request) {
	ticket, a := r.Terms.Ticket, &admission{listener: ln, counted: true, answer: &answer{}}
	a.answered.Store(true)
	r.network, r.admission, r.refusal = ln.network, a, refusalOfUnknownTicket
	c := ln.tickets.byID[ticket.ID]
	switch {
	case c == nil || !c.tokens(ticket.Epoch).Equal(ticket.Token[:]):
	case c.request == nil:
		proof := c.tokens(wire.ClosedEpoch)
		r.refusal = wire.Refusal{Cause: wire.Closed, Final: true, Reason: string(proof[:])}
	case ticket.Epoch >= wire.AbortEpoch:
		c.request.conn.PeerAborted()
	case !ln.closing:
		if len(c.pending) == maxAttempts {
			c.pending[0].conn.AbortWith(cause.ErrAborted)
			c.pending = slices.Delete(c.pending, 0, 1)
		}
		r.admitted, r.network, r.Resumes, r.resumable = true, c.request.network, c.request.conn, c
		c.pending = append(c.pending, r)
	}
}
