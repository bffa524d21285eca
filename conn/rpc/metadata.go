package rpc

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Metadata travels beside a call or its answer. Keys and values may hold any bytes, and
// a key's values keep their order. There may be 1,024 values in 65,535 bytes, where each
// counts with its key and 4 bytes more.
type Metadata map[string][]string

func (m Metadata) size() (int, error) {
	if len(m) == 0 {
		return 0, nil
	}
	size, err := wire.Metadata(m).Size()
	if err != nil {
		return 0, fmt.Errorf("%w: %w", conn.ErrMessageSize, err)
	}
	return size, nil
}

// Metadata returns the caller's Call.Metadata, or nil. It belongs to the handler.
func (r Request) Metadata() Metadata { return r.metadata }

// ConnMetadata returns the caller's ClientConfig.Metadata, or nil. It must not be modified.
func (r Request) ConnMetadata() Metadata { return r.task.sc.metadata }

// SendHeader sends metadata ahead of the answer, at most once and before any message of
// a stream.
func (r Request) SendHeader(header Metadata) error { return r.sendMetadata(wire.KindHeader, header) }

// SendTrailer is SendHeader for what the caller gets with the answer, which should follow.
func (r Request) SendTrailer(trailer Metadata) error {
	return r.sendMetadata(wire.KindTrailer, trailer)
}

func (r Request) sendMetadata(kind wire.Kind, m Metadata) error {
	size, err := m.size()
	if err != nil {
		return err
	}
	b := mux.NewBuffer(2 + size)
	b.Bytes = wire.Metadata(m).Append(b.Bytes)
	t, s := r.task, r.task.sc
	s.mu.Lock()
	defer s.mu.Unlock()
	err = r.checkLocked()
	if err != nil {
		return err
	}
	sent := &t.sentTrailer
	if kind == wire.KindHeader {
		sent = &t.sentHeader
	}
	if *sent || kind == wire.KindHeader && t.pipe != nil && t.pipe.sent {
		return invalid("a call has one header, before its messages, and one trailer")
	}
	*sent = true
	if !s.mux.Send(&t.flow, &mux.Message{Kind: kind, Body: b.Bytes, Buffer: b}) {
		t.holdUnsentLocked(size)
	}
	return s.broken
}
