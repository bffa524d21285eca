package session

import (
	"bytes"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/messaging"
)

// Retained is a message that outlives its callback.
type Retained struct {
	Bytes     []byte
	session   *Session
	retention messaging.Retention
	released  atomic.Bool
}

// Retain keeps the message that is being delivered in r.
func (s *Session) Retain(message []byte, r *Retained) {
	if !s.inCallback {
		panic("rdmareactor: Message.Retain called outside OnMessage")
	}
	s.gate.Retain(len(message))
	if r.session = s; s.managed != nil {
		r.Bytes, r.retention = s.managed.Retain(message)
	} else {
		r.Bytes = bytes.Clone(message)
	}
}

// RetainedBytes returns what counts against Config.MaxRetained.
func (s *Session) RetainedBytes() int { return s.gate.Retained() }

// Release gives the message back, once. It may be called anywhere.
func (r *Retained) Release() {
	if !r.released.Swap(true) {
		r.session.shared.loop.Post(r.free)
		r.retention.Unpin()
	}
}

func (r *Retained) free() {
	r.retention.Free(&r.session.shared.messages)
	r.session.gate.Release(len(r.Bytes))
	r.session.owner.Schedule()
}
