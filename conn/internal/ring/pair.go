package ring

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

const (
	pairFileSize = 2 * span
	// SmallBody is within every ring's Capacity, and no frame's limit is lower.
	SmallBody = wire.MinFrameSize - wire.HeaderSize
)

// The states of a pair's file. The dialler attaches by storing its slot plus firstAttached.
const (
	offered = iota
	withdrawn
	firstAttached
)

// Pair is a connection's two rings.
type Pair struct {
	in  reader
	out writer
	// poll is the connection's, and is called when Read or HasRoom may have news.
	poll    func()
	channel *channel
	file    []byte
	state   *word
	// slot is our bit in our doorbell, and peerSlot the peer's in its own.
	slot, peerSlot uint32

	// attached means that both ends read the rings.
	attached bool
	// written means that the peer has yet to be told of a record.
	written bool
	// wanted is the size of the body that waits for room.
	wanted int
	// spun means that a spinning loop looks at the rings themselves.
	spun, left bool
}

func newPair(c *channel, file []byte, dialled bool, user User) *Pair {
	ours, theirs := directionOf(file, 0), directionOf(file, 1)
	p := &Pair{channel: c, file: file, state: &ours.shared.state, poll: user.Poll}
	if !dialled {
		ours, theirs = theirs, ours
	}
	p.out = newWriter(ours, &c.hub.growth)
	p.in = reader{direction: theirs, next: firstRecord, encrypted: user.Encrypted}
	p.slot = c.add(p)
	return p
}

// Attached reports whether the peer has taken the rings.
func (p *Pair) Attached() bool {
	if !p.attached {
		state := p.state.Load()
		p.attached, p.peerSlot = state >= firstAttached, (state-firstAttached)%maxPairs
	}
	return p.attached
}

// Capacity returns the largest body that Reserve takes, having grown the ring for a body
// of the given size if the loop's memory allows.
func (p *Pair) Capacity(size int) int {
	for size > p.out.capacity() && p.out.grow() {
		continue
	}
	return p.out.capacity()
}

// Reserve returns memory for a body within Capacity. If it returns nil, the connection is
// polled when HasRoom may have changed. The pair must be attached, and not have left.
func (p *Pair) Reserve(size int) []byte {
	if p.out.hasRoom(size) || p.awaitRoom(size) {
		return p.out.reserve(size)
	}
	return nil
}

func (p *Pair) awaitRoom(size int) bool {
	p.wanted = 0
	if p.out.findRoom(size) {
		return true
	}
	// The flag comes first, so that whatever the second look misses wakes us.
	asked := p.out.shared.writerWaits.Swap(1) != 0
	if p.out.findRoom(size) {
		return true
	}
	p.wanted = size
	if !asked {
		// The reader may have freed what it has not told.
		p.channel.ring(p.peerSlot)
	}
	return false
}

// HasRoom reports whether a Reserve that failed would now succeed.
func (p *Pair) HasRoom() bool { return p.wanted > 0 && p.awaitRoom(p.wanted) }

// Commit publishes the reserved record. The peer reads it when after data frames have
// come through the queue pair.
func (p *Pair) Commit(kind wire.Kind, size int, after uint32) {
	p.out.commit(kind, size, after)
	p.written = true
}

// TryWrite is Reserve and Commit in one, if the ring is known to have room.
func (p *Pair) TryWrite(kind wire.Kind, body []byte, after uint32) bool {
	if !p.out.hasRoom(len(body)) {
		return false
	}
	copy(p.out.bytes[p.out.head+recordHeader:], body)
	p.out.commit(kind, len(body), after)
	p.written = true
	return true
}

// Flush tells the peer of the records that have been committed.
func (p *Pair) Flush() {
	if p.written && p.out.shared.polled.Load() == 0 {
		p.channel.ring(p.peerSlot)
	}
	p.written = false
}

// Read returns the next record that is due after the given number of the queue pair's
// data frames. Its kind is zero if there is none.
func (p *Pair) Read(received uint32) (Record, error) { return p.in.read(received) }

// HasNews reports whether Read is worth calling.
func (p *Pair) HasNews(received uint32) bool {
	return p.in.hasNews() || (p.in.blocked != 0 && p.in.blockedAt != received)
}

// Release frees a record. They may be released in any order.
func (p *Pair) Release(number uint32) {
	p.in.release(number)
	if p.in.owesTail() {
		p.tellTail()
	}
}

func (p *Pair) tellTail() {
	if p.in.tellTail() {
		p.channel.ring(p.peerSlot)
	}
}

// Held reports whether any record has yet to be released.
func (p *Pair) Held() bool { return p.in.held.Len() > 0 }

// PeerLeft reports whether Read has had the peer's last record.
func (p *Pair) PeerLeft() bool { return p.in.writerLeft }

// Ending reports whether the rings must be left, because the peer has or the doorbell has
// stopped working.
func (p *Pair) Ending() bool { return p.in.writerLeft || p.channel.closed }

// Calm reports whether only a record can be news: no Reserve waits, and nothing is Ending.
func (p *Pair) Calm() bool { return p.wanted == 0 && !p.Ending() }

// Leave tells the peer that we write no more. Calling it again does nothing.
func (p *Pair) Leave() {
	if p.left {
		return
	}
	p.left, p.wanted = true, 0
	if !p.attached && (p.state.CompareAndSwap(offered, withdrawn) || !p.Attached()) {
		p.in.writerLeft = true
		return
	}
	p.out.leave()
	p.channel.ring(p.peerSlot)
}

// Close gives back the memory, after Leave. No record may be held.
func (p *Pair) Close() {
	h := p.channel.hub
	h.growth += int(p.out.size - firstSize)
	if p.spun {
		h.spun = slices.DeleteFunc(h.spun, func(other *Pair) bool { return other == p })
	}
	unmap(p.file)
	p.channel.remove(p.slot)
}

// rung answers the doorbell.
func (p *Pair) rung() {
	h := p.channel.hub
	if !p.spun && h.loop.Spinning() && len(h.spun) < maxSpun {
		p.spun, h.spun = true, append(h.spun, p)
		p.in.shared.polled.Store(1)
	}
	if p.in.owesTail() {
		p.tellTail()
	}
	p.poll()
}
