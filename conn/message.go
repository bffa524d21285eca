package conn

import (
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/messaging"
)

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
	if r := m.link.raw; r != nil {
		return r.Current.Immediate, r.Current.HasImmediate
	}
	return 0, false
}

// Scatter tells which of the lists from RawConfig.Scatter a raw message filled,
// and the message's whole length.
func (m Message) Scatter() (list, length int) {
	if r := m.link.raw; r != nil {
		return r.Current.List, r.Current.Length
	}
	return 0, len(m.bytes)
}

// Retain keeps the message's bytes until they are released, even past the end of
// the connection and the reactor. It must be called inside OnMessage. A retained
// message holds its receive buffer and the peer's credit for it; when those are
// short it is copied instead. Delivery pauses at Config.MaxRetained.
func (m Message) Retain() *Retained {
	if !m.link.inCallback {
		panic("rdmareactor: Message.Retain called outside OnMessage")
	}
	r := &Retained{link: m.link}
	r.bytes, r.retention = m.link.retain(m.bytes)
	return r
}

// Retained is a message that outlives its callback. Its methods may be called
// from any goroutine.
type Retained struct {
	bytes     []byte
	link      *link
	retention messaging.Retention
	released  atomic.Bool
}

// Bytes returns the message, which must not be used after Release.
func (r *Retained) Bytes() []byte { return r.bytes }

// Release gives the message back. Calling it again does nothing.
func (r *Retained) Release() {
	if r.released.Swap(true) {
		return
	}
	r.link.conn.shared.loop.Post(r.free)
	r.retention.Unpin()
}

func (r *Retained) free() {
	r.retention.Free(&r.link.conn.shared.messages)
	r.link.gate.Release(len(r.bytes))
	r.link.Schedule()
}
