package connect

import (
	"net/netip"
	"slices"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/device"
)

// keptEndpoints bounds what a connection remembers of its links.
const keptEndpoints = 32

// ticket is the dialler's right to resume a connection.
type ticket struct {
	id     wire.ConnectionID
	tokens Tokens
	epoch  uint32
	// lived holds where the connection has had links, the latest last.
	lived []peerAddress
}

type peerAddress struct {
	remote   netip.AddrPort
	provider *device.Provider
	host     string
}

func (t *ticket) use(l *Link) {
	at := peerAddress{l.target, l.provider, l.Host}
	t.lived = slices.DeleteFunc(t.lived, func(e peerAddress) bool { return e == at })
	t.lived = append(t.lived[max(0, len(t.lived)+1-keptEndpoints):], at)
}

// purpose is what a dial with a ticket is for.
type purpose uint8

const (
	// toResume wants a link on any provider, and toProbe one on the preferred one.
	toResume purpose = iota + 1
	toProbe
	// toAbort tells the listener that the connection has ended.
	toAbort
)

// verdict is what a round has learnt of the connection, where it has lived.
type verdict uint8

const (
	forgotten verdict = iota + 1
	closedCleanly
)

// resuming is a dial's use of a ticket.
type resuming struct {
	ticket  *ticket
	purpose purpose
	verdict verdict
}

// nextHello returns what the next attempt presents, if anything.
func (r *resuming) nextHello() *wire.Ticket {
	t, epoch := r.ticket, uint32(wire.AbortEpoch)
	if t == nil {
		return nil
	}
	if r.purpose != toAbort {
		t.epoch++
		epoch = t.epoch
	}
	return &wire.Ticket{ID: t.id, Token: t.tokens(epoch), Epoch: epoch}
}

// judge reports whether an attempt's failure settles the round. A name may have other
// servers behind it, whose refusals say nothing, and a closed port may be a proxy's.
func (r *resuming) judge(f failure) (settled bool) {
	t := r.ticket
	switch {
	case f.refusal == nil:
	case f.refusal.Cause == wire.Closed && t.tokens(wire.ClosedEpoch).Equal([]byte(f.refusal.Reason)):
		r.verdict = closedCleanly
	case f.refusal.Final && slices.ContainsFunc(t.lived, func(e peerAddress) bool { return e.remote == f.remote }):
		r.verdict = forgotten
	}
	return r.verdict != 0
}

// broken returns the address that has just failed, which is not worth trying first.
func (r *resuming) broken() netip.AddrPort {
	if r.purpose != toResume && r.purpose != toAbort {
		return netip.AddrPort{}
	}
	return r.ticket.latest().remote
}

func (t *ticket) latest() peerAddress { return t.lived[len(t.lived)-1] }

// formerAddrs returns where a name has led the connection before, the latest first.
func (r *resuming) formerAddrs(target address.Target) (all []netip.AddrPort) {
	if r.ticket == nil {
		return nil
	}
	for _, e := range slices.Backward(r.ticket.lived) {
		if e.host == target.Host && e.remote.Port() == target.Port {
			all = append(all, e.remote)
		}
	}
	return all
}
