package conn

import "github.com/rdmareactor/rdmareactor/conn/internal/endpoint"

// Message is a received message. It and its bytes are valid only until OnMessage
// returns; Retain keeps them longer.
type Message struct {
	bytes    []byte
	endpoint *endpoint.Endpoint
}

// Bytes returns the message. For a receive that RawConfig.Scatter supplied it
// returns only the part in the first slice.
func (m Message) Bytes() []byte { return m.bytes }

// Immediate returns the immediate data of a raw message, if it has any. A peer's
// Write with immediate data arrives as an empty message.
func (m Message) Immediate() (value uint32, ok bool) {
	a, _ := m.endpoint.RawMessage()
	return a.Immediate, a.HasImmediate
}

// Scatter tells which of the lists from RawConfig.Scatter a raw message filled,
// and the message's whole length.
func (m Message) Scatter() (list, length int) {
	a, raw := m.endpoint.RawMessage()
	if raw {
		return a.List, a.Length
	}
	return 0, len(m.bytes)
}

// Retain keeps the message's bytes until they are released, even past the end of
// the connection and the reactor. It must be called inside OnMessage. A retained
// message holds its receive buffer and the peer's credit for it; when those are
// short it is copied instead. Delivery pauses at Config.MaxRetained.
func (m Message) Retain() *Retained {
	r := new(Retained)
	m.endpoint.Retain(m.bytes, &r.retained)
	return r
}

// Retained is a message that outlives its callback. Its methods may be called
// from any goroutine.
type Retained struct{ retained endpoint.Retained }

// Bytes returns the message, which must not be used after Release.
func (r *Retained) Bytes() []byte { return r.retained.Bytes }

// Release gives the message back. Calling it again does nothing.
func (r *Retained) Release() { r.retained.Release() }
