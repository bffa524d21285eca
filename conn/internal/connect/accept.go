package connect

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/device"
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
	refusalOfSuperseded = wire.Refusal{Cause: wire.Superseded, Reason: "another attempt of this dial has won"}
	refusalOfSilence    = wire.Refusal{Cause: wire.ByApplication, Reason: "the listener gave no answer"}
	refusalOfPlainText  = wire.Refusal{Cause: wire.TLSMismatch, Final: true, Reason: "the listener requires TLS"}
	refusalOfTLS        = wire.Refusal{Cause: wire.TLSMismatch, Final: true, Reason: "the listener does not use TLS"}
	refusalOfRemote     = wire.Refusal{Cause: wire.ByApplication, Final: true, Reason: "the listener takes only local peers"}
)

// Request is a peer's request to connect, and then its place among a listener's
// connections. Its exported fields never change.
type Request struct {
	Remote  netip.AddrPort
	Terms   wire.Terms
	Arrived time.Time

	// Value is the application's, and is shared by the requests of one dial.
	Value *atomic.Pointer[any]
	// Resumes is the connection that the request has a good ticket for, if any.
	Resumes Accepted

	listener  *Listener
	network   *Network
	admission *admission
	conn      Accepted
	resumable *resumable
	// provider is that of the listener's own loop.
	provider *device.Provider
	// The peer's Read depths, from our side's view.
	initiatorDepth, responderResources int
	admitted                           bool

	// The connection's loop alone uses these. A refusal is sent if the request ends
	// while it is still pending.
	link           *Link
	refusal        wire.Refusal
	pending, ended bool
	// byApplication marks the only kind of reason that a raw peer gets.
	byApplication bool
	// held delays the accept.
	held verbs.Timer
}

