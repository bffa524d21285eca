package rpc

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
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

// SendHeader sends metadata ahead of the answer, at most once and before any message of
// a stream.
func (r Request) SendHeader(header Metadata) error { return r.sendMetadata(wire.KindHeader, header) }

// SendTrailer is SendHeader for what the caller gets with the answer, which should follow.
func (r Request) SendTrailer(trailer Metadata) error {
	return r.sendMetadata(wire.KindTrailer, trailer)
}

func (r Request) sendMetadata(kind wire.Kind, m Metadata) error {
	s := r.task.session
	size, err := m.size()
	if err != nil {
		return err
	}
	f := newFrame(headerRoom + size)
	defer f.free()
	f.bytes = wire.AppendMetadata(f.bytes, kind, r.id, wire.Metadata(m))
	if err := r.checkSize(len(f.bytes)); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := r.checkLocked(); err != nil {
		return err
	}
	t := r.task
	sent := &t.sentTrailer
	if kind == wire.KindHeader {
		sent = &t.sentHeader
	}
	if *sent || kind == wire.KindHeader && t.pipe != nil && t.pipe.sent {
		return invalid("a call has one header, before its messages, and one trailer")
	}
	*sent = true
	return s.out.send(f.bytes)
}

// metadataLocked takes a Header or a Trailer, and returns an error if the server broke
// the protocol.
func (k *call) metadataLocked(kind wire.Kind, rest []byte) error {
	into := &k.trailer
	if kind == wire.KindHeader {
		into = &k.header
	}
	if *into != nil || kind == wire.KindHeader && k.stream != nil && k.stream.pipe.received {
		return errors.New("a header or a trailer came twice, or late")
	}
	m, _, err := wire.ParseMetadata(rest)
	if *into = Metadata(m); k.stream != nil {
		k.stream.pipe.wakeLocked(&k.stream.pipe.readable)
	}
	return err
}
