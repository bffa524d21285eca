package transfer

import (
	"bytes"
	"cmp"
	"container/list"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
	"weak"

	"github.com/cenkalti/backoff/v4"
	lru "github.com/hashicorp/golang-lru/v2"
	"go.opentelemetry.io/otel/metric"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// stragglerWait is how long Dial waits for the other links once one is up.
	stragglerWait = time.Second
	// clientBacklog is more than a connection can have queued: its quota, and every
	// notice and Open. So a full backlog means a server that breaks the protocol.
	clientBacklog = 4 * maxQuota
)

// Client is a set of links to one server.
type Client struct {
	reactor   *reactor.Reactor
	cfg       ClientConfig
	token     token
	telemetry telemetry
	bytes     metric.Int64Counter
	member    *member
	// fileBacked remembers which local regions may be mapped files, and loaders wait for
	// their pages.
	fileBacked *lru.Cache[weak.Pointer[conn.Region], bool]
	loaders    workers
	// changed tells Dial that a link has come up or failed.
	changed chan struct{}
	done    chan struct{}

	// mu guards the rest, and the state of every link, connection, Remote and Transfer.
	mu sync.Mutex
	// links grows only until one has been up, and so never after Dial.
	links []*link
	wasUp bool
	// server is that of the first link to connect, whose address is serverAddr.
	server     token
	serverAddr string
	// closed is why the client takes no more work.
	closed error
	// draining means that it closes when its work is finished. drainFailure is the first
	// batch to fail since.
	draining     bool
	drainFailure error
	// serverLeaving is set once the server has said that it is shutting down.
	serverLeaving error
	// serial numbers connections, handles, batches, slices, notices and listings.
	serial  uint64
	remotes map[*Remote]struct{}
	// opening holds the bindings that have had no Grant, and unasked those of them whose
	// Open is on no connection. awaited counts those that an Open waits for.
	opening map[*binding]struct{}
	unasked fifo.Queue[*binding]
	awaited int
	// opensPosted means that a task of the loop will send the unasked ones.
	opensPosted bool
	listings    []*listing

	transfers map[*Transfer]struct{}
	// ready holds the transfers that have ranges to start, in turn.
	ready list.List
	// unmoved counts the bytes of transfers that have not landed.
	unmoved int64
	// progressed means that some have since the last tick, and woke that a waiting
	// goroutine has been woken since mu was locked.
	progressed, woke bool
	// fences holds the numbers of dead connections through which a Write may yet land.
	// While there are any, no slice starts.
	fences  []uint64
	notices notices
	// ticker is nil while nothing waits.
	ticker *time.Timer
}

