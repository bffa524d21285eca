package conn

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Dial connects to addr, which is HOST:PORT, and returns when OnOpen has run. It
// retries until ctx ends, unless the failure is permanent, and then returns a
// *DialError. Once connected, ctx no longer matters. Its span, if it has one,
// becomes the parent of the connection's trace at both ends.
//
// addr may list several, as in "A:PORT,B:PORT". These and the addresses of a name are
// raced, 250 ms apart, and the first to connect wins.
//
// In a callback, use [Start].
func Dial(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Conn, error) {
	d, err := newDial(ctx, r, addr, cfg)
	if err != nil {
		return nil, err
	}
	err = d.run(ctx)
	if err != nil {
		return nil, err
	}
	return d.conn, nil
}

// Start is Dial without the wait: it returns before the first attempt, and either
// OnOpen or OnDialError follows. It may be called anywhere.
func Start(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Conn, error) {
	d, err := newDial(ctx, r, addr, cfg)
	if err != nil {
		return nil, err
	}
	err = d.start(ctx)
	if err != nil {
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
	d, err := newDial(ctx, r, addr, Config{Source: cfg.Source, Resolver: cfg.Resolver, HandshakeTimeout: cfg.HandshakeTimeout, NoRetry: true})
	if err != nil {
		return Route{}, err
	}
	var route Route
	d.route = &route
	err = d.run(ctx)
	if !errors.Is(err, errRouteFound) {
		return Route{}, err
	}
	return route, nil
}

var errRouteFound = errors.New("only the route was wanted")

// LastDialError returns the cause of the latest failed attempt while the connection
// is dialling. It is nil if none has failed since the connection was last open.
func (c *Conn) LastDialError() error {
	if c.dial == nil {
		return nil
	}
	p := c.dial.Progress()
	if p.State != fsm.Established {
		return p.Cause
	}
	return nil
}

// dial is a connection's dialer, with the application's wait for its first outcome.
type dial struct {
	*connect.Dialer
	conn *Conn
	// route, if not nil, is to be filled in instead of connecting.
	route *Route
	// began is zero unless the connection is dialling. It is for the loop alone.
	began time.Time

	// Conn.mu guards these.
	unwatch func() bool
	outcome *DialError
	settled chan struct{}
}

func newDial(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*dial, error) {
	targets, name, err := address.ParseRemotes(addr)
	if err != nil {
		return nil, fmt.Errorf("dial: %w", err)
	}
	resolved, err := cfg.resolve((*engine.Engine)(r), wire.MaxHelloData)
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", name, err)
	}
	c := newConn(sharedOf((*engine.Engine)(r)), resolved, nil)
	c.shared.checkDial(&cfg)
	c.history.Follow(trace.SpanContextFromContext(ctx))
	c.dial = &dial{Dialer: c.shared.network.NewDialer(&resolved.connect, owner{c}, &c.counters, targets, name), conn: c, settled: make(chan struct{})}
	return c.dial, nil
}

func (d *dial) start(ctx context.Context) error {
	c := d.conn
	err := ctx.Err()
	if err != nil {
		return &DialError{Addr: d.Name, State: c.state, Stop: err}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.shared.Closed() || !c.shared.loop.Post(d.begin) {
		return &DialError{Addr: d.Name, State: c.state, Stop: reactor.ErrClosed}
	}
	d.unwatch = c.shared.loop.AfterFunc(ctx, func() { d.cancel(ctx.Err()) })
	return nil
}

func (d *dial) begin() {
	d.conn.join()
	d.began = d.conn.history.Entered
	d.Begin()
}

// run starts the dial and waits for its first outcome.
func (d *dial) run(ctx context.Context) error {
	err := d.start(ctx)
	if err != nil {
		return err
	}
	err = d.conn.shared.loop.Await(ctx, d.settled)
	if err != nil {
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
func (d *dial) cancel(stop error) {
	c := d.conn
	c.mu.Lock()
	if c.everOpened {
		c.mu.Unlock()
		return
	}
	c.abortLocked(stop)
	d.settleLocked(d.errorLocked())
	c.unlockAndApply()
}

func (d *dial) errorLocked() *DialError {
	p := d.Progress()
	if p.State == "" {
		p.State = d.conn.state
	}
	return &DialError{Addr: d.Name, State: p.State, Attempts: p.Attempts, Device: p.Device, Cause: p.Cause, Stop: d.conn.stoppedLocked()}
}

// settleLocked gives Dial its result, if it has none yet.
func (d *dial) settleLocked(outcome *DialError) {
	if d.unwatch != nil {
		d.unwatch()
		d.unwatch, d.outcome = nil, outcome
		close(d.settled)
		d.conn.shared.loop.Yield()
	}
}

// routed is the action of Connecting.
func (d *dial) routed() {
	l := d.conn.link
	if d.route != nil && l.Limits.Device != nil {
		*d.route = Route{l.Limits.Device.Name, l.Limits.Device.Transport, l.Route.Port, l.Route.Local.Addr(), d.Remote, l.Route.MTU}
		d.cancel(errRouteFound)
	}
}

func (d *dial) connected() {
	c := d.conn
	c.shared.Metrics().Connected(c.history.Entered.Sub(d.began))
	d.began = time.Time{}
	d.Connected()
	c.mu.Lock()
	defer c.mu.Unlock()
	d.settleLocked(nil)
}

// restart dials again after the end of a connection that was open.
func (d *dial) restart(device string) {
	d.began = d.conn.history.Entered
	d.conn.history.Follow(trace.SpanContext{})
	d.Restart(device, d.conn.cause)
}

// finish is the dial's part of Closed.
func (d *dial) finish(step tracing.Step) {
	c := d.conn
	d.Close()
	if d.began.IsZero() {
		return
	}
	c.mu.Lock()
	err := d.errorLocked()
	// Closing a connection that is between reconnections is no failure.
	failed := !c.everOpened || err.Stop == nil
	if failed {
		c.err = err
	}
	d.settleLocked(err)
	c.mu.Unlock()
	if errors.Is(err, errRouteFound) {
		c.history.End(step, nil)
		return
	}
	c.history.End(step, err)
	if failed && c.cfg.OnDialError != nil {
		c.guard(func() { c.cfg.OnDialError(c, err) })
	}
}
