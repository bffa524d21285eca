package connect

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// ResolveAddr is the action of ResolvingAddr, on a new link. Each round of attempts
// looks the name up again.
func (d *Dialer) ResolveAddr(l *Link) {
	d.link, l.dialled = l, true
	switch stop := d.owner.Stopped(); {
	case stop != nil:
		d.owner.Fire(fsm.Cancel, stop)
	case len(d.untried) > 0:
		d.useFirst(d.untried, nil)
	case d.target.IP.IsValid():
		d.useFirst([]netip.Addr{d.target.IP}, nil)
	default:
		l.cancelWait = d.network.lookUp(d.cfg.Resolver, d.target.Host, d.cfg.HandshakeTimeout, d.useFirst)
	}
}

func (d *Dialer) useFirst(addrs []netip.Addr, err error) {
	l := d.link
	if !l.in(fsm.ResolvingAddr) {
		return
	}
	if err != nil {
		l.fail(err)
		return
	}
	d.Remote, d.untried = netip.AddrPortFrom(addrs[0], d.target.Port), addrs[1:]
	var source netip.Addr
	pick := func() { source, err = d.source.For(addrs[0]) }
	proceed := func() {
		switch {
		case !l.in(fsm.ResolvingAddr):
		case err != nil:
			l.fail(SourceError{err})
		default:
			d.resolveFrom(source)
		}
	}
	if d.source.Interface != "" {
		d.network.loop.Offload(verbs.LaneLookup, pick, proceed)
		return
	}
	pick()
	proceed()
}

func (d *Dialer) resolveFrom(source netip.Addr) {
	l := d.link
	var err error
	if l.id, err = d.network.engine.Hub().NewID(verbs.Reliable, l); err == nil {
		err = l.id.SetOptions(d.cfg.Options)
	}
	if err != nil {
		l.fail(err)
		return
	}
	d.resolve(func() error { return l.id.ResolveAddr(source, d.Remote) })
}

// ResolveRoute is the action of ResolvingRoute.
func (d *Dialer) ResolveRoute() { d.resolve(d.link.id.ResolveRoute) }

// resolve runs a step of resolution, and again after each failure that may pass.
func (d *Dialer) resolve(step func() error) {
	l, state := d.link, d.owner.State()
	l.stopWaiting()
	l.resolveErr = nil
	attempt := func() {
		if !l.in(state) {
			return
		}
		if err := step(); err != nil {
			l.resolveFailed(err)
		}
	}
	var again func()
	l.resolveFailed = func(err error) {
		if errors.Is(err, syscall.ENODEV) {
			err = fmt.Errorf("no RDMA device reaches %v: %w", d.Remote.Addr(), err)
		}
		if !d.mayPass(err) || len(d.untried) > 0 {
			l.fail(err)
			return
		}
		if l.resolveErr = err; again == nil {
			delays, timer := ResolutionDelays(), d.network.loop.NewTimer(attempt)
			again, l.cancelWait = func() { timer.Reset(delays.NextBackOff()) }, timer.Stop
		}
		d.report(state, l.DeviceName(), err)
		again()
	}
	attempt()
}

// Connect is the action of Connecting.
func (d *Dialer) Connect() {
	l := d.link
	l.stopWaiting()
	l.resolveErr, l.resolveFailed = nil, nil
	l.prepare(func() error {
		params := l.params(d.cfg.ReadDepth, d.cfg.ReadDepth)
		params.PrivateData = l.offer(d.cfg.PrivateData)
		return l.id.Connect(params)
	})
}
