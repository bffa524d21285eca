package messaging

import (
	"bytes"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
)

// Retention is what keeps the bytes of a retained message. The zero value is that
// of a copy.
type Retention struct {
	frame  *pinnedFrame
	buffer *bulk.Buffer
}

// pinnedFrame is a frame's memory that retained messages point into.
type pinnedFrame struct {
	session *Session
	memory  path.Memory
	buffer  path.Buffer
	refs    int
}

func (f *pinnedFrame) unref() {
	if f.refs--; f.refs == 0 {
		f.session.pinned--
		f.session.path.Release(f.buffer)
	}
}

// Retain keeps the message that is being delivered, in place if it can.
func (s *Session) Retain(message []byte) ([]byte, Retention) {
	a := s.ready.Front()
	if a.large != nil && !a.large.givenAway {
		a.large.givenAway = true
		return message, Retention{buffer: a.large.buffer}
	}
	if pinner, ok := s.path.(path.Pinner); ok && a.large == nil && a.pin == nil {
		if memory := pinner.MayPin(a.buffer, s.pinned); memory != nil {
			a.pin = &pinnedFrame{session: s, memory: memory, buffer: a.buffer, refs: 1}
			s.pinned++
		}
	}
	if a.pin == nil {
		return bytes.Clone(message), Retention{}
	}
	a.pin.refs++
	a.pin.memory.Pin()
	return message, Retention{frame: a.pin}
}

// Unpin lets the memory be unmapped. It may be called anywhere, and is needed even
// if the loop has ended.
func (r Retention) Unpin() {
	if r.frame != nil {
		r.frame.memory.Unpin()
	}
}

// Free returns the memory for reuse.
func (r Retention) Free(to *Shared) {
	if r.frame != nil {
		r.frame.unref()
	}
	if r.buffer != nil {
		to.Buffers.Put(r.buffer)
	}
}
