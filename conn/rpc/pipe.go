package rpc

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

const (
	// chunkSize is the most that small messages share.
	chunkSize = 16 << 10
	// creditStep is the least credit that is worth a frame.
	creditStep = wire.Window / 4
)

// pipe is one end of a stream's messages, with their flow control. Whatever arrives is
// taken off the connection at once, so a stream that is not read holds up no other.
type pipe struct {
	host host
	id   uint64
	// hold, if not nil, also counts the unread bytes.
	hold func(bytes int)

	// The receiving goroutine alone uses these: a chunk, and its unread part.
	reading *frame
	rest    []byte

	// mu is the lock of the client or the session, and guards the rest.
	mu      *sync.Mutex
	out     *outbox
	maxSend int
	// credit is ours, and peerCredit the peer's. owed has been read and not given back.
	credit, peerCredit, owed int64
	// chunks hold messages, each after a length of wire.MessageCost bytes.
	chunks fifo.Queue[*frame]
	unread int
	// sent and received tell whether there has been a message.
	sent, received bool
	// recvErr follows the last message.
	recvErr, sendErr   error
	readable, writable event
}

func (p *pipe) init(h host, mu *sync.Mutex, id uint64) {
	p.host, p.mu, p.id, p.credit, p.peerCredit = h, mu, id, wire.Window, wire.Window
}

func (p *pipe) wakeLocked(e *event) {
	if e.fire() {
		p.host.Loop().Yield()
	}
}

// waitLocked releases the lock until e fires, other is closed or ctx ends.
func (p *pipe) waitLocked(ctx context.Context, e *event, other <-chan struct{}) error {
	fired := e.next()
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-fired:
	case <-other:
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

func (p *pipe) send(ctx context.Context, message []byte) error {
	if len(message) > p.maxSend {
		return fmt.Errorf("%w: the message has %d bytes, and the peer takes %d", conn.ErrMessageSize, len(message), p.maxSend)
	}
	f := newFrame(wire.HeaderSize + len(message))
	defer f.free()
	f.bytes = wire.AppendData(f.bytes, p.id, message)
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.sendErr == nil && (p.credit <= 0 || p.out.held.Len() > 0) {
		var room <-chan struct{}
		if p.credit > 0 {
			room = p.out.emptied.next()
		}
		if err := p.waitLocked(ctx, &p.writable, room); err != nil {
			return err
		}
	}
	if p.sendErr != nil {
		return p.sendErr
	}
	p.credit, p.sent = p.credit-int64(wire.MessageCost+len(message)), true
	return p.out.send(f.bytes)
}

func (p *pipe) recv(ctx context.Context) ([]byte, error) {
	if len(p.rest) == 0 {
		if err := p.nextChunk(ctx); err != nil {
			return nil, err
		}
	}
	end := wire.MessageCost + int(binary.BigEndian.Uint32(p.rest))
	message := p.rest[wire.MessageCost:end:end]
	p.rest = p.rest[end:]
	return message, nil
}

func (p *pipe) nextChunk(ctx context.Context) error {
	if p.reading != nil {
		p.reading.free()
		p.reading, p.rest = nil, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.chunks.Len() == 0 {
		if p.recvErr != nil {
			return p.recvErr
		}
		if err := p.waitLocked(ctx, &p.readable, nil); err != nil {
			return err
		}
	}
	p.reading = p.chunks.Pop()
	p.rest = p.reading.bytes
	p.countLocked(-len(p.rest))
	if p.owed += int64(len(p.rest)); p.owed >= creditStep && p.recvErr == nil {
		// If this fails the connection is ending, and the stream with it.
		_ = p.out.send(wire.AppendCredit(nil, p.id, uint32(p.owed)))
		p.peerCredit, p.owed = p.peerCredit+p.owed, 0
	}
	return nil
}

func (p *pipe) countLocked(bytes int) {
	p.unread += bytes
	if p.hold != nil {
		p.hold(bytes)
	}
}

// arrivedLocked takes a Data frame, and returns an error if that broke the protocol.
func (p *pipe) arrivedLocked(message []byte) error {
	switch {
	case p.recvErr != nil:
		return errors.New("a message came after the end of its stream")
	case p.peerCredit <= 0:
		return errors.New("a stream's message came without credit")
	}
	p.peerCredit -= int64(wire.MessageCost + len(message))
	p.storeLocked(message)
	return nil
}

func (p *pipe) storeLocked(message []byte) {
	size := wire.MessageCost + len(message)
	if p.chunks.Len() == 0 || (*p.chunks.Back()).room() < size {
		p.chunks.Push(newFrame(max(size, min(2*p.unread, chunkSize))))
	}
	last := *p.chunks.Back()
	last.bytes = append(binary.BigEndian.AppendUint32(last.bytes, uint32(len(message))), message...)
	p.countLocked(size)
	p.received = true
	p.wakeLocked(&p.readable)
}

// creditedLocked takes a Credit frame, and returns an error if that broke the protocol.
func (p *pipe) creditedLocked(rest []byte) error {
	credit, err := wire.ParseCredit(rest)
	if err != nil {
		return err
	}
	if p.credit += int64(credit); p.credit > wire.Window {
		return errors.New("a stream was given more credit than it had used")
	}
	p.wakeLocked(&p.writable)
	return nil
}

// endLocked ends both directions. What has arrived can still be read.
func (p *pipe) endLocked(recvErr, sendErr error) {
	p.recvErr, p.sendErr = recvErr, sendErr
	p.wakeLocked(&p.readable)
	p.wakeLocked(&p.writable)
}

func (p *pipe) discardLocked() {
	for p.chunks.Len() > 0 {
		p.chunks.Pop().free()
	}
	p.countLocked(-p.unread)
}
