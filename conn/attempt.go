package conn

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/retry"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// sourceError is a Config.Source that cannot be used.
type sourceError struct{ error }

func (e sourceError) Unwrap() error { return e.error }

// resolveAddr is the action of ResolvingAddr. Each attempt has a fresh ID, and
// each round of them looks the name up again.
func (d *dialer) resolveAddr() {
	c := d.conn
	l := newLink(c)
	switch stop := c.stopped(); {
	case stop != nil:
		c.fire(fsm.Cancel, stop)
	case len(d.untried) > 0:
		d.useFirst(d.untried, nil)
	case d.target.IP.IsValid():
		d.useFirst([]netip.Addr{d.target.IP}, nil)
	default:
		l.cancelWait = c.home.lookUp(c.cfg.Resolver, d.target.Host, c.cfg.HandshakeTimeout, d.useFirst)
	}
}

func (d *dialer) useFirst(addrs []netip.Addr, err error) {
	c, l := d.conn, d.conn.link
	if !c.current.In(fsm.ResolvingAddr) {
		return
	}
	if err != nil {
		c.fail(err)
		return
	}
	d.remote, d.untried = netip.AddrPortFrom(addrs[0], d.target.Port), addrs[1:]
	var source netip.Addr
	pick := func() { source, err = d.source.For(addrs[0]) }
	proceed := func() {
		switch {
		case c.link != l || !c.current.In(fsm.ResolvingAddr):
		case err != nil:
			c.fail(sourceError{err})
		default:
			d.resolveFrom(source)
		}
	}
	if d.source.Interface != "" {
		c.home.loop.Offload(verbs.LaneLookup, pick, proceed)
		return
	}
	pick()
	proceed()
}

func (d *dialer) resolveFrom(source netip.Addr) {
	c, l := d.conn, d.conn.link
	var err error
	if l.id, err = c.home.Hub().NewID(verbs.Reliable, l); err == nil {
		err = l.id.SetOptions(c.cfg.idOptions())
	}
	if err != nil {
		c.fail(err)
		return
	}
	d.resolve(func() error { return l.id.ResolveAddr(source, d.remote) })
}

// resolveRoute is the action of ResolvingRoute.
func (d *dialer) resolveRoute() { d.resolve(d.conn.link.id.ResolveRoute) }

// resolve runs a step of resolution, and again after each failure that may pass.
func (d *dialer) resolve(step func() error) {
	c, l, state := d.conn, d.conn.link, d.conn.current.State()
	l.stopWaiting()
	l.resolveErr = nil
	attempt := func() {
		if !c.current.In(state) {
			return
		}
		if err := step(); err != nil {
			l.resolveFailed(err)
		}
	}
	var again func()
	l.resolveFailed = func(err error) {
		if errors.Is(err, syscall.ENODEV) {
			err = fmt.Errorf("no RDMA device reaches %v: %w", d.remote.Addr(), err)
		}
		if d.permanent(err) || len(d.untried) > 0 {
			c.fail(err)
			return
		}
		if l.resolveErr = err; again == nil {
			delays, timer := retry.Resolution(), c.home.loop.NewTimer(attempt)
			again, l.cancelWait = func() { timer.Reset(delays.NextBackOff()) }, timer.Stop
		}
		d.report(state, l.deviceName(), err)
		again()
	}
	attempt()
}

// connect is the action of Connecting.
func (d *dialer) connect() {
	c, l := d.conn, d.conn.link
	l.stopWaiting()
	l.resolveErr, l.resolveFailed = nil, nil
	if d.route != nil && l.path.Device != nil {
		info := l.path.Device.Info()
		*d.route = Route{info.Name, info.Transport, l.path.Port, l.path.Local.Addr(), d.remote, l.path.MTU}
		d.cancel(errRouteFound)
		return
	}
	l.prepare(func() error {
		params := l.params(c.cfg.ReadDepth, c.cfg.ReadDepth)
		params.PrivateData = l.offer(c.cfg.PrivateData)
		return l.id.Connect(params)
	})
}

// rejection decodes EventRejected on a dial.
func (d *dialer) rejection(ev verbs.Event) error {
	if ev.Status != verbs.RejectByPeer && ev.Status != -int(syscall.ECONNRESET) && len(ev.PrivateData) == 0 {
		return ev.Err()
	}
	if d.conn.cfg.Raw != nil && (ev.Status == verbs.RejectByPeer || ev.Status == -int(syscall.ECONNRESET)) {
		return &RejectedError{Reason: string(ev.PrivateData)}
	}
	// The kernel rejects in the peer's name too, for a listener that is going away.
	refusal, err := wire.ParseRefusal(ev.PrivateData)
	if err != nil {
		return ev.Err()
	}
	return &RejectedError{Reason: refusal.Reason, Final: refusal.Final, cause: refusal.Cause}
}
