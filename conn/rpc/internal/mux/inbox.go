package mux

import (
	"encoding/binary"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// maxShared is the most that small messages share.
const maxShared = 16 << 10

// inbox is a call's unread messages. They are taken off the connection at once, so a call
// that is not read holds up no other.
type inbox struct {
	chunks    fifo.Queue[Chunk]
	footprint int
}

// Chunk is one large message, or some small ones. Its methods need no access to the Mux.
type Chunk struct {
	buffer *Buffer
	// packed means that each message follows its length.
	packed bool
	offset int
	// end is where its last message ends, in the call's count of what it has received.
	end int64
}

// Store keeps a whole message for Read, and reports false if the budget has no room for it.
func (m *Mux) Store(a *Arrival) bool {
	c, size := a.Call, messageCost+a.Size
	in, added := &c.inbox, a.Buffer
	if added == nil && (in.chunks.Len() == 0 || !in.chunks.Back().packed || in.chunks.Back().buffer.room() < size) {
		if !m.Account.Fits(size) {
			return false
		}
		added = NewBuffer(max(size, min(2*in.footprint, maxShared)))
	}
	if added != nil {
		in.chunks.Push(Chunk{buffer: added, packed: a.Buffer == nil})
		in.footprint += added.Footprint()
		m.Account.Hold(added.Footprint())
		m.adjustWindow()
	}
	last := in.chunks.Back()
	last.end = c.received
	if a.Buffer == nil {
		last.buffer.Bytes = append(binary.BigEndian.AppendUint32(last.buffer.Bytes, uint32(a.Size)), a.Body...)
	}
	a.Buffer = nil
	return true
}

// Read takes a call's oldest unread messages, if it has any, and lets the peer send more.
func (m *Mux) Read(c *Call) (chunk Chunk, ok bool) {
	in := &c.inbox
	if in.chunks.Len() == 0 {
		return chunk, false
	}
	chunk = in.chunks.Pop()
	footprint := chunk.buffer.Footprint()
	in.footprint -= footprint
	if !c.stopped {
		m.Account.Hold(-footprint)
		m.release(c, chunk.end)
		m.advance(c)
		m.admit()
	}
	return chunk, true
}

// Discard stops receiving, and drops a call's unread messages.
func (m *Mux) Discard(c *Call) {
	m.StopReceiving(c)
	for c.inbox.chunks.Len() > 0 {
		c.inbox.chunks.Pop().buffer.Free()
	}
	c.inbox.footprint = 0
}

// Next returns the chunk's next message, which is valid until Next is called again. After
// the last it frees the chunk.
func (k *Chunk) Next() (message []byte, ok bool) {
	if k.buffer == nil {
		return nil, false
	}
	k.buffer.Join()
	rest := k.buffer.Bytes[k.offset:]
	switch {
	case len(rest) == 0:
		k.buffer.Free()
		*k = Chunk{}
		return nil, false
	case !k.packed:
		k.offset = len(rest)
		return rest, true
	}
	end := messageCost + int(binary.BigEndian.Uint32(rest))
	k.offset += end
	return rest[messageCost:end:end], true
}
