package connect

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// resolutionDelay is how long a name's IPv4 addresses wait for its IPv6 ones
// (RFC 8305, section 3).
const resolutionDelay = 50 * time.Millisecond

// names is a race's lookups.
type names struct {
	all []*name
	// pending counts the names that may still give addresses.
	pending int
}

// name is the two queries for one host. Either's answer is used without the other.
type name struct {
	race     *race
	target   address.Target
	withdraw [2]func()
	// unanswered counts the queries, and held is what has not been passed on.
	unanswered      int
	held            []netip.AddrPort
	found           bool
	err             error
	delay, deadline verbs.Timer
}

func (r *race) lookUpTargets() {
	d := r.dialer
	for _, target := range d.targets {
		if target.IP.IsValid() {
			r.add(netip.AddrPortFrom(target.IP, target.Port), target.IP.WithZone("").String())
			continue
		}
		n := &name{race: r, target: target, unanswered: 2}
		r.all, r.pending = append(r.all, n), r.pending+1
		n.delay, n.deadline = d.network.loop.NewTimer(n.passOn), d.network.loop.NewTimer(n.expire)
		if d.ticket != nil {
			n.delay.Reset(AttemptDelay)
		}
		n.deadline.Reset(d.cfg.HandshakeTimeout)
		for i, family := range [...]string{"ip6", "ip4"} {
			n.withdraw[i] = d.network.lookUp(query{d.cfg.Resolver, family, target.Host}, n.answered)
		}
	}
}

func (n *name) answered(addrs []netip.Addr, err error) {
	n.unanswered--
	n.found = n.found || len(addrs) > 0
	if weight(err) > weight(n.err) {
		n.err = err
	}
	var answer []netip.AddrPort
	for _, addr := range addrs {
		answer = append(answer, netip.AddrPortFrom(addr, n.target.Port))
	}
	n.held = alternate(answer, n.held)
	switch {
	case n.unanswered == 0:
		n.finish(fsm.Fail, n.err)
	case len(addrs) > 0 && addrs[0].Is4():
		n.delay.Reset(resolutionDelay)
	case len(addrs) > 0:
		n.passOn()
	}
}

// weight orders the errors of a name's two queries by how much they say.
func weight(err error) int {
	dns, ok := errors.AsType[*net.DNSError](err)
	switch {
	case err == nil:
		return 0
	case !ok:
		return 1
	case dns.IsNotFound:
		return 2
	}
	return 3
}

// alternate merges two lists of one family each, IPv6 first (RFC 8305, section 4).
func alternate(a, b []netip.AddrPort) (all []netip.AddrPort) {
	if len(a) > 0 && a[0].Addr().Is4() {
		a, b = b, a
	}
	for i := range max(len(a), len(b)) {
		all = append(all, a[min(i, len(a)):min(i+1, len(a))]...)
		all = append(all, b[min(i, len(b)):min(i+1, len(b))]...)
	}
	return all
}

// passOn gives the race what has been found. A connection that resumes does not depend on
// the resolver: where that is late or fails, it goes where the name has led it before.
func (n *name) passOn() {
	if !n.found {
		n.held = n.race.dialer.formerAddrs(n.target)
	}
	for _, addr := range n.held {
		n.race.add(addr, n.target.Host)
	}
	n.held = nil
	n.race.advance()
}

func (n *name) expire() {
	n.finish(fsm.Timeout, fmt.Errorf("%w after %v: the lookup of %s has had no answer", cause.ErrHandshakeTimeout, n.race.dialer.cfg.HandshakeTimeout, n.target.Host))
}

func (n *name) finish(event fsm.Event, err error) {
	r := n.race
	n.stop()
	r.pending--
	if !n.found {
		r.failures = append(r.failures, failure{event: event, err: err, state: fsm.ResolvingAddr})
	}
	n.passOn()
}

func (n *name) stop() {
	n.delay.Stop()
	n.deadline.Stop()
	for i, withdraw := range n.withdraw {
		n.withdraw[i] = nil
		if withdraw != nil {
			withdraw()
		}
	}
}

func (ns *names) stopLookups() {
	for _, n := range ns.all {
		n.stop()
	}
}
