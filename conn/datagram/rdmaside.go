package datagram

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// On a reactor with two providers the application's endpoint runs on the fallback. If
// a device with datagrams has its address, a second endpoint, its RDMA side, takes the same port by RDMA, and has
// the groups too. If only the fallback's port is in use, the endpoint itself runs by RDMA.

// portTries is how many free ports are tried, to find one that is so on both providers.
const portTries = 16

func (e *Endpoint) provider() *device.Provider {
	all := e.host.Hub().Providers()
	if e.byRDMA {
		return all[0]
	}
	return all[len(all)-1]
}

// openRDMASide calls then once the endpoint has its RDMA side, or cannot have one.
func (e *Endpoint) openRDMASide(l *link, then func()) {
	if e.opened || e.provider().Index == 0 {
		then()
		return
	}
	cfg := e.cfg
	cfg.OnWritable = func(*Endpoint) { e.callOnWritable() }
	cfg.OnMessage = func(_ *Endpoint, m Message) {
		m.from.onRDMASide = true
		if e.cfg.OnMessage != nil && e.opened && !e.closing.Load() {
			e.cfg.OnMessage(e, m)
		}
	}
	if e.cfg.OnMembership != nil {
		cfg.OnMembership = func(_ *Endpoint, m Membership) { e.cfg.OnMembership(e, m) }
	}
	cfg.OnClose = func(_ *Endpoint, err error) {
		if errors.Is(err, ErrPanic) {
			e.callbackFailed(err)
		}
		e.linkGone()
	}
	// The endpoint's own deadline must not end it over a device that is stuck.
	e.timer.Stop()
	e.links++
	target := address.Target{Host: l.addr.Addr().String(), IP: l.addr.Addr(), Port: l.addr.Port()}
	rdmaSide := newEndpoint(e.host, target, cfg, func(rdmaSide *Endpoint, err error) {
		e.noRDMASide = errors.Unwrap(err)
		if err != nil {
			defer e.linkGone()
		} else {
			e.rdmaSide.Store(rdmaSide)
			if e.closing.Load() {
				_ = rdmaSide.Close()
			}
		}
		taken := errors.Is(err, syscall.EADDRINUSE)
		switch {
		case e.closing.Load():
		case !taken:
			then()
		case e.target.Port != 0 || e.portsTried == portTries:
			e.abort(e.noRDMASide)
		default:
			e.portsTried, e.link = e.portsTried+1, nil
			l.tearDown()
			e.timer.Reset(e.cfg.Timeout)
			e.bindAny([]netip.Addr{l.addr.Addr()})
		}
	})
	rdmaSide.byRDMA = true
	e.host.loop.Schedule(loop.Poll, rdmaSide.start)
}

// withoutFallback tries RDMA alone for an address whose UDP port is in use, and reports
// whether it has the port there.
func (e *Endpoint) withoutFallback(addr netip.AddrPort, inUse error) bool {
	if e.provider().Index == 0 {
		return false
	}
	e.byRDMA = true
	if e.bind(addr) != nil {
		return false
	}
	e.host.loop.Logger().Warn("datagram endpoint takes only RDMA peers, because its UDP port is in use", "addr", addr, "error", inUse)
	return true
}

// forGroups returns the endpoint that has the groups.
func (e *Endpoint) forGroups() *Endpoint { return e.via(Peer{onRDMASide: true}) }

// via returns the endpoint that reaches a peer.
func (e *Endpoint) via(to Peer) *Endpoint {
	rdmaSide := e.rdmaSide.Load()
	if rdmaSide != nil && (to.onRDMASide || to.isGroup()) {
		return rdmaSide
	}
	return e
}

// resolveRace asks for a peer by RDMA, and on the fallback once that has failed or has
// had its head start.
type resolveRace struct {
	// own is on the fallback. It reports the result, whichever side had it.
	own, rdmaSide *resolution
	headStart     verbs.Timer
	// why is what is known against RDMA, and ownFailure what the fallback has found.
	why, ownFailure error
	ownStarted      bool
}

// startRace starts a resolution of an endpoint that has, or could have had, an RDMA side.
func (r *resolution) startRace() {
	e, network := r.endpoint, connect.NetworkOf(r.endpoint.host.Engine)
	race := &resolveRace{own: r, why: e.noRDMASide}
	r.race, race.headStart = race, e.host.loop.NewTimer(race.startOwn)
	rdmaSide := e.rdmaSide.Load()
	if rdmaSide != nil {
		race.rdmaSide, race.why = rdmaSide.resolve(r.target.String(), race.rdmaFinished)
	}
	if race.rdmaSide == nil || network.SlowLately(r.target.String(), e.cfg.Resolver) {
		race.startOwn()
	} else {
		race.headStart.Reset(connect.AttemptDelay)
	}
}

func (race *resolveRace) startOwn() {
	if !race.ownStarted && !race.own.finished {
		race.ownStarted = true
		race.own.lookUp()
	}
}

func (race *resolveRace) rdmaFinished(peer Peer, err error) {
	race.rdmaSide, race.why = nil, err
	switch {
	case err == nil:
		peer.onRDMASide = true
		race.own.finish(peer, nil)
	case race.ownFailure != nil:
		race.own.finish(Peer{}, fmt.Errorf("%w; by RDMA: %s", race.ownFailure, err.Error()))
	default:
		race.startOwn()
	}
}

// end stops the query by RDMA, and tells of a fallback.
func (race *resolveRace) end(peer Peer, err error) {
	race.headStart.Stop()
	e := race.own.endpoint
	if err == nil && !peer.onRDMASide {
		connect.NetworkOf(e.host.Engine).NoteFallback(race.own.target.String(), e.cfg.Resolver, race.why)
	}
	if race.rdmaSide != nil {
		race.rdmaSide.finish(Peer{}, ErrClosed)
	}
}