// Dial connects to one server at each of addrs, which are HOST:PORT. It retries until
// ctx ends or one link is up, and then waits up to a second for the rest. Links that
// are down, then or later, are dialled again for as long as the client is open.
//
// If there is one address and its connection is paired, every other pair of ports gets a
// link too.
//
// If the addresses lead to different servers, the error wraps ErrDifferentServer.
// An address that turns out to do so later is not used. If the server restarts, the
// client carries on with its new run.
func Dial(ctx context.Context, r *reactor.Reactor, addrs []string, cfg ClientConfig) (*Client, error) {
	c, err := newClient(r, addrs, cfg)
	if err == nil {
		err = c.connect(ctx)
		if err != nil {
			_ = c.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("dial a transfer server: %w", err)
	}
	return c, nil
}

func newClient(r *reactor.Reactor, addrs []string, cfg ClientConfig) (c *Client, err error) {
	cfg.Conn, err = connConfig(cfg.Conn, addrs)
	switch {
	case err != nil:
		return nil, err
	case inCallback():
		return nil, errInCallback
	case cfg.Conn.Spread != nil:
		return nil, invalid("Spread is for a server")
	case len(cfg.Credential) > maxCredential:
		return nil, invalid("a credential of %d bytes; the limit is %d", len(cfg.Credential), maxCredential)
	case len(cfg.Sources) != 0 && len(cfg.Sources) != len(addrs):
		return nil, invalid("%d Sources for %d addresses", len(cfg.Sources), len(addrs))
	case cfg.OutageTimeout < 0:
		return nil, invalid("OutageTimeout is negative")
	}
	cfg.Credential, cfg.OutageTimeout = bytes.Clone(cfg.Credential), cmp.Or(cfg.OutageTimeout, defaultOutage)
	cfg.Conn.PrivateData, cfg.Conn.MaxBacklog = []byte(tag), clientBacklog
	cfg.Conn.HeartbeatTimeout = cmp.Or(cfg.Conn.HeartbeatTimeout, defaultHeartbeat)
	if cfg.Conn.Backoff == nil {
		cfg.Conn.Backoff = func() backoff.BackOff {
			return backoff.NewExponentialBackOff(backoff.WithInitialInterval(quickRedial), backoff.WithMaxInterval(slowRedial), backoff.WithMaxElapsedTime(0))
		}
	}
	c = &Client{
		reactor: r, cfg: cfg, telemetry: telemetryOf(r), changed: make(chan struct{}, 1), done: make(chan struct{}),
		remotes: map[*Remote]struct{}{}, opening: map[*binding]struct{}{}, transfers: map[*Transfer]struct{}{},
	}
	_, _ = rand.Read(c.token[:])
	c.loaders.limit = maxCopiers
	// It fails only for a size below 1.
	c.fileBacked, _ = lru.New[weak.Pointer[conn.Region], bool](maxBatches)
	for i, addr := range addrs {
		source := cfg.Conn.Source
		if len(cfg.Sources) > 0 {
			source = cfg.Sources[i]
		}
		c.addLink(addr, source, 0)
	}
	c.bytes, err = c.telemetry.bytesCounter()
	return c, err
}

func (c *Client) connect(ctx context.Context) error {
	err := c.start(ctx)
	if err != nil {
		return err
	}
	var stragglers <-chan time.Time
	for late := false; ; {
		up, pending, err := c.census()
		switch {
		case errors.Is(err, ErrDifferentServer), up+pending == 0:
			return err
		case up > 0 && (late || pending == 0):
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		case up > 0 && stragglers == nil:
			stragglers = time.After(stragglerWait)
		}
		select {
		case <-c.changed:
		case <-stragglers:
			late = true
		case <-ctx.Done():
			late = true
		}
	}
}

// start joins the reactor and dials every link.
func (c *Client) start(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.telemetry.clients().Add(inspector{c})
	c.member = join(c.reactor, engine.Clients, c.drain, func() { c.onLoop(func() { c.shutDown(reactor.ErrClosed) }) })
	err := ctx.Err()
	for i := 0; i < len(c.links) && err == nil; i++ {
		err = c.links[i].dial(context.WithoutCancel(ctx))
	}
	return err
}

// census counts the links that are up, and those that a retry may still mend.
func (c *Client) census() (up, pending int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.links {
		if l.live() != nil {
			up++
		} else if !l.refused && c.closed == nil {
			pending++
		}
	}
	return up, pending, c.linkErrors()
}

// linkErrors tells, in one line, why each link that was asked for is down.
func (c *Client) linkErrors() (all error) {
	for _, l := range c.links {
		if l.portPair != 0 {
			break
		}
		err := l.problem()
		if err != nil && all == nil {
			all = fmt.Errorf("%s: %w", l.addr, err)
		} else if err != nil {
			all = fmt.Errorf("%w; %s: %w", all, l.addr, err)
		}
	}
	return all
}

func (c *Client) nextSerial() uint64 {
	c.serial++
	return c.serial
}

func (c *Client) liveConnections(yield func(*connection) bool) {
	for _, l := range c.links {
		k := l.live()
		if k != nil && !yield(k) {
			return
		}
	}
}

// Links reports on each link, in the order of Dial's addresses. Those for further pairs
// of ports follow, and their number does not change.
func (c *Client) Links() []LinkStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := make([]LinkStats, len(c.links))
	for i, l := range c.links {
		all[i] = l.stats
		all[i].Addr, all[i].PortPair, all[i].Err = l.addr, l.portPair, l.problem()
	}
	return all
}

// Close fails the unfinished transfers and closes the links. It does not wait.
// Closing the reactor closes the client too, and draining it lets the batches finish first.
func (c *Client) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shutDown(conn.ErrClosed)
	return nil
}

func (c *Client) shutDown(cause error) {
	if c.closed != nil {
		return
	}
	c.closed = cause
	for _, l := range c.links {
		l.close()
	}
	for t := range c.transfers {
		t.giveUp(cause)
	}
	for r := range c.remotes {
		r.close(cause)
	}
	for len(c.listings) > 0 {
		c.endListing(c.listings[0], cause)
	}
	c.linkChanged()
}

func (c *Client) linkChanged() {
	select {
	case c.changed <- struct{}{}:
	default:
	}
	if c.closed != nil && !slices.ContainsFunc(c.links, func(l *link) bool { return l.current != nil }) {
		if c.ticker != nil {
			c.ticker.Stop()
		}
		c.telemetry.clients().Remove(inspector{c})
		close(c.done)
		c.member.leave(c.drainFailure)
	}
}

// Done is closed when the client has closed, and all its transfers are done.
func (c *Client) Done() <-chan struct{} { return c.done }
