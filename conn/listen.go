package conn

import (
	"container/list"
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Listener accepts connections. If its device goes away, it listens again when
// that is back. Its methods may be called from any goroutine.
type Listener struct {
	home    *home
	cfg     *Config
	targets []*home
	done    chan struct{}

	// The loop alone uses these.
	place   *list.Element
	id      verbs.ID
	delays  backoff.BackOff
	rebind  verbs.Timer
	unbinds int
	next    int
	stopped bool

	mu              sync.Mutex
	addr            netip.AddrPort
	paused, closing bool
	// conns holds the *Request of every admitted connection that has not ended.
	conns             list.List
	handshakes        int
	accepted, refused uint64
	drain             *drain
}

// Listen starts accepting connections at addr, which is HOST:PORT. With no host
// it listens on every device, and with port 0 on a free port. It waits for the
// loop, so in a callback use [ListenFunc].
func Listen(r *reactor.Reactor, addr string, cfg Config) (*Listener, error) {
	var (
		listener *Listener
		failure  error
		done     = make(chan struct{})
	)
	ln, err := listen(r, addr, cfg, func(ln *Listener, err error) {
		listener, failure = ln, err
		close(done)
	})
	if err != nil {
		return nil, err
	}
	// Name lookup takes at most one timeout, so after two the loop is stuck.
	patience := 2 * max(ln.cfg.HandshakeTimeout, 5*time.Second)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := ln.home.loop.Await(ctx, done); err != nil {
		_ = ln.Close()
		return nil, fmt.Errorf("listen %s: the loop did not answer in %v; in a callback, use ListenFunc: %w", addr, patience, err)
	}
	return listener, failure
}

// ListenFunc is Listen without the wait. Unless it returns an error, done gets
// the result on the loop. It may be called anywhere.
func ListenFunc(r *reactor.Reactor, addr string, cfg Config, done func(*Listener, error)) error {
	_, err := listen(r, addr, cfg, done)
	return err
}

func listen(r *reactor.Reactor, addr string, cfg Config, done func(*Listener, error)) (*Listener, error) {
	target, err := address.Parse(addr)
	if err != nil {
		return nil, fmt.Errorf("listen: %w", err)
	}
	ln := &Listener{home: homeOf(r), done: make(chan struct{})}
	if ln.cfg, err = cfg.resolve(wire.MaxWelcomeData); err != nil {
		return nil, fmt.Errorf("listen %s: %w", target, err)
	}
	for _, other := range ln.cfg.Spread {
		if other.Provider() != r.Provider() {
			return nil, fmt.Errorf("listen %s: a reactor in Spread uses %s, not %s", target, other.Provider(), r.Provider())
		}
		ln.targets = append(ln.targets, homeOf(other))
	}
	if ln.home.Closed() || !ln.home.loop.Post(func() { ln.start(target, done) }) {
		return nil, fmt.Errorf("listen %s: %w", target, reactor.ErrClosed)
	}
	return ln, nil
}

// Addr returns the address listened on, with the port that was picked.
func (ln *Listener) Addr() netip.AddrPort {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.addr
}

// Pause refuses newcomers for now; their dials keep trying.
func (ln *Listener) Pause() { ln.setPaused(true) }

// Resume undoes Pause.
func (ln *Listener) Resume() { ln.setPaused(false) }

func (ln *Listener) setPaused(paused bool) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.paused = paused
}

// Close stops listening and refuses the requests that are unanswered. Established
// connections go on. It does not wait.
func (ln *Listener) Close() error {
	ln.mu.Lock()
	first := !ln.closing
	ln.closing = true
	requests := ln.requestsLocked()
	ln.mu.Unlock()
	if first {
		for _, r := range requests {
			_ = r.refuse(refusalOfClosing)
		}
		ln.home.loop.Post(ln.stop)
	}
	return nil
}

// Done is closed when the listener has closed and its port is free.
func (ln *Listener) Done() <-chan struct{} { return ln.done }

func (ln *Listener) requestsLocked() []*Request {
	all := make([]*Request, 0, ln.conns.Len())
	for at := ln.conns.Front(); at != nil; at = at.Next() {
		all = append(all, at.Value.(*Request))
	}
	return all
}
