package ring

import (
	"github.com/rdmareactor/rdmareactor/verbs"
)

// channel is the socket and the doorbells between this reactor and another. The listener's
// end of a connection dials it, and makes all the files.
type channel struct {
	hub   *Hub
	fd    int
	watch verbs.Watch
	// name is set on the end that has dialled.
	name *socketName

	// ours and theirs are nil until the file has come, and once it is unmapped.
	file         []byte
	ours, theirs *doorbell
	// groups and slots have been taken from the doorbell and not yet looked at. word is the
	// next of the group under way, and the one after that of slots.
	groups, slots uint64
	word          int

	// pairs is by slot, and count says how many are not nil.
	pairs  []*Pair
	vacant []uint32
	count  int

	awake, closed bool
	// packetUnread means that the last call of receive did not read the socket.
	packetUnread bool
}

func (c *channel) useDoorbells(file []byte, ours int) {
	c.file, c.ours, c.theirs = file, doorbellOf(file, ours), doorbellOf(file, 1-ours)
	c.hub.wake(c)
}

// nextSlot returns the one that add will give.
func (c *channel) nextSlot() uint32 {
	if len(c.vacant) == 0 {
		c.vacant, c.pairs = append(c.vacant, uint32(len(c.pairs))), append(c.pairs, nil)
	}
	return c.vacant[len(c.vacant)-1]
}

func (c *channel) add(p *Pair) (slot uint32) {
	c.count++
	c.hub.pairs++
	slot = c.nextSlot()
	c.pairs[slot], c.vacant = p, c.vacant[:len(c.vacant)-1]
	return slot
}

func (c *channel) remove(slot uint32) {
	c.count--
	c.hub.pairs--
	c.pairs[slot], c.vacant = nil, append(c.vacant, slot)
	switch {
	case c.count > 0:
	case c.name != nil || c.closed:
		c.close()
	default:
		c.hub.closeUnused()
	}
}

// ring tells the peer to look at one of its pairs.
func (c *channel) ring(slot uint32) {
	if c.theirs.set(slot) && !c.closed {
		c.sendWake()
	}
}

func (c *channel) rung() bool {
	return c.ours != nil && c.groups|c.slots|uint64(c.word%wordsPerGroup)|c.ours.groups.Load() != 0
}

// arm reports whether the loop can stop looking at the doorbell.
func (c *channel) arm() bool {
	if c.ours != nil {
		c.ours.armed.Store(1)
	}
	c.awake = c.rung()
	if c.awake {
		c.ours.armed.Store(0)
	}
	return !c.awake
}

// close ends the socket. Pairs that are left hear of it, and the last of them unmaps the
// doorbells.
func (c *channel) close() {
	h := c.hub
	if !c.closed {
		c.closed = true
		c.closeSocket()
		delete(h.accepted, c)
		if c.name != nil {
			delete(h.dialled, *c.name)
		}
	}
	if c.count > 0 {
		for slot := range c.pairs {
			c.ours.set(uint32(slot))
		}
		h.wake(c)
	} else if c.file != nil {
		unmap(c.file)
		c.file, c.ours, c.theirs, c.pairs = nil, nil, nil, nil
	}
}

// attach takes the rings that the peer has sent for one of our offers.
func (c *channel) attach(o *Offer, file []byte, peerSlot uint32) {
	delete(c.hub.offers, o.token)
	p := newPair(c, file, true, o.user)
	if !p.state.CompareAndSwap(offered, firstAttached+p.slot) {
		p.Close()
		return
	}
	p.attached, p.peerSlot = true, peerSlot
	c.ring(peerSlot)
	c.hub.closeUnused()
	o.attached(p)
}
