package stream

import (
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/engine"
)

const (
	// firstWindow is what every stream has, unless its ReadBuffer is smaller.
	firstWindow  = 128 << 10
	growthFactor = 4
	// From eagerWindow on, a window that is full of unread bytes grows only if the peer
	// is still without room after growthDelay. So a busy reader's bytes stay in the cache.
	eagerWindow = 1 << 20
	growthDelay = 10 * time.Millisecond
	// A reader keeps up while less than one part in keepsUpShare of its window is unread.
	keepsUpShare = 8
	// restTicks is how long a writer keeps more than its first room without using it.
	restTicks = 5
)

// budget counts what the windows of one reactor's streams have beyond their first size.
type budget struct {
	mu   sync.Mutex
	used int
}

// window is the memory that a stream has promised to the peer's bytes. It holds those
// that are unread, the room that the peer has, and what has yet to be granted again.
type window struct {
	size, room int
	// The size starts at first and grows to most. It goes on to mostOnLink while the
	// bytes that use it up are on their way, and not unread.
	first, most, mostOnLink int
	budget                  *budget
	budgetLimit             int
	// wanted is what the peer's Write has left, if it has had no room since it said so.
	wanted int
}

func newWindow(e *engine.Engine, cfg *Config) window {
	first := cfg.firstRoom()
	shared := engine.Local(e, func(*engine.Engine) *budget { return new(budget) })
	return window{size: first, room: first, first: first, most: cfg.ReadBuffer, mostOnLink: cfg.mostRoom, budget: shared, budgetLimit: cfg.ReactorBuffer}
}

// resize comes as near to size as it may, and keeps at least the bytes in use. A window
// takes at most half of what the others have left, so busy streams come to equal shares.
func (w *window) resize(size, inUse int) {
	if size <= w.first && w.size == w.first {
		return
	}
	b := w.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	others := b.used - (w.size - w.first)
	share := w.first + max(0, w.budgetLimit-others)/2
	w.size = max(w.first, inUse, min(size, share))
	b.used = others + w.size - w.first
}

// inUse returns the part of the window that cannot be granted or taken away.
func (r *reader) inUse() int { return r.window.room + r.unread.size }

// grantRoom tells the peer of the room that reading has made, once that is worth a
// message. c.in.mu is held.
func (c *Conn) grantRoom() {
	r, w := &c.in, &c.in.window
	if r.finished || r.failure != nil || r.closed {
		r.endWindow()
		return
	}
	worthwhile := w.size / 4
	switch {
	case w.size > w.first && r.inUse() <= w.first:
		// Only with more than its first room will a resting peer give the rest back.
		worthwhile = 1
	case w.room == 0:
		worthwhile = min(worthwhile, firstWindow)
	}
	if w.size-r.inUse() < worthwhile {
		return
	}
	w.resize(w.size, r.inUse())
	free := w.size - r.inUse()
	if free > 0 {
		w.room, w.wanted = w.room+free, 0
		c.control(controlGrant, uint64(free))
	}
}

// endWindow keeps only what the unread bytes take, since no more will be stored.
func (r *reader) endWindow() {
	r.window.wanted = 0
	r.window.resize(0, r.unread.size)
}

// growWindow gives a peer that has run out of room more of it. c.in.mu is held.
func (c *Conn) growWindow() {
	w := &c.in.window
	most := max(w.most, w.size)
	if c.in.unread.size < w.size/keepsUpShare {
		most = w.mostOnLink
	}
	w.resize(min(most, max(growthFactor*w.size, w.size+w.wanted)), c.in.inUse())
	c.grantRoom()
	if w.wanted > 0 && w.size < w.most {
		// Other streams have the reactor's budget for now.
		c.needTick()
	}
}

func (c *Conn) receiveBlocked(left uint64) {
	r, w := &c.in, &c.in.window
	r.mu.Lock()
	defer r.mu.Unlock()
	w.wanted = max(1, int(min(left, maxBuffer)))
	if w.size < eagerWindow || r.unread.size < w.size/2 {
		c.growWindow()
	} else if w.size < w.most {
		c.tickAfter(growthDelay)
	}
}

func (c *Conn) receiveRelease(released uint64) error {
	r, w := &c.in, &c.in.window
	r.mu.Lock()
	defer r.mu.Unlock()
	if released > uint64(w.room) {
		return errOverrun
	}
	w.room -= int(released)
	if !r.finished && !r.closed {
		w.resize(0, r.inUse())
	}
	return nil
}

func (c *Conn) receiveGrant(granted uint64) error {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if granted == 0 || granted > uint64(maxBuffer-w.room) {
		return errControl
	}
	w.room += int(granted)
	if w.room > w.firstRoom {
		c.needTick()
	}
	if w.saidBlocked {
		w.saidBlocked = false
		w.signal()
		c.conn.Reactor().Yield()
	}
	return nil
}

// releaseUnusedRoom lets the peer's other streams have what this one no longer needs.
// c.out.mu is held.
func (c *Conn) releaseUnusedRoom() {
	w := &c.out
	spare := w.room - w.firstRoom
	if spare <= 0 || w.failure != nil {
		return
	}
	w.idleTicks++
	if w.sent != w.sentAtTick {
		w.sentAtTick, w.idleTicks = w.sent, 0
	}
	if w.idleTicks < restTicks {
		c.needTick()
		return
	}
	w.room, w.idleTicks = w.firstRoom, 0
	_ = c.controlLocked(controlRelease, uint64(spare))
}
