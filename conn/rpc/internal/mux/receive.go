package mux

import (
	"container/list"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Arrival is what a frame has for the owner. Its Kind is zero if that is nothing.
type Arrival struct {
	wire.Header
	// Call is nil for a message of the connection, and for a Call, which the owner may Accept.
	Call *Call
	// Size is that of the whole message.
	Size int
	// Body is valid for as long as the frame, unless it is in Buffer or in the memory that
	// Assemble was given. Until Buffer has been joined it may be only the start, with at
	// least wire.MaxHead bytes.
	Body []byte
	// Buffer, if not nil, now belongs to the owner.
	Buffer *Buffer
	// Partial means that the message has only begun. The owner is to Assemble it or end its call.
	Partial bool
	// Exhausted means that the budget has no room for the message. The owner is to end its call.
	Exhausted bool
}

// receiver is the connection's state for the peer's direction.
type receiver struct {
	// window is the one that the peer was last told, and widest the most that it ever was.
	window, widest int64
	// peerFlight is how much the peer keeps in flight.
	peerFlight int64
	// owing holds each *Call whose peer would need its credit under a smaller window, and
	// waiting each whose half-received message waits for memory.
	owing, waiting list.List
	// overdue means that the credit of those who are owed it must go as soon as it can.
	overdue bool
	// reserved is the call that holds the budget's reserve, and progress when that last moved.
	reserved *Call
	progress time.Duration
	// reserving means that the account holds the reserve or waits for it.
	reserving bool

	// detached means that the next frame is the bytes of a More for the call detachedID.
	detached   bool
	detachedID uint64
	// pinged is the Ping that is yet to be answered, or zero, and pingedAt is when it came.
	pinged   uint64
	pingedAt time.Duration
}

// inbound is the peer's direction of a call.
type inbound struct {
	// Of the cost of what was received, released has been read or been admitted, and the
	// peer has been told of some of that.
	received, released, told int64
	debt, wait               listEntry
	partial                  assembly
	inbox                    inbox
	stopped                  bool
}

// Receive takes a frame, and fills in a zero Arrival. An error means that the peer has
// broken the protocol.
func (m *Mux) Receive(frame []byte, a *Arrival) error {
	if m.detached {
		m.detached = false
		return m.continued(m.detachedID, frame, a)
	}
	h, body, size, err := wire.Parse(frame)
	if err != nil {
		return err
	}
	if h.Kind.OfCall() {
		return m.begun(h, body, size, a)
	}
	switch h.Kind {
	case wire.KindMore:
		if h.Flags&wire.Detached == 0 {
			return m.continued(h.ID, body, a)
		}
		m.detached, m.detachedID = true, h.ID
	case wire.KindCredit:
		return m.credited(h.ID, body)
	case wire.KindWindow:
		return m.setPeerWindow(h.ID)
	case wire.KindFlight:
		m.peerFlight = int64(min(h.ID, MaxFlight))
		m.adjustWindow()
	case wire.KindPing:
		m.pinged, m.pingedAt = h.ID, m.conn.Now()
		m.pacer.peerMarks++
		m.answerPing()
	case wire.KindPong:
		return m.ponged(h.ID, body)
	case wire.KindReady, wire.KindGoAway, wire.KindFatal, wire.KindHello:
		a.Header, a.Body, a.Size = h, body, size
	default:
		return fmt.Errorf("there is no frame of kind %d", h.Kind)
	}
	return nil
}

// answerPing lets one Pong answer all the Pings that came while the link was full.
func (m *Mux) answerPing() {
	if m.pinged != 0 && !m.conn.Full() {
		m.conn.Send(wire.AppendNumber(wire.Header{Kind: wire.KindPong, ID: m.pinged}.Append(m.small[:0]), int64(m.pingedAt)))
		m.pinged = 0
	}
}

var errNoCredit = errors.New("a call sent more than its window without credit")

func (m *Mux) overdrawn(c *Call) bool { return c.received >= c.told+m.widest }

// begun takes the first frame of a call's message.
func (m *Mux) begun(h wire.Header, body []byte, size int, a *Arrival) error {
	c := m.calls[h.ID]
	switch {
	case h.Kind == wire.KindCall && c != nil:
		return fmt.Errorf("two calls have the id %d", h.ID)
	case h.Kind == wire.KindCall:
	case c == nil, c.stopped && h.Kind != wire.KindCancel:
		return nil
	case (h.Kind == wire.KindData || h.Kind != wire.KindBulk && size > freeSize) && m.overdrawn(c):
		return errNoCredit
	case h.Kind != wire.KindBulk:
		m.abandon(c)
		c.received += int64(messageCost + len(body))
		if h.Kind != wire.KindData && !h.Last() && size == len(body) {
			m.advance(c)
		}
	}
	a.Header, a.Call, a.Body, a.Size, a.Partial = h, c, body, size, size > len(body)
	return nil
}

// Accept opens the call that an arrival starts.
func (m *Mux) Accept(c *Call, a *Arrival, owner Owner) {
	m.Open(c, a.ID, owner)
	c.received, a.Call = int64(messageCost+len(a.Body)), c
	if !a.Partial && !a.Last() {
		m.advance(c)
	}
}

// StopReceiving ignores all but a Cancel from now on. What the call has received whole can
// still be read, and no longer counts against the budget.
func (m *Mux) StopReceiving(c *Call) {
	if c.stopped {
		return
	}
	c.stopped = true
	c.debt.leave()
	m.abandon(c)
	if c.inbox.footprint > 0 {
		m.Account.Hold(-c.inbox.footprint)
		m.admit()
	}
}
