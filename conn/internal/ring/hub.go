// Package ring is the shared memory between two reactors of one host: a pair of rings for
// each busy connection, and one doorbell and one Unix socket for them all. docs/protocol.md
// has the formats. Everything here is for the loop alone, unless a comment says otherwise.
package ring

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// Limits of one reactor.
const (
	maxPairs    = 16 << 10
	maxChannels = 1024
	maxOffers   = 256
	// maxGrowth is what the rings that it writes may take beyond their first size.
	maxGrowth = 64 << 20
	// looksPerRound bounds the words of each doorbell that are taken before other work runs.
	looksPerRound = 4
	// maxSpun is how many rings a spinning loop polls. The others ring the doorbell.
	maxSpun = 16
	// pollsPerSpin is how many looks it takes between system calls.
	pollsPerSpin = 4096
)

// User describes a connection to its rings.
type User struct {
	// Poll is called when the rings may have news. It may enter a job and never return.
	Poll func()
	// Encrypted means that every body is a TLS record.
	Encrypted bool
}

// Hub is what the rings of one loop have in common.
type Hub struct {
	loop  *loop.Loop
	users []int

	pairs, growth int
	// dialled holds the channels that we have connected, by their sockets' names, and
	// accepted those that have come to our socket.
	dialled  map[socketName]*channel
	accepted map[*channel]struct{}
	socket   *listeningSocket
	offers   map[token]*Offer

	// awake holds the channels whose doorbells are not armed, and serve looks at them.
	awake []*channel
	serve loop.Job
	spun  []*Pair
	spins bool
}

// NewHub returns one that shares memory with our own user and with users. It may be called
// anywhere.
func NewHub(l *loop.Loop, users []int) *Hub {
	h := &Hub{
		loop: l, users: users, growth: maxGrowth,
		dialled: map[socketName]*channel{}, accepted: map[*channel]struct{}{}, offers: map[token]*Offer{},
	}
	h.serve.Init(l, loop.Poll, h.serveDoorbells)
	h.serve.Internal = true
	return h
}

// wake has the loop look at a doorbell until it falls quiet.
func (h *Hub) wake(c *channel) {
	if !c.awake {
		c.awake, h.awake = true, append(h.awake, c)
	}
	if !h.spins && h.loop.Spinning() {
		h.spins = true
		h.loop.AddSpinner(h)
	}
	h.serve.Schedule()
}

// serveDoorbells arms them only when they have no news and the loop has nothing else to do,
// so a busy peer makes no system call.
func (h *Hub) serveDoorbells() {
	for looks := 0; h.takeNews(); looks++ {
		if looks == looksPerRound {
			h.serve.Schedule()
			return
		}
	}
	if h.spins && h.loop.Spinning() {
		return
	}
	if !h.loop.Busy() {
		h.awake = slices.DeleteFunc(h.awake, (*channel).arm)
	}
	if len(h.awake) > 0 {
		h.serve.Schedule()
	}
}

func (h *Hub) takeNews() (news bool) {
	for _, c := range h.awake {
		if c.ours != nil && c.takeNews() {
			news = true
		}
	}
	return news
}

// Spin implements loop.Spinner.
func (h *Hub) Spin(found func()) {
	for polls := 0; polls < pollsPerSpin && len(h.awake)+len(h.spun) > 0 && !h.loop.HasPosts(); polls += len(h.awake) + len(h.spun) {
		news := false
		// Polling can take a pair off the list, and never one before it.
		for i := len(h.spun) - 1; i >= 0; i-- {
			p := h.spun[i]
			if !p.in.hasNews() {
				continue
			}
			if !news {
				found()
			}
			news = true
			p.poll()
		}
		if slices.ContainsFunc(h.awake, (*channel).rung) {
			if !news {
				found()
			}
			h.takeNews()
			return
		}
		if news {
			return
		}
	}
}

// Rest implements loop.Spinner.
func (h *Hub) Rest() {
	for len(h.spun) > 0 {
		last := len(h.spun) - 1
		p := h.spun[last]
		h.spun[last], h.spun = nil, h.spun[:last]
		p.spun = false
		// The flag comes first, so that whatever this look misses is rung for.
		p.in.shared.polled.Store(0)
		p.channel.ours.set(p.slot)
		h.wake(p.channel)
	}
	if len(h.awake) > 0 {
		h.serve.Schedule()
	}
}
