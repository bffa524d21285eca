package conn

import (
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
)

// retainCharge is what a retained message counts for beside its bytes.
const retainCharge = 128

// Message is a received message. It and its bytes are valid only until OnMessage
// returns; Retain keeps them longer.
type Message struct {
	bytes []byte
	link  *link
}

// Bytes returns the message. For a receive that RawConfig.Scatter supplied it
// returns only the part in the first slice.
func (m Message) Bytes() []byte { return m.bytes }

// Immediate returns the immediate data of a raw message, if it has any. A peer's
// Write with immediate data arrives as an empty message.
func (m Message) Immediate() (value uint32, ok bool) {
	if r, isRaw := m.link.protocol.(*raw); isRaw {
		return r.current.immediate, r.current.hasImmediate
	}
	return 0, false
}

// Scatter tells which of the lists from RawConfig.Scatter a raw message filled,
// and the message's whole length.
func (m Message) Scatter() (list, length int) {
	if r, isRaw := m.link.protocol.(*raw); isRaw {
		return r.current.list, r.current.length
	}
	return 0, len(m.bytes)
}

// Retain keeps the message's bytes until they are released, even past the end of
// the connection and the reactor. It must be called inside OnMessage. A retained
// message holds its receive buffer and the peer's credit for it; when those are
// short it is copied instead. Delivery pauses at Config.MaxRetained.
func (m Message) Retain() *Retained {
	l := m.link
	if !l.delivering {
		panic("rdmareactor: Message.Retain called outside OnMessage")
	}
	r := &Retained{bytes: m.bytes, link: l}
	l.retain(r)
	if l.retained += len(m.bytes) + retainCharge; l.retained >= l.conn.cfg.MaxRetained && !l.gone {
		l.conn.holds.Or(heldByRetention)
	}
	return r
}

// Retained is a message that outlives its callback. Its methods may be called
// from any goroutine.
type Retained struct {
	bytes []byte
	link  *link
	// The bytes are in one of these, or else a copy.
	frame    *pinnedFrame
	buffer   *bulk.Buffer
	released atomic.Bool
}

// Bytes returns the message, which must not be used after Release.
func (r *Retained) Bytes() []byte { return r.bytes }

// Release gives the message back. Calling it again does nothing.
func (r *Retained) Release() {
	if r.released.Swap(true) {
		return
	}
	r.link.home.loop.Post(r.free)
	if r.frame != nil {
		r.frame.pool.Unpin()
	}
}

func (r *Retained) free() {
	l := r.link
	if r.frame != nil {
		r.frame.unref()
	}
	if r.buffer != nil {
		l.home.buffers.Put(r.buffer)
	}
	if l.retained -= len(r.bytes) + retainCharge; l.retained < l.conn.cfg.MaxRetained && !l.gone {
		l.conn.holds.And(^heldByRetention)
	}
	l.work.Schedule()
}

// mayDeliver reports whether the next message may go to the application.
func (l *link) mayDeliver() bool {
	holds := l.conn.holds.Load()
	return (holds == 0 || (l.ending && holds&heldForGood == 0)) && !l.discarding
}

// endDelivery is deferred, with survivePanic, around calls of OnMessage.
func (l *link) endDelivery() { l.delivering = false }

func (l *link) handOver(message []byte) {
	if onMessage := l.conn.cfg.OnMessage; onMessage != nil {
		onMessage(l.conn, Message{message, l})
	}
}
