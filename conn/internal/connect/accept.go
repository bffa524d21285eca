package connect

import (
	"container/list"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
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

// Request is a peer's request to connect, and then its place among a listener's
// connections. Its exported fields never change.
type Request struct {
	Remote  netip.AddrPort
	Terms   wire.Terms
	Arrived time.Time

	listener *Listener
	network  *Network
	conn     Accepted
	// The peer's Read depths, from our side's view.
	initiatorDepth, responderResources int
	answered                           atomic.Bool

	// The connection's loop alone uses these. A refusal is sent if the request ends
	// while it is still pending.
	link    *Link
	refusal wire.Refusal
	reply   []byte
	pending bool
	// byApplication marks the only kind of reason that a raw peer gets.
	byApplication bool

	// Listener.mu guards these; place is nil unless the request was admitted.
	place       *list.Element
	established bool
}

// requested screens a newcomer and starts its connection, on the loop where that
// is to live.
func (ln *Listener) requested(ev verbs.Event) {
	route := ev.ID.Path()
	r := &Request{
		listener: ln, Remote: route.Remote, Terms: wire.Terms{Data: ev.PrivateData}, Arrived: ln.network.loop.Now(),
		initiatorDepth: ev.InitiatorDepth, responderResources: ev.ResponderResources, refusal: refusalOfSilence,
	}
	var malformed error
	if ln.cfg.Raw == nil {
		r.Terms, malformed = wire.ParseHello(ev.PrivateData)
	}
	if malformed != nil {
		ln.noteInvalid(fmt.Errorf("%v: %w", r.Remote, malformed))
	}
	ln.screen(r, route, malformed)
	if r.network == ln.network {
		r.begin(ev.ID, nil)
		return
	}
	ticket, err := ev.ID.Detach()
	if err != nil {
		ln.network.engine.Hub().CloseID(ev.ID, nil)
		r.abandon(err)
	} else if !r.network.loop.Post(func() { r.adopt(ticket) }) {
		ticket.Discard()
		r.abandon(cause.ErrClosed)
	}
}

// screen gives the request its connection, and counts it in or sets its refusal.
func (ln *Listener) screen(r *Request, route verbs.Path, malformed error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	r.network = ln.network
	switch {
	case ln.addr.Addr().IsLoopback() && !isLocal(route.Local.Addr(), route.Remote.Addr()):
		// On InfiniBand and RoCE, binding to loopback is binding to everything.
		r.refusal = refusalOfRemote
	case malformed != nil:
		r.refusal = wire.Refusal{Cause: wire.BadHandshake, Final: true, Reason: malformed.Error()}
	case ln.closing:
		r.refusal = refusalOfClosing
	case ln.paused:
		r.refusal = refusalOfPaused
	case ln.handshakes.Len()+ln.established.Len() >= ln.cfg.MaxConns:
		r.refusal = refusalOfConns
	case ln.handshakes.Len() >= ln.cfg.MaxHandshakes:
		r.refusal = refusalOfHandshakes
	default:
		r.place, r.network = ln.handshakes.PushBack(r), ln.nextTarget()
	}
	r.answered.Store(r.place == nil)
	r.conn = ln.newConn(r, r.network.engine)
}

func isLocal(local, remote netip.Addr) bool { return remote.IsLoopback() || remote == local }

func (ln *Listener) nextTarget() *Network {
	for range ln.targets {
		target := ln.targets[ln.next]
		if ln.next = (ln.next + 1) % len(ln.targets); !target.engine.Closed() {
			return target
		}
	}
	return ln.network
}

func (r *Request) adopt(ticket verbs.Ticket) {
	if r.network.engine.Closed() {
		ticket.Discard()
		r.abandon(cause.ErrClosed)
		return
	}
	r.begin(r.network.engine.Hub().Stack().Adopt(ticket))
}

// abandon gives up a request that lost its ID before its connection began.
func (r *Request) abandon(err error) {
	r.listener.network.loop.Logger().Warn("could not hand a request to another reactor", "remote", r.Remote, "error", err)
	r.Finish()
}

func (r *Request) begin(id verbs.ID, err error) {
	if err != nil {
		r.abandon(err)
		return
	}
	l := r.conn.Begin()
	l.id, r.link, r.pending = id, l, true
	l.noteRoute()
	r.network.engine.Hub().Own(id, l)
	// OnRequest must not run inside the provider's call.
	r.network.loop.Schedule(loop.Poll, func() { l.owner.Fire(fsm.Request, nil) })
}

// Consider is the action of Requested. It reports whether the application is to
// be asked, which it is only if it wants to be.
func (r *Request) Consider(wantsToBeAsked bool) (ask bool) {
	ln := r.listener
	ln.mu.Lock()
	admitted, closing := r.place != nil, ln.closing
	ln.mu.Unlock()
	switch {
	case !admitted:
		r.reject(r.refusal)
	case closing || r.link.owner.Stopped() != nil:
		r.reject(refusalOfClosing)
	case wantsToBeAsked:
		return true
	default:
		r.answered.Store(true)
		r.reply = ln.cfg.PrivateData
		r.link.owner.Fire(fsm.Accept, nil)
	}
	return false
}

// Admit lets the peer in, with a reply. It may be called anywhere.
func (r *Request) Admit(reply []byte) error {
	return r.answer(func() {
		r.reply = reply
		r.link.owner.Fire(fsm.Accept, nil)
	})
}

// Refuse turns the peer away. It may be called anywhere.
func (r *Request) Refuse(refusal wire.Refusal) error {
	return r.answer(func() {
		r.byApplication = refusal.Cause == wire.ByApplication
		r.reject(refusal)
	})
}

func (r *Request) answer(act func()) error {
	if r.answered.Swap(true) || !r.network.loop.Post(act) {
		return cause.ErrClosed
	}
	return nil
}

func (r *Request) reject(refusal wire.Refusal) {
	// A closing listener may refuse a request that has yet to reach its loop.
	if r.refusal = refusal; r.link != nil {
		r.link.owner.Fire(fsm.Reject, r.link.owner.Rejection(refusal))
	}
}

// Accept is the action of Accepting.
func (r *Request) Accept() {
	l, cfg := r.link, r.listener.cfg
	r.refusal = refusalOfResources
	if err := l.id.SetOptions(cfg.Options); err != nil {
		l.fail(err)
		return
	}
	l.prepare(func() error {
		params := l.params(min(cfg.ReadDepth, r.initiatorDepth), min(cfg.ReadDepth, r.responderResources))
		l.agree(r.Terms)
		params.PrivateData = l.offer(r.reply)
		err := l.id.Accept(params)
		r.pending = errors.Is(err, verbs.ErrPrivateDataSize)
		if err != nil {
			return fmt.Errorf("accept: %w", err)
		}
		return nil
	})
}

// SendRefusal answers a request that ends unaccepted, for the reason why.
func (r *Request) SendRefusal(why error) {
	if r.answered.Store(true); !r.pending {
		return
	}
	r.pending = false
	if r.link.owner.Stopped() != nil {
		r.refusal = refusalOfClosing
	}
	var data []byte
	if r.listener.cfg.Raw == nil {
		data = r.refusal.Encode()
	} else if r.byApplication {
		data = []byte(r.refusal.Reason)
	}
	// If this fails the peer has gone, and closing the ID refuses it anyway.
	_ = r.link.id.Reject(data)
	if r.refusal == refusalOfResources {
		r.network.loop.Logger().Warn("refused a connection", "remote", r.Remote, "error", why)
	}
}

// Connected counts the connection as established.
func (r *Request) Connected() {
	ln := r.listener
	ln.mu.Lock()
	ln.handshakes.Remove(r.place)
	r.place, r.established = ln.established.PushBack(r), true
	ln.accepted++
	shuttingDown := ln.shutdown != nil
	ln.mu.Unlock()
	if shuttingDown {
		_ = r.conn.Close()
	}
}

// Finish counts the connection as ended.
func (r *Request) Finish() {
	ln := r.listener
	ln.mu.Lock()
	switch {
	case r.established:
		ln.established.Remove(r.place)
	case r.place != nil:
		ln.handshakes.Remove(r.place)
		fallthrough
	default:
		ln.refused++
	}
	ln.mu.Unlock()
	ln.checkShutdown()
}
