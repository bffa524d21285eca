package mux

import (
	"slices"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

const (
	// MaxInline is the most that is copied into a frame. More follows its header as it is.
	MaxInline = 16 << 10
	// frameOverhead is more than any header takes.
	frameOverhead = 32
	// messageCost is what a message takes of a window beside its bytes.
	messageCost = 4
	// freeSize is the size up to which a message other than Data needs no credit, so that
	// a call can end although its peer is not reading.
	freeSize = 8 << 10
)

// Message is what a call sends: Head, then Body, then the bytes of Tail. They are borrowed
// until the message has left or has been dropped.
type Message struct {
	Kind       wire.Kind
	Flags      uint8
	Head, Body []byte
	// Buffer, if not nil, is freed then.
	Buffer   *Buffer
	Tail     Tail
	TailSize int
	// OneSided means that a Bulk goes by RDMA Write, and so in pieces that no frame bounds.
	OneSided bool

	started, awaited bool
	offset           int
}

// Tail is memory that the owner sends itself, piece by piece. A Bulk message is nothing
// but its tail, needs no credit, and has no frames but those that the owner gives it.
type Tail interface {
	// Send sends size bytes from offset, in one frame that starts with header.
	Send(header []byte, offset, size int)
	// End follows the last Send, and tells whether that was all. Neither may call the Mux.
	End(complete bool)
}

// Own replaces Body with a copy, unless the message has a Buffer already.
func (msg *Message) Own() {
	if msg.Buffer == nil {
		msg.Buffer = Copy(msg.Body)
		msg.Body = msg.Buffer.Bytes
	}
}

func (msg *Message) size() int { return len(msg.Head) + len(msg.Body) + msg.TailSize }

func (msg *Message) needsCredit() bool {
	return msg.Kind == wire.KindData || msg.Kind != wire.KindBulk && msg.size() > freeSize
}

func (msg *Message) end(complete bool) {
	msg.Buffer.Free()
	if msg.Tail != nil {
		msg.Tail.End(complete)
	}
}

// outbound is a call's own direction.
type outbound struct {
	queue []Message
	// A window's worth may be sent beyond what the peer has released.
	sent, peerReleased int64
	// turn is the call's place among those that are ready, or those that lack credit.
	turn listEntry
	// allowance is how much it may still send ahead of those that wait.
	allowance int
	// woken means that its sender has been told Sent, and has not yet run.
	woken bool
}

// Started reports whether the peer has been sent anything of the call.
func (c *Call) Started() bool { return c.sent > 0 }

// Sending reports whether the call has messages that have not all left.
func (c *Call) Sending() bool { return len(c.queue) > 0 }

func (m *Mux) credit(c *Call) int64 { return c.peerReleased + m.peerWindow - c.sent }

// TrySend sends a small message if it can go at once, and otherwise does nothing.
func (m *Mux) TrySend(c *Call, msg *Message) bool {
	size := msg.size()
	if size > m.maxWhole || len(c.queue) > 0 || msg.Tail != nil || m.credit(c) <= 0 && msg.needsCredit() || !m.mayPass(c, size) {
		return false
	}
	m.sendFrame(c, msg, msg.Head, msg.Body, 0)
	msg.Buffer.Free()
	if m.pacer.markDue() {
		m.ping()
	}
	return true
}

// Send reports whether the message has all left. If not, it goes in the call's turns, and
// the call's Owner is told.
func (m *Mux) Send(c *Call, msg *Message) bool {
	if m.TrySend(c, msg) {
		return true
	}
	c.queue = append(c.queue, *msg)
	m.schedule(c)
	m.pump()
	if len(c.queue) == 0 {
		return true
	}
	c.queue[len(c.queue)-1].awaited = true
	return false
}

// Drop forgets what a call has not sent. The peer drops a half-received message when the
// call's next one starts.
func (m *Mux) Drop(c *Call) {
	for i := range c.queue {
		c.queue[i].end(false)
	}
	c.queue = nil
	m.endLead(c)
	c.turn.leave()
	if c.woken {
		c.woken = false
		m.woken--
		m.conn.Wake()
	}
}

// WithdrawData is Drop for the call's Data message alone.
func (m *Mux) WithdrawData(c *Call) {
	m.withdraw(c, func(msg Message) bool { return msg.Kind == wire.KindData })
}

// WithdrawTail is Drop for the message that has this tail.
func (m *Mux) WithdrawTail(c *Call, tail Tail) {
	m.withdraw(c, func(msg Message) bool { return msg.Tail == tail })
}

func (m *Mux) withdraw(c *Call, match func(Message) bool) {
	i := slices.IndexFunc(c.queue, match)
	if i >= 0 {
		c.queue[i].end(false)
		c.queue = slices.Delete(c.queue, i, i+1)
		m.endLead(c)
		m.schedule(c)
		m.conn.Wake()
	}
}

// sendPiece sends up to size bytes of a call's first message, and reports whether they
// were its last.
func (m *Mux) sendPiece(c *Call, size int) (last bool) {
	msg := &c.queue[0]
	if msg.Kind == wire.KindBulk {
		size = min(size, msg.TailSize-msg.offset)
		msg.Tail.Send(nil, msg.offset, size)
		msg.offset += size
		m.pacer.Sent(size)
		return msg.offset == msg.TailSize
	}
	head := span(msg.Head, msg.offset, size)
	body := span(msg.Body, msg.offset+len(head)-len(msg.Head), size-len(head))
	if len(body) <= MaxInline {
		m.sendFrame(c, msg, head, body, min(size, msg.size()-msg.offset)-len(head)-len(body))
		return msg.offset == msg.size()
	}
	if !msg.started || len(head) > 0 {
		m.sendFrame(c, msg, head, nil, 0)
	}
	m.SendNow(wire.Header{Kind: wire.KindMore, Flags: wire.Detached, ID: c.ID}, nil)
	m.conn.Send(body)
	msg.offset += len(body)
	c.sent += int64(len(body))
	m.pacer.Sent(len(body))
	return msg.offset == msg.size()
}

// span returns the part of b that a range covers, if any.
func span(b []byte, offset, size int) []byte {
	if offset < 0 || offset >= len(b) {
		return nil
	}
	return b[offset:min(len(b), offset+size)]
}

// sendFrame sends the message's next bytes, which end with so many of its tail.
func (m *Mux) sendFrame(c *Call, msg *Message, head, body []byte, tail int) {
	size, frame := len(head)+len(body)+tail, m.small[:0]
	if len(head)+len(body)+frameOverhead > len(m.small) {
		room := NewBuffer(len(head) + len(body) + frameOverhead)
		defer room.Free()
		frame = room.Bytes
	}
	h := wire.Header{Kind: msg.Kind, Flags: msg.Flags, ID: c.ID}
	switch {
	case msg.started:
		frame = wire.Header{Kind: wire.KindMore, ID: c.ID}.Append(frame)
	case size == msg.size():
		frame = h.Append(frame)
	default:
		frame = h.AppendSplit(frame, msg.size())
	}
	frame = append(append(frame, head...), body...)
	if !msg.started {
		msg.started = true
		c.sent += messageCost
	}
	msg.offset += size
	c.sent += int64(size)
	m.pacer.Sent(len(frame) + tail)
	if tail > 0 {
		msg.Tail.Send(frame, msg.offset-tail-len(msg.Head)-len(msg.Body), tail)
	} else {
		m.conn.Send(frame)
	}
}
