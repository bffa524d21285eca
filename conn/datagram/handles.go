package datagram

import (
	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// maxCreations is how many workers one link takes for address handles. On RoCE
// each can wait a second for a neighbour that does not answer.
const maxCreations = 16

// handles is a link's cache of address handles.
type handles struct {
	link  *link
	cache *simplelru.LRU[verbs.Peer, *handle]
	// wanted waits for one of the creations under way to end.
	wanted    fifo.Queue[*handle]
	creations int
	starting  bool
	onIdle    func()
}

// handle is the address handle of one destination. It outlives its place in the cache for as
// long as a datagram needs it.
type handle struct {
	endpoint *Endpoint
	peer     verbs.Peer
	address  verbs.Address
	// users counts the cache, the creation and each datagram.
	users int
	// waiting holds the datagrams that need the address. They delay no others.
	waiting          []*outgoing
	creating, failed bool
}

func (hs *handles) init(l *link) {
	hs.link = l
	// The size is positive, so there is no error.
	hs.cache, _ = simplelru.NewLRU(l.endpoint.cfg.MaxHandles, func(_ verbs.Peer, h *handle) { h.release() })
}

func (h *handle) release() {
	h.users--
	if h.users > 0 || h.address == nil {
		return
	}
	h.endpoint.counts.handles.Add(-1)
	err := h.address.Close()
	if err != nil {
		h.endpoint.host.loop.Logger().Warn("close an address handle", "error", err)
	}
}

// route gives a datagram its handle.
func (hs *handles) route(o *outgoing) {
	e := hs.link.endpoint
	h, ok := hs.cache.Get(o.to)
	if !ok {
		h = &handle{endpoint: e, peer: o.to, users: 1}
		hs.cache.Add(o.to, h)
	}
	o.handle = h
	h.users++
	switch {
	case h.address != nil:
		hs.link.outbox.ready.Push(o)
		return
	case h.failed && (h.creating || hs.wanted.Len() > 0):
		// A peer that is known to be gone must not fill the backlog.
		e.drop(o)
		return
	}
	h.waiting = append(h.waiting, o)
	if !h.creating {
		h.creating = true
		h.users++
		hs.wanted.Push(h)
		hs.startCreations()
	}
}

func (hs *handles) startCreations() {
	if hs.starting {
		return
	}
	hs.starting = true
	for hs.wanted.Len() > 0 && hs.creations < maxCreations {
		h := hs.wanted.Pop()
		hs.creations++
		hs.link.qp.CreateAddress(h.peer, func(address verbs.Address, err error) { hs.created(h, address, err) })
	}
	hs.starting = false
}

func (hs *handles) created(h *handle, address verbs.Address, err error) {
	e := h.endpoint
	hs.creations--
	h.failed = err != nil
	if h.failed {
		e.host.loop.Logger().Debug("cannot reach a datagram's peer", "peer", Peer{route: h.peer}, "error", err)
	} else {
		h.address = address
		e.counts.handles.Add(1)
	}
	hs.releaseWaiting(h)
	hs.startCreations()
	e.flushSoon()
	if hs.onIdle != nil && hs.creations == 0 {
		hs.onIdle()
	}
}

func (hs *handles) releaseWaiting(h *handle) {
	for _, o := range h.waiting {
		if h.address == nil || hs.link.ended {
			h.endpoint.drop(o)
		} else {
			hs.link.outbox.ready.Push(o)
		}
	}
	h.waiting, h.creating = nil, false
	h.release()
}

// close empties the cache, and calls done when no worker uses the PD any more.
func (hs *handles) close(done func()) {
	for hs.wanted.Len() > 0 {
		hs.releaseWaiting(hs.wanted.Pop())
	}
	for range min(hs.cache.Len(), stepSize) {
		hs.cache.RemoveOldest()
	}
	switch {
	case hs.cache.Len() > 0:
		hs.link.endpoint.host.loop.Schedule(loop.Poll, func() { hs.close(done) })
	case hs.creations > 0:
		hs.onIdle = done
	default:
		done()
	}
}
