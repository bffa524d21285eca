package simulated

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Short limits keep a schedule cheap, since ticks are most of its steps.
const (
	handshakeTimeout = time.Second
	stallTimeout     = 4 * time.Second
	closeTimeout     = 3 * time.Second
	rawPort          = 9
	rawSize          = 3000
)

func baseConfig() conn.Config {
	return conn.Config{HandshakeTimeout: handshakeTimeout, StallTimeout: stallTimeout, CloseTimeout: closeTimeout}
}

func randomConfig(d rng, port uint16) conn.Config {
	cfg := baseConfig()
	cfg.MaxBacklog = oneOf(d, 0, 0, 1, 5000, 40_000)
	cfg.MaxRetained = oneOf(d, 0, 1, 5000)
	cfg.MaxWindow = oneOf(d, 0, 0, 1, 2, 16)
	cfg.PrivateQueue = d.oneIn(4)
	cfg.ReadThreshold = oneOf(d, 0, -1, 1500, 6000)
	cfg.ReadDepth = oneOf(d, 0, 0, 0, 1, -1)
	cfg.HeartbeatTimeout = oneOf(d, 0, 0, -1, 3*time.Second)
	cfg.ACKTimeout = oneOf(d, 0, 0, 10*time.Millisecond)
	if port == rawPort {
		cfg.Raw = &conn.RawConfig{ReceiveSize: rawSize, ReceiveDepth: oneOf(d, 2, 16)}
	}
	return cfg
}

func describe(cfg conn.Config) string {
	return fmt.Sprintf("backlog %d, retained %d, window %d, private %t, threshold %d, depth %d, heartbeat %v",
		cfg.MaxBacklog, cfg.MaxRetained, cfg.MaxWindow, cfg.PrivateQueue, cfg.ReadThreshold, cfg.ReadDepth, cfg.HeartbeatTimeout)
}

type listener struct {
	// Listener is nil until it listens.
	*conn.Listener
	process *process
	addr    netip.AddrPort
	// limited means that it may be full.
	limited, starting, closed bool
}

func (l *listener) listening() bool { return l.Listener != nil && !l.closed && !l.process.closed }

func (w *world) listen(d rng, p *process, addr netip.AddrPort, cfg conn.Config) *listener {
	l := &listener{process: p, addr: addr, limited: cfg.MaxConns > 0}
	w.observe(d, &cfg, 1)
	called, expectIf := w.expectOnce("the callback of ListenFunc")
	err := conn.ListenFunc(p.Reactor, addr.String(), cfg, func(ln *conn.Listener, err error) {
		called()
		w.note("%s listens on %v: %v", p.name, addr, err)
		l.Listener, l.starting = ln, false
	})
	w.note("%s asks for %v with %s, %d connections, %d reactors: %v", p.name, addr, describe(cfg), cfg.MaxConns, len(cfg.Spread), err)
	l.starting = err == nil
	expectIf(l.starting)
	w.listeners = append(w.listeners, l)
	return l
}

func (w *world) listenAtRandom(d rng, p *process) {
	ip, port := oneOf(d, p.machine.devices...).addr, oneOf[uint16](d, 1, 1, 1, 2, 2, 2, rawPort)
	if d.oneIn(3) {
		ip = netip.IPv4Unspecified()
	}
	cfg := randomConfig(d, port)
	cfg.MaxConns, cfg.MaxHandshakes = oneOf(d, 0, 0, 0, 2), oneOf(d, 0, 0, 1)
	if d.oneIn(3) {
		cfg.OnRequest = func(r *conn.Request) {
			w.requests = append(w.requests, r)
			if w.ending || !w.chance.oneIn(3) {
				w.answer(w.chance, len(w.requests)-1)
			}
			w.actInCallback()
		}
	}
	if d.oneIn(3) {
		for _, other := range w.processes {
			if other.machine == p.machine {
				cfg.Spread = append(cfg.Spread, other.Reactor)
			}
		}
	}
	w.listen(d, p, netip.AddrPortFrom(ip, port), cfg)
}

func (w *world) answer(d rng, i int) {
	r := w.requests[i]
	w.requests = slices.Delete(w.requests, i, i+1)
	switch {
	case w.ending || !d.oneIn(3):
		w.note("%v is accepted: %v", r.RemoteAddr(), r.Accept(nil))
	case d.oneIn(3):
		w.note("%v is rejected: %v", r.RemoteAddr(), r.Reject("no"))
	default:
		w.note("%v is rejected for now: %v", r.RemoteAddr(), r.RejectForNow("not now"))
	}
}

