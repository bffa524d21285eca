package conn

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// What a listener tells those whom it turns away.
var (
	refusalOfPaused     = wire.Refusal{Cause: wire.Paused, Reason: "the listener is paused"}
	refusalOfClosing    = wire.Refusal{Cause: wire.Closing, Reason: "the listener is closing"}
	refusalOfConns      = wire.Refusal{Cause: wire.Full, Reason: "the listener has reached its limit of connections"}
	refusalOfHandshakes = wire.Refusal{Cause: wire.Full, Reason: "the listener has reached its limit of handshakes"}
	refusalOfResources  = wire.Refusal{Cause: wire.Full, Reason: "the listener has no room for another connection"}
	refusalOfSilence    = wire.Refusal{Cause: wire.ByApplication, Reason: "the listener gave no answer"}
	refusalOfRemote     = wire.Refusal{Cause: wire.ByApplication, Final: true, Reason: "the listener takes only local peers"}
)

// requested screens a newcomer and starts its connection, on the loop where that
// is to live.
func (ln *Listener) requested(ev verbs.Event) {
	path := ev.ID.Path()
	r := &Request{
		listener: ln, remote: path.Remote, terms: wire.Terms{Data: ev.PrivateData}, arrived: ln.home.loop.Now(),
		initiatorDepth: ev.InitiatorDepth, responderResources: ev.ResponderResources, refusal: refusalOfSilence,
	}
	var malformed error
	if ln.cfg.Raw == nil {
		r.terms, malformed = wire.ParseHello(ev.PrivateData)
	}
	target, refused := ln.screen(r, path, malformed)
	if refused {
		r.answered.Store(true)
	}
	if target == ln.home {
		r.begin(ev.ID, nil)
		return
	}
	ticket, err := ev.ID.Detach()
	if err != nil {
		ln.home.Hub().CloseID(ev.ID, nil)
		r.abandon(err)
	} else if !target.loop.Post(func() { r.adopt(ticket) }) {
		ticket.Discard()
		r.abandon(ErrClosed)
	}
}

// screen gives the request its connection, and counts it in or sets its refusal.
func (ln *Listener) screen(r *Request, path verbs.Path, malformed error) (target *home, refused bool) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	switch {
	case ln.addr.Addr().IsLoopback() && !isLocal(path.Local.Addr(), path.Remote.Addr()):
		// On InfiniBand and RoCE, binding to loopback is binding to everything.
		r.refusal = refusalOfRemote
	case malformed != nil:
		r.refusal = wire.Refusal{Cause: wire.BadHandshake, Final: true, Reason: malformed.Error()}
	case ln.closing:
		r.refusal = refusalOfClosing
	case ln.paused:
		r.refusal = refusalOfPaused
	case ln.conns.Len() >= ln.cfg.MaxConns:
		r.refusal = refusalOfConns
	case ln.handshakes >= ln.cfg.MaxHandshakes:
		r.refusal = refusalOfHandshakes
	default:
		r.place = ln.conns.PushBack(r)
		ln.handshakes++
	}
	target = ln.home
	if refused = r.place == nil; !refused {
		target = ln.nextTarget()
	}
	r.conn = newConn(target, ln.cfg)
	r.conn.request = r
	r.conn.trace.Follow(r.terms.Trace)
	return target, refused
}

func isLocal(local, remote netip.Addr) bool { return remote.IsLoopback() || remote == local }

func (ln *Listener) nextTarget() *home {
	for range ln.targets {
		target := ln.targets[ln.next]
		if ln.next = (ln.next + 1) % len(ln.targets); !target.Closed() {
			return target
		}
	}
	return ln.home
}

func (r *Request) adopt(ticket verbs.Ticket) {
	if r.conn.home.Closed() {
		ticket.Discard()
		r.abandon(ErrClosed)
		return
	}
	r.begin(r.conn.home.Hub().Stack().Adopt(ticket))
}

// abandon gives up a request that lost its ID before its connection began.
func (r *Request) abandon(err error) {
	r.listener.home.loop.Logger().Warn("could not hand a request to another reactor", "remote", r.remote, "error", err)
	r.finish()
}

func (r *Request) begin(id verbs.ID, err error) {
	if err != nil {
		r.abandon(err)
		return
	}
	c := r.conn
	c.join()
	l := newLink(c)
	l.id, r.open = id, true
	l.notePath()
	c.home.Hub().Own(id, l)
	c.fire(fsm.Request, nil)
}

// consider is the action of Requested.
func (r *Request) consider() {
	c, ln := r.conn, r.listener
	ln.mu.Lock()
	admitted, closing := r.place != nil, ln.closing
	ln.mu.Unlock()
	switch {
	case !admitted:
		r.reject(r.refusal)
	case closing || c.stopped() != nil:
		r.reject(refusalOfClosing)
	case c.cfg.OnRequest != nil:
		c.call(func(*Conn) { c.cfg.OnRequest(r) })
	default:
		r.answered.Store(true)
		r.reply = c.cfg.PrivateData
		c.fire(fsm.Accept, nil)
	}
}

// accept is the action of Accepting.
func (r *Request) accept() {
	c, l := r.conn, r.conn.link
	r.refusal = refusalOfResources
	if err := l.id.SetOptions(c.cfg.idOptions()); err != nil {
		c.fail(err)
		return
	}
	l.prepare(func() error {
		params := l.params(min(c.cfg.ReadDepth, r.initiatorDepth), min(c.cfg.ReadDepth, r.responderResources))
		l.agree(r.terms)
		params.PrivateData = l.offer(r.reply)
		err := l.id.Accept(params)
		r.open = errors.Is(err, verbs.ErrPrivateDataSize)
		if err != nil {
			return fmt.Errorf("accept: %w", err)
		}
		return nil
	})
}

// sendRefusal answers a request that ends unaccepted.
func (r *Request) sendRefusal(id verbs.ID) {
	if r.answered.Store(true); !r.open {
		return
	}
	r.open = false
	if r.conn.stopped() != nil {
		r.refusal = refusalOfClosing
	}
	var data []byte
	if r.conn.cfg.Raw == nil {
		data = r.refusal.Encode()
	} else if r.ownWords {
		data = []byte(r.refusal.Reason)
	}
	// If this fails the peer has gone, and closing the ID refuses it anyway.
	_ = id.Reject(data)
	if r.refusal == refusalOfResources {
		r.conn.home.loop.Logger().Warn("refused a connection", "remote", r.remote, "error", r.conn.cause)
	}
}

func (r *Request) connected() {
	c, ln := r.conn, r.listener
	c.home.Metrics().Connected(c.entered.Sub(r.arrived))
	ln.mu.Lock()
	r.established = true
	ln.handshakes--
	ln.accepted++
	draining := ln.drain != nil
	ln.mu.Unlock()
	if draining {
		_ = c.Close()
	}
}

func (r *Request) finish() {
	ln := r.listener
	ln.mu.Lock()
	if r.place != nil {
		ln.conns.Remove(r.place)
	}
	if !r.established {
		ln.refused++
	}
	if r.place != nil && !r.established {
		ln.handshakes--
	}
	ln.mu.Unlock()
	ln.checkDrained()
}
