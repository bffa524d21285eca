package datagram

import (
	"container/list"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Endpoint sends and receives datagrams. If its device goes away, it takes up
// its address and groups again when that is back. Its methods may be called from
// any goroutine.
type Endpoint struct {
	host   *host
	cfg    Config
	target address.Target
	done   chan struct{}
	// These are flushSoon and callOnWritable, bound once so that they allocate nothing.
	wake, onWritable func()

	// The loop alone uses these.
	element   *list.Element
	callbacks fifo.Queue[callback]
	calling   loop.Job
	// onOpen is nil once it has been called.
	onOpen       func(*Endpoint, error)
	cancelLookup func()
	// link is nil between one link's loss and the next attempt; links also
	// counts those that are being torn down.
	link  *link
	links int
	// timer is the deadline of opening or closing, or the delay before a new link.
	timer            verbs.Timer
	delays           connect.Redial
	memberships      []*membership
	resolutions      []*resolution
	opened, stopping bool
	// byRDMA marks one that does not run on the fallback, such as an RDMA side, and noRDMASide is why there is none.
	byRDMA     bool
	noRDMASide error
	portsTried int

	rdmaSide atomic.Pointer[Endpoint]
	counts   counts
	// closing is set under mu.
	closing atomic.Bool

	mu   sync.Mutex
	addr netip.AddrPort
	mtu  int
	// down is why there is no working link, and err why the endpoint closed.
	down, err error
	backlog   backlog
	// groups holds the memberships that have not been left; live also counts those
	// that the loop has yet to end.
	groups          map[netip.Addr]*membership
	live, resolving int
}

func newEndpoint(h *host, target address.Target, cfg Config, onOpen func(*Endpoint, error)) *Endpoint {
	e := &Endpoint{
		host: h, cfg: cfg, target: target, onOpen: onOpen, done: make(chan struct{}),
		delays: connect.NewRedial(h.loop, cfg.Backoff, 0), cancelLookup: func() {}, groups: map[netip.Addr]*membership{},
	}
	e.wake, e.onWritable, e.timer = e.flushSoon, e.callOnWritable, h.loop.NewTimer(e.timerFired)
	e.calling.Init(h.loop, loop.Poll, e.runCallbacks)
	return e
}

// Addr returns the address by which peers resolve the endpoint, with the port that
// was picked.
func (e *Endpoint) Addr() netip.AddrPort {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.addr
}

// MTU returns the most bytes that a datagram can carry.
func (e *Endpoint) MTU() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	rdmaSide := e.rdmaSide.Load()
	if rdmaSide != nil {
		return min(e.mtu, rdmaSide.MTU())
	}
	return e.mtu
}

// Close stops delivery, sends the backlog, leaves every group and releases the
// endpoint. It does not wait. Calling it again does nothing.
func (e *Endpoint) Close() error {
	if e.markClosing(nil) {
		e.host.loop.Post(e.drain)
	}
	rdmaSide := e.rdmaSide.Load()
	if rdmaSide != nil {
		return rdmaSide.Close()
	}
	return nil
}

// Done is closed after OnClose, when the endpoint's port is free.
func (e *Endpoint) Done() <-chan struct{} { return e.done }

// Err tells why the endpoint closed by itself: a panic, the reactor's end, or a
// device that stayed away until Config.Backoff stopped. Otherwise it is nil.
func (e *Endpoint) Err() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.err
}

// markClosing reports whether this is the first reason to close.
func (e *Endpoint) markClosing(cause error) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing.Swap(true) {
		return false
	}
	e.err = cause
	e.backlog.wakeWaiters()
	return true
}

// refusalLocked tells why the endpoint takes no work, or returns nil.
func (e *Endpoint) refusalLocked() error {
	switch {
	case !e.closing.Load():
		return e.down
	case e.err != nil:
		return fmt.Errorf("%w: %w", ErrClosed, e.err)
	}
	return ErrClosed
}

func (e *Endpoint) refusal() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.refusalLocked()
}
