package rpc

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Client calls one server, and connects again whenever it loses it. Its methods
// may be called from any goroutine; those that wait say so, and must not be called
// in a callback. It ends with Close, with its reactor, or when dialling fails for
// good, as after a final rejection.
type Client struct {
	host    host
	reactor *reactor.Reactor
	addr    string
	cfg     ClientConfig
	metrics *callmetrics.Recorder
	// backend is nil unless the client belongs to a Balancer.
	backend *backend
	lastID  atomic.Uint64
	done    chan struct{}
	// conns counts the retired connections that have not ended, and the callers
	// still to be told off the loop.
	conns sync.WaitGroup
	// The loop alone uses these. delays spaces out the links.
	delays connect.Redial
	member member

	mu sync.Mutex
	// links holds the current link and those that are finishing their calls.
	links map[*link]struct{}
	// ready is the link that takes new calls, if there is one, and dialling the
	// connection that is to become the next.
	ready    *link
	dialling *conn.Conn
	// changed fires when ready, draining or ended changes.
	changed event
	// failing means that the last link was lost before it became ready.
	failing bool
	// lost is why the last link was lost, and ended why the client has ended.
	lost, ended error
	// draining means that the client ends as soon as its calls have finished.
	draining bool
	// queue holds each *call that waits for a link, or for room on it. failFast
	// holds those among them that do not have WaitForReady.
	queue    list.List
	failFast map[*call]struct{}
	watches  map[<-chan struct{}]*contextWatch
	// pumping means that a task to send more of the queue has been posted.
	pumping     bool
	queuedBytes int
	// unfinished counts the calls in the queue and on the links, and streams those
	// among them.
	unfinished, streams int
	unwatch, stopRedial func()
}

// Dial connects to addr, as conn.Dial does, and waits until the client is ready.
// After that ctx no longer matters.
func Dial(ctx context.Context, r *reactor.Reactor, addr string, cfg ClientConfig) (*Client, error) {
	if err := cfg.resolve(); err != nil {
		return nil, fmt.Errorf("dial %s: %w", addr, err)
	}
	c := newClient(r, addr, cfg, nil)
	// Without Reconnect, a name that does not exist is reported at once.
	first := c.newLink()
	first.fromDial = true
	_, err := conn.Dial(ctx, r, addr, first.config(false))
	if err == nil {
		if err = c.WaitReady(ctx); err != nil {
			err = fmt.Errorf("dial %s: %w", addr, err)
		}
	}
	if err != nil {
		c.end(err)
		return nil, err
	}
	return c, nil
}

// Start is Dial without the wait, for a server that may not be up yet. It may be
// called anywhere.
func Start(r *reactor.Reactor, addr string, cfg ClientConfig) (*Client, error) {
	if err := cfg.resolve(); err != nil {
		return nil, fmt.Errorf("dial %s: %w", addr, err)
	}
	c := newClient(r, addr, cfg, nil)
	if err := c.connect(); err != nil {
		return nil, err
	}
	return c, nil
}

func newClient(r *reactor.Reactor, addr string, cfg ClientConfig, b *backend) *Client {
	c := &Client{host: hostOf(r), reactor: r, addr: addr, cfg: cfg, backend: b, done: make(chan struct{})}
	c.metrics = cfg.recorder(c.host, addr)
	c.links, c.failFast = make(map[*link]struct{}), make(map[*call]struct{})
	c.watches = make(map[<-chan struct{}]*contextWatch)
	c.delays = connect.NewRedial(c.host.Loop(), cfg.Conn.Backoff, cfg.Conn.HealthyAfter)
	c.mu.Lock()
	defer c.mu.Unlock()
	stop := context.AfterFunc(c.host.Lifetime(), func() { c.end(reactor.ErrClosed) })
	c.unwatch, c.stopRedial = func() { stop() }, func() {}
	c.host.Loop().Post(func() { c.member.join(c.host, engine.Sessions, c.drain) })
	return c
}

// Ready reports whether a call would be sent now.
func (c *Client) Ready() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ready != nil
}

// WaitReady waits until the client is ready or ctx ends. If the client has ended,
// it returns the reason.
func (c *Client) WaitReady(ctx context.Context) error { return c.awaitSuccessor(ctx, nil) }

// awaitSuccessor waits until a link other than old is ready.
func (c *Client) awaitSuccessor(ctx context.Context, old *link) error {
	for {
		c.mu.Lock()
		if c.ready != nil && c.ready != old || c.ended != nil {
			defer c.mu.Unlock()
			return c.ended
		}
		changed := c.changed.next()
		c.mu.Unlock()
		if err := c.host.Loop().Await(ctx, changed); err != nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			return fmt.Errorf("%w; %w", err, c.notReadyLocked())
		}
	}
}

func (c *Client) notReadyLocked() error {
	return fmt.Errorf("%w: %s", ErrNotReady, c.whyNotReadyLocked())
}

// whyNotReadyLocked gives text, because the causes may match errors that mean other
// things for a call.
func (c *Client) whyNotReadyLocked() string {
	var failure error
	if c.dialling != nil {
		failure = c.dialling.LastDialError()
	}
	switch {
	case c.lost == nil && failure == nil:
		return c.addr + " has not answered yet"
	case c.lost == nil:
		return fmt.Sprintf("connecting to %s; the last attempt failed: %v", c.addr, failure)
	case failure == nil:
		return fmt.Sprintf("reconnecting to %s after: %v", c.addr, c.lost)
	}
	return fmt.Sprintf("reconnecting to %s after: %v; the last attempt failed: %v", c.addr, c.lost, failure)
}

func (c *Client) announceLocked() {
	if c.changed.fire() {
		c.host.Loop().Yield()
	}
	if c.backend != nil {
		c.backend.changedLocked(c)
	}
}

// connect starts a link. If it cannot, the client ends.
func (c *Client) connect() error {
	c.mu.Lock()
	err := c.ended
	if err == nil {
		l := c.newLink()
		var started *conn.Conn
		if started, err = conn.Start(context.Background(), c.reactor, c.addr, l.config(true)); err == nil {
			l.adoptLocked(started)
			c.dialling = started
		}
	}
	c.mu.Unlock()
	if err != nil {
		c.end(err)
	}
	return err
}

// redial is for the loop. It always waits, so that no server can make us spin.
func (c *Client) redial(why error) {
	goingAway := errors.Is(why, errGoingAway)
	if goingAway {
		c.delays.Reset()
	}
	delay, err := c.delays.Next()
	if errors.Is(err, conn.ErrPanic) {
		why = err
	}
	// Calls that the server is finishing must not be failed, so one dial is left.
	if err != nil && !goingAway {
		c.end(why)
		return
	}
	timer := c.host.Loop().NewTimer(func() { _ = c.connect() })
	timer.Reset(delay)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopRedial = func() { c.host.Loop().Post(timer.Stop) }
}