func (w *world) shutDown(l *listener, limit time.Duration) {
	w.note("the listener on %v shuts down within %v", l.addr, limit)
	l.closed = true
	called, expectIf := w.expectOnce("the callback of ShutdownFunc")
	expectIf(true)
	if limit <= closeTimeout {
		// Connections that outlast the limit are aborted.
		w.fault()
	}
	l.ShutdownFunc(limit, func(err error) {
		called()
		w.note("the listener on %v has shut down: %v", l.addr, err)
	})
}

type dial struct {
	*conn.Conn
	name    string
	process *process
	target  netip.AddrPort
	cancel  context.CancelFunc
	// failure is what OnDialError was told.
	failure *conn.DialError
	// rawRivals are the other addresses of a raw dial, which any refusal ends.
	rawRivals []netip.AddrPort
}

func (d *dial) session() *session {
	s, _ := d.Value().(*session)
	return s
}

func (w *world) dial(d rng, p *process, target netip.AddrPort, cfg conn.Config, otherAddrs ...netip.Addr) *dial {
	ctx, cancel := context.WithCancel(context.Background())
	this := &dial{name: fmt.Sprint("dial", len(w.dials)), process: p, target: target, cancel: cancel}
	w.observe(d, &cfg, 0)
	cfg.OnDialError = func(_ *conn.Conn, err *conn.DialError) {
		w.note("%s fails: %v", this.name, err)
		s := this.session()
		w.require(this.failure == nil && (s == nil || s.closed), "%s: OnDialError ran twice, or while it was open", this.name)
		w.require(!errors.Is(err, conn.ErrProtocol), "%s blames its peer: %v", this.name, err)
		this.failure = err
		w.actInCallback()
	}
	list := target.String()
	for _, addr := range otherAddrs {
		other := netip.AddrPortFrom(addr, target.Port())
		list = oneOf(d, list+","+other.String(), other.String()+","+list)
		if cfg.Raw != nil {
			this.rawRivals = append(this.rawRivals, other)
		}
	}
	var err error
	this.Conn, err = conn.Start(ctx, p.Reactor, list, cfg)
	w.note("%s of %s to %v with %s, reconnect %t, no retry %t: %v", this.name, p.name, list, describe(cfg), cfg.Reconnect, cfg.NoRetry, err)
	if err != nil {
		cancel()
		w.require(p.closed, "%s did not start: %v", this.name, err)
		return nil
	}
	w.dials = append(w.dials, this)
	return this
}

func (w *world) dialAtRandom(d rng, p *process) {
	target := netip.AddrPortFrom(oneOf(d, oneOf(d, w.machines...).devices...).addr, 1)
	if !d.oneIn(8) {
		withOne(d, w.listeners, func(l *listener) bool { return !l.closed }, func(l *listener) {
			target = l.addr
			if l.addr.Addr().IsUnspecified() {
				target = netip.AddrPortFrom(oneOf(d, l.process.machine.devices...).addr, l.addr.Port())
			}
		})
	}
	cfg := randomConfig(d, target.Port())
	cfg.Reconnect = d.oneIn(2)
	cfg.NoRetry = !cfg.Reconnect && d.oneIn(3)
	if d.oneIn(3) {
		cfg.Backoff = retries(oneOf(d, 0, time.Millisecond, 300*time.Millisecond), oneOf[uint64](d, 0, 1, 4))
		// Without this a connection that keeps failing would dial without a pause.
		cfg.HealthyAfter = time.Hour
	}
	var otherAddrs []netip.Addr
	for range oneOf(d, 0, 0, 1, 3) {
		otherAddrs = append(otherAddrs, oneOf(d, oneOf(d, w.machines...).devices...).addr)
	}
	w.dial(d, p, target, cfg, otherAddrs...)
}

func retries(delay time.Duration, count uint64) func() backoff.BackOff {
	return func() backoff.BackOff { return backoff.WithMaxRetries(backoff.NewConstantBackOff(delay), count) }
}

// stop ends a dial by one of the three ways, in whatever state it is.
func (w *world) stop(d rng, this *dial) {
	s := this.session()
	way := d.IntN(3)
	switch {
	case way == 0:
		w.note("%s is cancelled", this.name)
		this.cancel()
	case s != nil && !s.closed && way == 1:
		w.close(s)
	case s != nil && !s.closed:
		w.abort(s)
	case way == 1:
		w.note("%s calls Close", this.name)
		_ = this.Close()
	default:
		w.note("%s calls Abort", this.name)
		this.Abort()
	}
}
