package conn

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Listener accepts connections. If its device goes away, it listens again when
// that is back. Its methods may be called from any goroutine.
type Listener struct {
	listener *connect.Listener
	loop     *loop.Loop
	cfg      *settings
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
	err = ln.loop.Await(ctx, done)
	if err != nil {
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
	e := (*engine.Engine)(r)
	ln := &Listener{loop: e.Loop()}
	ln.cfg, err = cfg.resolve(e, wire.MaxWelcomeData)
	if err != nil {
		return nil, fmt.Errorf("listen %s: %w", target, err)
	}
	t := cfg.TLS
	if t != nil && len(t.Certificates) == 0 && t.GetCertificate == nil && t.GetConfigForClient == nil {
		return nil, fmt.Errorf("listen %s: TLS has no certificate; set Certificates, GetCertificate or GetConfigForClient", target)
	}
	ln.cfg.connect.Plain, err = cfg.plainConfig()
	if err != nil {
		return nil, fmt.Errorf("listen %s: %w", target, err)
	}
	sharedOf(e).checkListener(&cfg)
	var targets []*connect.Network
	for _, other := range ln.cfg.Spread {
		if other.Provider() != r.Provider() {
			return nil, fmt.Errorf("listen %s: a reactor in Spread uses %s, not %s", target, other.Provider(), r.Provider())
		}
		targets = append(targets, connect.NetworkOf((*engine.Engine)(other)))
	}
	ln.listener = connect.NetworkOf(e).NewListener(&ln.cfg.connect, targets, ln.newConn)
	report := func(err error) {
		defer ln.loop.Yield()
		if err != nil {
			ln.guard(func() { done(nil, fmt.Errorf("listen %s: %w", target, err)) })
		} else {
			ln.guard(func() { done(ln, nil) })
		}
	}
	if e.Closed() || !ln.loop.Post(func() { ln.listener.Start(target, report) }) {
		return nil, fmt.Errorf("listen %s: %w", target, reactor.ErrClosed)
	}
	return ln, nil
}

func (ln *Listener) guard(fn func()) { ln.loop.Guard("a listener's callback", fn, nil) }

func (ln *Listener) newConn(r *connect.Request, on *engine.Engine) connect.Accepted {
	resumed, ok := r.Resumes.(owner)
	if ok {
		return owner{resumed.c.newSuccessor(r)}
	}
	c := newConn(sharedOf(on), ln.cfg, r)
	c.value = cmp.Or(r.Value, c.value)
	c.history.Follow(r.Terms.Trace)
	return owner{c}
}

// Addr returns the address listened on, with the port that was picked.
func (ln *Listener) Addr() netip.AddrPort { return ln.listener.Addr() }

// Pause refuses newcomers for now; their dials keep trying.
func (ln *Listener) Pause() { ln.listener.SetPaused(true) }

// Resume undoes Pause.
func (ln *Listener) Resume() { ln.listener.SetPaused(false) }

// Close stops listening and refuses the requests that are unanswered. Established
// connections go on. It does not wait.
func (ln *Listener) Close() error {
	ln.listener.Close()
	return nil
}

// Done is closed when the listener has closed and its port is free.
func (ln *Listener) Done() <-chan struct{} { return ln.listener.Done() }

// Shutdown closes the listener, drains its connections as Reactor.Drain does, and waits
// for them to end. Nil means that nothing was lost. If ctx ends first, it aborts the rest
// and returns ctx's error.
func (ln *Listener) Shutdown(ctx context.Context) error {
	var losses error
	done := make(chan struct{})
	ln.listener.Shutdown(func(err error) {
		losses = err
		close(done)
	})
	err := ln.loop.Await(ctx, done)
	if err != nil {
		ln.listener.AbortAll(fmt.Errorf("%w: the listener's shutdown ended: %w", ErrCloseTimeout, err))
		return err
	}
	return losses
}

// ShutdownFunc is Shutdown without the wait. When every connection has ended it
// calls done, if not nil, with ErrCloseTimeout if some had to be aborted. That is
// usually on a loop, so done must not block.
func (ln *Listener) ShutdownFunc(timeout time.Duration, done func(error)) {
	var timedOut atomic.Bool
	timer := ln.loop.NewTimer(func() {
		timedOut.Store(true)
		ln.listener.AbortAll(ErrCloseTimeout)
	})
	ln.loop.Post(func() { timer.Reset(timeout) })
	ln.listener.Shutdown(func(err error) {
		if timedOut.Load() {
			err = ErrCloseTimeout
		}
		report := func() {
			if done != nil {
				done(err)
			}
		}
		posted := ln.loop.Post(func() {
			timer.Stop()
			ln.guard(report)
		})
		if !posted {
			_ = ln.loop.Isolate("a listener's callback", report)
		}
	})
}