// requested screens a newcomer and starts its connection, on the loop where that
// is to live.
func (ln *Listener) requested(ev verbs.Event, on *device.Provider) {
	route := ev.ID.Path()
	r := &Request{
		listener: ln, provider: on, Remote: route.Remote, Terms: wire.Terms{Data: ev.PrivateData}, Arrived: ln.network.loop.Now(),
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
	if r.Terms.Ticket != nil {
		ln.screenResumeLocked(r)
	} else {
		ln.screenNewcomerLocked(r, route, malformed)
	}
	r.conn = ln.newConn(r, r.network.engine)
}

func (ln *Listener) screenNewcomerLocked(r *Request, route verbs.Path, malformed error) {
	a := ln.admissionLocked(r.Terms)
	r.network, r.admission = ln.network, a
	switch {
	case ln.addr.Addr().IsLoopback() && !isLocal(route.Local.Addr(), route.Remote.Addr()):
		// On InfiniBand and RoCE, binding to loopback is binding to everything.
		r.refusal = refusalOfRemote
		if r.Terms.Racing {
			// It is not the application's word, and must not hide the dial's other addresses.
			r.refusal.Cause = wire.BadHandshake
		}
	case malformed != nil:
		r.refusal = wire.Refusal{Cause: wire.BadHandshake, Final: true, Reason: malformed.Error()}
	case ln.cfg.TLS && !r.Terms.TLS:
		r.refusal = refusalOfPlainText
	case r.Terms.TLS && !ln.cfg.TLS:
		r.refusal = refusalOfTLS
	case ln.closing:
		r.refusal = refusalOfClosing
	case a.established:
		r.refusal = refusalOfSuperseded
	case len(a.requests) == maxAttempts:
		r.refusal = refusalOfHandshakes
	case a.element != nil:
		r.admitted = true
	case ln.paused:
		r.refusal = refusalOfPaused
	case ln.connsLocked() >= ln.cfg.MaxConns:
		r.refusal = refusalOfConns
	case ln.handshakesLocked() >= ln.cfg.MaxHandshakes:
		r.refusal = refusalOfHandshakes
	default:
		a.element, r.admitted = ln.handshakes.PushBack(a), true
		if a.network == nil {
			a.network, a.value = ln.nextTarget(), new(atomic.Pointer[any])
		}
	}
	if r.admitted {
		r.network, r.Value, a.requests = a.network, a.value, append(a.requests, r)
	}
}

func isLocal(local, remote netip.Addr) bool { return remote.IsLoopback() || remote == local }

func (ln *Listener) nextTarget() *Network {
	for range ln.targets {
		target := ln.targets[ln.next]
		ln.next = (ln.next + 1) % len(ln.targets)
		if !target.engine.Closed() {
			return target
		}
	}
	return ln.network
}

func (r *Request) adopt(ticket verbs.Ticket) {
	provider := r.network.engine.Hub().Same(r.provider)
	switch {
	case r.network.engine.Closed():
		ticket.Discard()
		r.abandon(cause.ErrClosed)
	case provider == nil:
		ticket.Discard()
		r.abandon(errors.New("it does not pair"))
	default:
		r.begin(provider.Adopt(ticket))
	}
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
	l.provider, l.racing = r.network.engine.Hub().Same(r.provider), r.Terms.Racing || r.Terms.Commits
	l.noteRoute()
	r.network.engine.Hub().Own(id, l)
	// OnRequest must not run inside the provider's call.
	r.network.loop.Schedule(loop.Poll, func() { l.owner.Fire(fsm.Request, nil) })
}

// Consider is the action of Requested. It reports whether the application is to
// be asked, which it is only if it wants to be, and once for a dial.
func (r *Request) Consider(wantsToBeAsked bool) (ask bool) {
	ln, a := r.listener, r.admission
	ln.mu.Lock()
	closing, decided := ln.closing, a.established
	ln.mu.Unlock()
	switch {
	case !r.admitted:
		r.reject(r.refusal)
	case closing || r.link.owner.Stopped() != nil:
		r.reject(refusalOfClosing)
	case decided:
		r.reject(refusalOfSuperseded)
	case a.answer != nil:
		r.follow()
	case wantsToBeAsked:
		ask, a.asked = !a.asked, true
	case !a.answered.Swap(true):
		a.apply(answer{reply: ln.cfg.PrivateData})
	}
	return ask
}

// Admit lets the peer in, with a reply. It may be called anywhere.
func (r *Request) Admit(reply []byte) error { return r.admission.decide(answer{reply: reply}) }

// Refuse turns the peer away. It may be called anywhere.
func (r *Request) Refuse(refusal wire.Refusal) error {
	return r.admission.decide(answer{refusal: &refusal, byApplication: refusal.Cause == wire.ByApplication})
}

// follow acts on the dial's answer. A request on the fallback gives an attempt that has
// come by RDMA a head start, so that a slow answer does not decide between the two.
func (r *Request) follow() {
	answer := r.admission.answer
	byRDMA := func(attempt *Request) bool { return attempt.provider.Index == 0 && !attempt.ended }
	switch {
	case answer.refusal != nil:
		r.byApplication = answer.byApplication
		r.reject(*answer.refusal)
	case r.provider.Index > 0 && slices.ContainsFunc(r.admission.attempts(), byRDMA):
		r.held = r.network.loop.NewTimer(func() { r.link.owner.Fire(fsm.Accept, nil) })
		r.held.Reset(min(AttemptDelay, r.listener.cfg.HandshakeTimeout/2))
	default:
		r.link.owner.Fire(fsm.Accept, nil)
	}
}

func (r *Request) reject(refusal wire.Refusal) {
	r.refusal = refusal
	r.link.owner.Fire(fsm.Reject, r.link.owner.Rejection(refusal))
}

// Accept is the action of Accepting.
func (r *Request) Accept() {
	l, cfg := r.link, r.listener.cfg
	r.refusal = refusalOfResources
	err := l.id.SetOptions(cfg.Options)
	if err != nil {
		l.fail(err)
		return
	}
	l.prepare(func() error {
		params := l.params(min(cfg.ReadDepth, r.initiatorDepth), min(cfg.ReadDepth, r.responderResources))
		l.agree(r.Terms)
		params.PrivateData = l.offer(r.admission.answer.reply)
		err := l.id.Accept(params)
		r.pending = errors.Is(err, verbs.ErrPrivateDataSize)
		if err != nil {
			return fmt.Errorf("accept: %w", err)
		}
		r.registerEarly()
		return nil
	})
}

// NoteInvalid counts and logs a peer that failed its TLS handshake.
func (r *Request) NoteInvalid(why error) {
	r.listener.network.loop.Post(func() { r.listener.noteInvalid(fmt.Errorf("%v: %w", r.Remote, why)) })
}

// SendRefusal answers a request that ends unaccepted, for the reason why.
func (r *Request) SendRefusal(why error) {
	r.ended = true
	if r.held != nil {
		r.held.Stop()
	}
	if !r.pending {
		return
	}
	r.pending = false
	if r.link.owner.Stopped() != nil {
		r.refusal = refusalOfClosing
	}
	a := r.admission
	if r.admitted && !a.answered.Swap(true) {
		// The dialler will give up on seeing this, so the application's time is over.
		a.apply(answer{refusal: new(r.refusal)})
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
