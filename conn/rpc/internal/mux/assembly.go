package mux

import (
	"errors"
	"math/bits"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

const (
	// growth is how many times the bytes that have arrived a message may take, while memory
	// is plentiful.
	growth = 16
	// segmentSize is the most that a message grows by once it is a chain.
	segmentSize = 1 << 20
)

// assembly is a half-received message, or zero.
type assembly struct {
	header       wire.Header
	size, filled int
	// into, if not nil, is the owner's memory, and takes the place of the buffers.
	into        []byte
	first, last *Buffer
	footprint   int
}

// Assemble collects the message that a Partial arrival begins, which arrives again when it
// is whole. It goes into the spare capacity of into, if that is enough.
func (m *Mux) Assemble(a *Arrival, into []byte) {
	c := a.Call
	c.partial = assembly{header: a.Header, size: a.Size}
	if cap(into)-len(into) >= a.Size {
		c.partial.into = into[len(into):][:a.Size]
	}
	m.fill(c, a.Body)
	m.adjustWindow()
	m.advance(c)
}

// continued takes the bytes of a More.
func (m *Mux) continued(id uint64, bytes []byte, a *Arrival) error {
	c := m.calls[id]
	if c == nil || c.stopped {
		return nil
	}
	p := &c.partial
	switch {
	case len(bytes) == 0 || len(bytes) > p.size-p.filled:
		return errors.New("a More is empty, or goes past the end of its message")
	case p.size > freeSize && m.overdrawn(c):
		return errNoCredit
	case c == m.reserved:
		m.progress = m.conn.Now()
	case p.into == nil && p.last.room() < len(bytes) && !m.Account.Fits(len(bytes)):
		*a = Arrival{Header: p.header, Call: c, Size: p.size, Exhausted: true}
		return nil
	}
	c.received += int64(len(bytes))
	m.fill(c, bytes)
	m.adjustWindow()
	if p.filled < p.size {
		m.advance(c)
		return nil
	}
	*a = Arrival{Header: p.header, Call: c, Size: p.size, Body: p.into, Buffer: p.first}
	if p.first != nil {
		a.Body, p.first = p.first.Bytes, nil
	}
	m.abandon(c)
	if a.Kind != wire.KindData && !a.Last() {
		m.advance(c)
	}
	return nil
}

func (m *Mux) fill(c *Call, bytes []byte) {
	p := &c.partial
	if p.into != nil {
		p.filled += copy(p.into[p.filled:], bytes)
		return
	}
	before := p.footprint
	if p.last.room() < len(bytes) && p.first == p.last {
		m.enlarge(p, p.filled+len(bytes))
	}
	for len(bytes) > 0 {
		if p.last.room() == 0 {
			m.extend(p, len(bytes))
		}
		n := min(len(bytes), p.last.room())
		p.last.Bytes = append(p.last.Bytes, bytes[:n]...)
		p.filled, bytes = p.filled+n, bytes[n:]
	}
	if p.footprint != before {
		m.Account.holdPartial(p.footprint - before)
	}
}

// enlarge moves a message to a larger buffer while memory is plentiful. Otherwise it does so
// only to keep what the owner must parse in one piece.
func (m *Mux) enlarge(p *assembly, need int) {
	size := min(growth*need, p.size, maxContiguous)
	if size > m.Account.plenty() {
		size = min(need, wire.MaxHead)
	}
	if size <= p.footprint {
		return
	}
	larger := NewBuffer(size)
	if p.first != nil {
		larger.Bytes = append(larger.Bytes, p.first.Bytes...)
		p.first.Free()
	}
	p.first, p.last, p.footprint = larger, larger, cap(larger.Bytes)
}

// extend chains a buffer for some of need bytes.
func (m *Mux) extend(p *assembly, need int) {
	size := min(segmentSize, p.size-p.filled)
	if size > m.Account.plenty() {
		size = min(size, 1<<(bits.Len(uint(need))-1))
	}
	p.last.next = NewBuffer(size)
	p.last = p.last.next
	p.footprint += cap(p.last.Bytes)
}

// abandon forgets a call's half-received message, if it has one.
func (m *Mux) abandon(c *Call) {
	if c.partial.size == 0 {
		return
	}
	c.partial.first.Free()
	m.Account.holdPartial(-c.partial.footprint)
	c.partial = assembly{}
	c.wait.leave()
	if m.reserved == c {
		// The reserve goes round the connections.
		m.reserved, m.reserving = nil, false
		m.Account.unreserve()
	}
	if m.waiting.Len() > 0 || m.reserving {
		// By then the owner has counted what it keeps of the message.
		m.conn.Wake()
	}
}
