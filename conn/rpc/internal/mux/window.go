package mux

import (
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Each call of a connection may send one window beyond what its receiver has released. The
// receiver sets the window for them all, so a smaller one takes back credit that is unused.
const (
	InitialWindow = 256 << 10
	MaxWindow     = 2 * MaxFlight
	minWindow     = 16 << 10
	// windowsInPlenty is how many calls can fill their windows before memory is short.
	windowsInPlenty = 8
)

// adjustWindow gives one call enough to fill the link, as far as memory allows.
func (m *Mux) adjustWindow() {
	want := max(InitialWindow, min(3*m.peerFlight, MaxWindow))
	want = max(minWindow, min(want, int64(m.Account.plenty()/windowsInPlenty)))
	narrower := want <= m.window/2 || want == minWindow && m.window > minWindow
	// A full link must not collect Windows for a peer that does not read.
	if !narrower && (want < m.window*3/2 || m.conn.Full()) {
		return
	}
	m.window, m.widest = want, max(m.widest, want)
	m.SendNow(wire.Header{Kind: wire.KindWindow, ID: uint64(want)}, nil)
	m.overdue = m.overdue || narrower
	m.payDebts()
}

// advance releases all that a call has received, unless some of it is unread or its
// half-received message must wait for memory.
func (m *Mux) advance(c *Call) {
	if c.stopped || c.inbox.chunks.Len() > 0 || c.wait.in != nil {
		return
	}
	p := &c.partial
	if p.size > 0 && p.into == nil && c != m.reserved && c.messageEnd() > c.told+minWindow && m.Account.plenty() <= 0 {
		c.wait.join(&m.waiting, c)
		m.admit()
		return
	}
	m.release(c, c.received)
}

func (c *Call) messageEnd() int64 { return c.received + int64(c.partial.size-c.partial.filled) }

func (m *Mux) release(c *Call, upTo int64) {
	c.released = max(c.released, upTo)
	owed := c.released - c.told
	p := &c.partial
	needless := p.size > 0 && p.header.Last() && c.messageEnd() <= c.told+m.window
	due := owed >= m.window/4 && !needless
	if due && !m.conn.Full() {
		m.sendCredit(c)
	} else if owed >= minWindow/4 {
		c.debt.join(&m.owing, c)
		m.overdue = m.overdue || due
	}
}

// payDebts sends the credit that could not wait for the usual step, or found the link full.
func (m *Mux) payDebts() {
	for m.overdue && m.owing.Len() > 0 && !m.conn.Full() {
		m.sendCredit(front(&m.owing))
	}
	m.overdue = m.overdue && m.owing.Len() > 0
}

func (m *Mux) sendCredit(c *Call) {
	c.debt.leave()
	c.told = c.released
	m.conn.Send(wire.AppendNumber(wire.Header{Kind: wire.KindCredit, ID: c.ID}.Append(m.small[:0]), c.told))
}

// admit lets the messages that wait for memory go on, in the order of their arrival.
func (m *Mux) admit() {
	for m.waiting.Len() > 0 {
		c := front(&m.waiting)
		upTo := c.received
		if m.Account.plenty() <= 0 {
			m.reserving = true
			if m.reserved != nil || !m.Account.reserve() {
				return
			}
			m.reserved, m.progress, upTo = c, m.conn.Now(), c.messageEnd()
		}
		c.wait.leave()
		m.release(c, upTo)
	}
	if m.reserving && m.reserved == nil {
		m.reserving = false
		m.Account.unreserve()
	}
}

// Reserved returns the call that holds the budget's reserve, if any, and for how long it
// has had no bytes. The messages of other connections may be waiting for it.
func (m *Mux) Reserved() (c *Call, idle time.Duration) {
	if m.reserved == nil {
		return nil, 0
	}
	return m.reserved, m.conn.Now() - m.progress
}
