package rpc

import (
	"container/list"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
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
	budget  *mux.Budget
	// backend is nil unless the client belongs to a Balancer.
	backend *backend
	done    chan struct{}
	// pending counts the connections that have not ended, and the callers still to be told.
	pending sync.WaitGroup
	// The loop alone uses these. delays spaces out the attempts to connect.
	delays      connect.Redial
	redialTimer verbs.Timer
	member      member

	mu sync.Mutex
	// conns holds the current connection and those that are finishing their calls.
	conns map[*clientConn]struct{}
	// ready is the connection that takes new calls, if there is one, and dialling the
	// connection that is to become the next.
	ready    *clientConn
	dialling *conn.Conn
	// changed fires when a connection becomes ready, or the client ends.
	changed event
	// failing means that the last connection was lost before it became ready.
	failing bool
	// lost is why the last connection was lost, dialError why the last attempt since then
	// failed, and ended why the client has ended.
	lost, dialError, ended error
	// resting means that redialTimer is set, and hurrying that a call waits for the next attempt.
	resting, hurrying, slowToFail bool
	attempted, hurried            time.Time
	// draining means that the client ends as soon as its calls have finished.
	draining bool
	// queues hold each *call that waits for a connection, or for its turn on it. failFast
	// holds those among them that do not have WaitForReady.
	queues   [lanes]list.List
	failFast map[*call]struct{}
	watches  map[<-chan struct{}]*contextWatch
	// copied counts the unsent bytes of Go.
	copied int
	// unfinished counts the calls in the queues and on the connections, and streams those
	// among them.
	unfinished, streams int
	unwatch             func() bool
}

// Dial connects to addr, as conn.Dial does, and waits until the client is ready.
// After that ctx no longer matters.
func Dial(ctx context.Context, r *reactor.Reactor, addr string, cfg ClientConfig) (*Client, error) {
	err := cfg.resolve()
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", addr, err)
	}
	c := newClient(r, addr, cfg, nil)
	// Unlike the client's own attempts, this reports at once a name that does not exist.
	first := c.newClientConn()
	first.fromDial = true
	_, err = conn.Dial(ctx, r, addr, first.config())
	if err != nil {
		c.end(err)
		return nil, err
	}
	err = c.WaitReady(ctx)
	if err != nil {
		c.end(err)
		return nil, fmt.Errorf("dial %s: %w", addr, err)
	}
	return c, nil
}

// Start is Dial without the wait, for a server that may not be up yet. It may be
// called anywhere.
func Start(r *reactor.Reactor, addr string, cfg ClientConfig) (*Client, error) {
	err := cfg.resolve()
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", addr, err)
	}
	c := newClient(r, addr, cfg, nil)
	err = c.connect()
	if err != nil {
		return nil, err
	}
	return c, nil
}

func newClient(r *reactor.Reactor, addr string, cfg ClientConfig, b *backend) *Client {
	c := &Client{host: hostOf(r), reactor: r, addr: addr, cfg: cfg, backend: b, done: make(chan struct{})}
	c.metrics, c.budget = cfg.recorder(c.host, addr), mux.NewBudget(defaultMaxHeld, false)
	c.conns, c.failFast = make(map[*clientConn]struct{}), make(map[*call]struct{})
	c.watches = make(map[<-chan struct{}]*contextWatch)
	c.delays = connect.NewRedial(c.host.Loop(), cfg.Conn.Backoff, cfg.Conn.HealthyAfter)
	c.redialTimer = c.host.Loop().NewTimer(func() { _ = c.connect() })
	c.mu.Lock()
	defer c.mu.Unlock()
	if b != nil {
		b.client = c
		c.announceLocked()
	}
	c.unwatch = context.AfterFunc(c.host.Lifetime(), func() { c.end(reactor.ErrClosed) })
	c.host.Loop().Post(func() { c.member.join(c.host, engine.Clients, c.drain) })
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

// awaitSuccessor waits until a connection other than old is ready.
func (c *Client) awaitSuccessor(ctx context.Context, old *clientConn) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.ended == nil && (c.ready == nil || c.ready == old) {
		changed := c.changed.next()
		c.mu.Unlock()
		err := c.host.Loop().Await(ctx, changed)
		c.mu.Lock()
		if err != nil {
			return fmt.Errorf("%w; %w: %w", err, ErrNotReady, c.whyNotReadyLocked())
		}
	}
	return c.ended
}

func (c *Client) announceLocked() {
	if (c.ready != nil || c.ended != nil) && c.changed.fire() {
		c.host.Loop().Yield()
	}
	if c.backend != nil {
		c.backend.changedLocked()
	}
}
