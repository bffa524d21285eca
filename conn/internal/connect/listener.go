package connect

import (
	"container/list"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/internal/pairing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Accepted is the connection that a request becomes.
type Accepted interface {
	// Begin starts its state machine on its own loop, and returns its link.
	Begin() *Link
	// Drain and AbortWith may be called anywhere.
	Drain()
	AbortWith(cause error)
	// PeerAborted ends a resumable connection whose dialler has. It may be called anywhere.
	PeerAborted()
}

// Listener holds a port and counts its connections. Its exported methods may be
// called from any goroutine.
type Listener struct {
	network *Network
	cfg     *Config
	targets []*Network
	// newConn makes a request's connection, on any loop but for that of the engine.
	newConn func(*Request, *engine.Engine) Accepted
	done    chan struct{}

	// The loop alone uses these.
	element *list.Element
	id      verbs.ID
	redial  Redial
	rebind  verbs.Timer
	unbinds int
	next    int
	// bindings are on the preferred provider, where there are two.
	bindings         []*binding
	rescan           verbs.Timer
	offers           []*pairing.Offer
	started, stopped bool
	// logged counts the lines about invalid clients since logSince.
	logged   int
	logSince time.Time

	mu              sync.Mutex
	addr            netip.AddrPort
	paused, closing bool
	// These hold the *admission of each dial that was admitted and has not ended.
	handshakes, established    list.List
	accepted, refused, invalid uint64
	// pairings counts the offers, which are handshakes that have no request yet.
	pairings int
	// shutdown is nil until a graceful end has begun.
	shutdown *engine.Losses
	// onEnd is called once the port is free and every connection has ended.
	onEnd   []func()
	races   races
	tickets tickets
	plain   plainClients
}

// NewListener prepares a listener whose connections go to the targets in turn, or
// without any to its own loop. It may be called anywhere.
func (n *Network) NewListener(cfg *Config, targets []*Network, newConn func(*Request, *engine.Engine) Accepted) *Listener {
	return &Listener{network: n, cfg: cfg, targets: targets, newConn: newConn, done: make(chan struct{}), redial: NewRedial(n.loop, nil, 0)}
}

// Addr returns the address listened on, with the port that was picked.
func (ln *Listener) Addr() netip.AddrPort {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.addr
}

// SetPaused makes the listener refuse newcomers for now, or take them again.
func (ln *Listener) SetPaused(paused bool) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.paused = paused
}

// Close stops listening and refuses the requests that are unanswered.
func (ln *Listener) Close() {
	ln.mu.Lock()
	first := !ln.closing
	ln.closing = true
	requests := requestsIn(&ln.handshakes)
	ln.mu.Unlock()
	if first {
		for _, r := range requests {
			_ = r.Refuse(refusalOfClosing)
		}
		ln.network.loop.Post(ln.stop)
	}
}

// Done is closed when the listener has closed and its port is free.
func (ln *Listener) Done() <-chan struct{} { return ln.done }

func requestsIn(lists ...*list.List) (all []*Request) {
	for _, l := range lists {
		for at := l.Front(); at != nil; at = at.Next() {
			all = append(all, at.Value.(*admission).requests...)
		}
	}
	return all
}

func (ln *Listener) eachConn(visit func(Accepted), lists ...*list.List) {
	ln.mu.Lock()
	requests := requestsIn(lists...)
	ln.mu.Unlock()
	loop.Each(ln.network.loop, requests, func(r *Request) { visit(r.conn) })
}

// AbortAll ends every connection at once.
func (ln *Listener) AbortAll(cause error) {
	ln.eachConn(func(c Accepted) { c.AbortWith(cause) }, &ln.handshakes, &ln.established)
}

// Evict implements engine.Member.
func (ln *Listener) Evict() { ln.Close() }

// Listener implements status.Acceptor, on the loop.
func (ln *Listener) Listener() status.Listener {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	s := status.Listener{
		Addr: ln.addr, State: "listening", Connections: ln.connsLocked(), Handshakes: ln.handshakesLocked(),
		Providers: ln.providers(), Accepted: ln.accepted, Refused: ln.refused, InvalidClients: ln.invalid,
	}
	switch {
	case ln.closing:
		s.State = "closing"
	case ln.id == nil && !ln.onPreferred():
		s.State = "rebinding"
	case ln.paused:
		s.State = "paused"
	}
	return s
}

// invalidLogLines is how many invalid clients are logged in a minute.
const invalidLogLines = 10

// noteInvalid counts a client that does not speak our protocol.
func (ln *Listener) noteInvalid(why error) {
	ln.mu.Lock()
	ln.invalid++
	total := ln.invalid
	ln.mu.Unlock()
	ln.network.engine.Metrics().InvalidClients++
	now := ln.network.loop.Now()
	if now.Sub(ln.logSince) >= time.Minute {
		ln.logSince, ln.logged = now, 0
	}
	ln.logged++
	if ln.logged <= invalidLogLines {
		ln.network.loop.Logger().Warn("a client did not speak this listener's protocol", "addr", ln.addr, "error", why, "total", total)
	}
}
