package transfer

import (
	"container/list"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn"
)

const (
	// maxWindows leaves half of a connection's windows for those that are being revoked,
	// and for its large messages.
	maxWindows = 512
	// maxPreparing is how many regions a connection gets ready ahead of their batches.
	maxPreparing = 256
	// messageRate is about the bytes a second that a core copies through messages.
	messageRate = 1e9
)

// route is a binding as one connection reaches it.
type route struct {
	binding  *binding
	answered bool
	// rights is zero until the Grant, and after a refusal, whose cause is err.
	rights uint8
	err    error
	// lent is its place in connection.lent, from a Lend to its Return. lending means that
	// the answer has not come.
	lent    *list.Element
	lending bool
	// keys is empty while the bytes travel as messages.
	keys      []conn.Descriptor
	loadFirst bool
	// used means that a slice has taken it since it last had keys.
	used     bool
	inFlight int
	// waiting holds each *Transfer that waits for the Grant or the keys.
	waiting list.List
}

func (k *connection) open(b *binding) {
	k.routes[b.handle] = &route{binding: b}
	k.opening++
	k.send(message{kind: kindOpen, id: b.handle, ref: b.ticket, body: []byte(b.remote.name)})
}

// answered handles a Grant or a Refuse.
func (k *connection) answered(m message) error {
	way := k.routes[m.id]
	if way == nil {
		// The region has been closed meanwhile.
		return nil
	}
	b := way.binding
	if way.answered || (m.kind == kindGrant && b.granted() && (m.ref != b.ticket || m.size != b.size)) {
		return violation("a second answer to an Open, or a Grant of another region")
	}
	way.answered = true
	k.opening--
	k.resume(way)
	if m.kind == kindRefuse {
		way.err = statusError(m)
		if !b.granted() || errors.Is(way.err, ErrWithdrawn) || errors.Is(way.err, ErrReplaced) {
			b.end(way.err)
		}
		return nil
	}
	way.rights = m.code
	if !b.granted() {
		b.grant(m)
	}
	return nil
}

// outdated handles a Replaced or a Withdrawn.
func (k *connection) outdated(m message) {
	way := k.routes[m.id]
	switch {
	case way == nil || way.binding.ended || !way.answered:
	case m.kind == kindWithdrawn:
		way.binding.end(statusError(m))
	default:
		way.binding.supersede()
		way.binding.endIfUnused()
	}
}

// mayServe reports whether the connection can carry a transfer, now or once it has asked.
func (k *connection) mayServe(t *Transfer) bool {
	way := k.routes[t.binding.handle]
	return k.takes(t) && (way == nil || !way.answered || way.rights&t.right() != 0)
}

// readiness is how far a connection is from starting a transfer's next slice.
type readiness uint8

const (
	ready readiness = iota
	// unserved means that it never will.
	unserved
	// unanswered means that the route waits for the server, and cold that slices wait for a disk.
	unanswered
	cold
	// overloaded means that the connection must have some answers before it asks for more.
	overloaded
)

// prepare asks for what a transfer needs on this connection: the region, and then its keys.
func (k *connection) prepare(t *Transfer) readiness {
	way := k.routes[t.binding.handle]
	switch {
	case !k.mayServe(t):
		return unserved
	case way == nil && k.opening >= maxOpening+maxPreparing:
		return overloaded
	case way == nil:
		k.open(t.binding)
		return unanswered
	case !way.answered || way.lending:
		return unanswered
	case k.wantsKeys(t, way) && k.lending >= maxPreparing:
		return overloaded
	case k.wantsKeys(t, way) && k.makeRoom(keysFor(t.binding.size)):
		k.lend(way)
		return unanswered
	case (way.loadFirst || k.loadsLocally(t)) && !k.mayLoad():
		return cold
	}
	return ready
}

// wantsKeys spares a small region that is used once the round trip for its key.
func (k *connection) wantsKeys(t *Transfer, way *route) bool {
	return way.lent == nil && way.rights&mayLend != 0 && !k.mustCopy(t) && (way.used || way.binding.size > smallRegion)
}

func (k *connection) mustCopy(t *Transfer) bool {
	return t.copyOn&(1<<k.index) != 0 || (!t.write && (k.info.ReadDepth == 0 || k.readsTooSlowly(t)))
}

// readsTooSlowly reports whether messages would beat RDMA Reads, of which only so many
// fit in a round trip however small they are. The other batches are taken to be like this one.
func (k *connection) readsTooSlowly(t *Transfer) bool {
	perTrip := float64(k.info.ReadDepth) * float64(t.total) / float64(t.ranges)
	return float64(k.client.unmoved) > perTrip && perTrip < messageRate*k.quota.roundTrip().Seconds()
}

// makeRoom returns the keys of idle regions, from the one that was used longest ago,
// until the server has windows to spare.
func (k *connection) makeRoom(windows int) bool {
	fits := func() bool { return k.windows == 0 || k.windows+windows <= maxWindows }
	for at := k.lent.Front(); at != nil && !fits(); {
		way := at.Value.(*route)
		at = at.Next()
		if !way.lending && way.inFlight == 0 && len(way.binding.transfers) == 0 {
			k.forgetKeys(way)
			k.send(message{kind: kindReturn, id: way.binding.handle})
		}
	}
	return fits()
}

func (k *connection) lend(way *route) {
	way.lent, way.lending = k.lent.PushBack(way), true
	k.windows += keysFor(way.binding.size)
	k.lending++
	k.send(message{kind: kindLend, id: way.binding.handle})
}

func (k *connection) gotKeys(m message) (err error) {
	way := k.routes[m.id]
	if way == nil {
		return nil
	}
	if !way.lending {
		return violation("keys that were not asked for")
	}
	way.lending = false
	k.lending--
	k.resume(way)
	way.keys, err = m.keys(way.binding.size)
	way.loadFirst = len(way.keys) > 0 && m.code&loadFirst != 0
	return err
}

func (k *connection) forgetKeys(way *route) {
	if way.lending {
		k.lending--
	}
	if way.lent != nil {
		k.lent.Remove(way.lent)
		k.windows -= keysFor(way.binding.size)
	}
	way.lent, way.lending, way.keys, way.loadFirst, way.used = nil, false, nil, false, false
}

// closeIfUnused lets the server take back a region that has ended, once no slice needs it.
func (k *connection) closeIfUnused(way *route) {
	if way == nil || !way.binding.ended || way.inFlight > 0 {
		return
	}
	if !way.answered {
		k.opening--
	}
	k.forgetKeys(way)
	delete(k.routes, way.binding.handle)
	if k.up {
		k.send(message{kind: kindClose, id: way.binding.handle})
	}
}
