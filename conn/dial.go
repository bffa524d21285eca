package conn

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Dial connects to addr, which is HOST:PORT, and returns when OnOpen has run. It
// retries until ctx ends, unless the failure is permanent, and then returns a
// *DialError. Once connected, ctx no longer matters. Its span, if it has one,
// becomes the parent of the connection's trace at both ends.
//
// In a callback, use [Start].
func Dial(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Conn, error) {
	d, err := newDialer(ctx, r, addr, cfg)
	if err != nil {
		return nil, err
	}
	if err := d.run(ctx); err != nil {
		return nil, err
	}
	return d.conn, nil
}

// Start is Dial without the wait: it returns before the first attempt, and either
// OnOpen or OnDialError follows. It may be called anywhere.
func Start(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Conn, error) {
	d, err := newDialer(ctx, r, addr, cfg)
	if err != nil {
		return nil, err
	}
	if err := d.start(ctx); err != nil {
		return nil, err
	}
	return d.conn, nil
}

// Route is the way that a connection would take.
type Route struct {
	Device    string
	Transport verbs.Transport
	// Port is the device's port, counted from 1.
	Port        int
	Source      netip.Addr
	Destination netip.AddrPort
	// MTU is the largest payload of one packet on the path.
	MTU int
}

// FindRoute resolves addr as Dial would, once, and sends the peer no request. Of
// cfg it uses Source, Resolver and HandshakeTimeout. The State of a *DialError
// names the step that failed.
func FindRoute(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (Route, error) {
	d, err := newDialer(ctx, r, addr, Config{Source: cfg.Source, Resolver: cfg.Resolver, HandshakeTimeout: cfg.HandshakeTimeout, NoRetry: true})
	if err != nil {
		return Route{}, err
	}
	var route Route
	d.route = &route
	if err := d.run(ctx); !errors.Is(err, errRouteFound) {
		return Route{}, err
	}
	return route, nil
}

var errRouteFound = errors.New("only the route was wanted")

func newDialer(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*dialer, error) {
	target, err := address.ParseRemote(addr)
	if err != nil {
		return nil, fmt.Errorf("dial: %w", err)
	}
	resolved, err := cfg.resolve(wire.MaxHelloData)
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", target, err)
	}
	c := newConn(homeOf(r), resolved)
	c.trace.Follow(trace.SpanContextFromContext(ctx))
	c.dialer = &dialer{conn: c, target: target, name: target.String(), source: address.ParseSource(cfg.Source), settled: make(chan struct{})}
	c.dialer.progress = DialError{Addr: c.dialer.name}
	return c.dialer, nil
}

func (d *dialer) start(ctx context.Context) error {
	c := d.conn
	if err := ctx.Err(); err != nil {
		return &DialError{Addr: d.name, State: c.state, Stop: err}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.home.Closed() || !c.home.loop.Post(d.begin) {
		return &DialError{Addr: d.name, State: c.state, Stop: reactor.ErrClosed}
	}
	d.unwatch = c.home.loop.AfterFunc(ctx, func() { d.cancel(ctx.Err()) })
	return nil
}

// run starts the dial and waits for its first outcome.
func (d *dialer) run(ctx context.Context) error {
	if err := d.start(ctx); err != nil {
		return err
	}
	if err := d.conn.home.loop.Await(ctx, d.settled); err != nil {
		d.cancel(err)
		<-d.settled
	}
	if d.outcome != nil {
		return d.outcome
	}
	return nil
}

// cancel ends a dial that has never connected. It does not involve the loop,
// which may be waiting for a driver to give up. It may be called anywhere.
func (d *dialer) cancel(stop error) {
	c := d.conn
	c.mu.Lock()
	if d.everOpened {
		c.mu.Unlock()
		return
	}
	c.abortLocked(stop)
	d.settleLocked(d.errorLocked())
	c.unlockAndWake()
}

func (d *dialer) errorLocked() *DialError {
	c, err := d.conn, d.progress
	if err.Stop = c.abort; err.Stop == nil && c.closing {
		err.Stop = ErrAborted
	}
	if err.State == "" {
		err.State = c.state
	}
	return &err
}

// settleLocked gives Dial its result, if it has none yet.
func (d *dialer) settleLocked(outcome *DialError) {
	if d.unwatch != nil {
		d.unwatch()
		d.unwatch, d.outcome = nil, outcome
		close(d.settled)
		d.conn.home.loop.Yield()
	}
}
