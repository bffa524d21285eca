package mux

import (
	"container/list"
	"errors"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

const (
	// maxPiece keeps a piece in the processor's cache on its way.
	maxPiece = 256 << 10
	// MaxOneSided is the largest piece of a Write or a Read, which nothing copies.
	MaxOneSided = 1 << 20
	// maxWoken is how many senders may have been woken and not yet have run. With more, the
	// Go scheduler would choose among them, and it is not fair.
	maxWoken = 32
	// roundSize is about what the allowances of all waiting calls add up to, so that with
	// thousands of them each has its next turn soon.
	roundSize = 8 << 20
	// One run of the scheduler sends no more than this before other work has a turn.
	piecesPerRun, bytesPerRun = 256, 2 << 20
)

// sender decides what goes next. The calls that are ready take turns of one piece. Between
// its turns, and at its start, a call may send a little ahead of them.
type sender struct {
	pacer Pacer
	// Each *Call that has messages queued is in one of these. The starved lack credit.
	ready, starved list.List
	woken          int
	// leader, if not nil, is sending a request or a reply, and has every other turn. With equal
	// turns all would finish last, and this direction would then rest during their answers.
	leader      *Call
	leadersTurn bool
	// passed counts the bytes that have gone ahead since the last turn.
	passed int

	peerWindow         int64
	maxPiece, lendFrom int
	// piece is the size of a turn now, and maxWhole that of a message that needs none.
	piece, maxWhole int
	// toldFlight is the pacer's limit as the peer knows it.
	toldFlight   int
	pings, pongs uint64
}

// mayPass reports whether a message may go without waiting for a turn.
func (m *Mux) mayPass(c *Call, size int) bool {
	if m.conn.Full() {
		return false
	}
	if m.ready.Len() == 0 && m.woken == 0 && m.pacer.mayCarry() {
		return true
	}
	size += wire.HeaderSize
	limit := m.pacer.Limit()
	if size > c.allowance || m.passed >= limit || m.pacer.inFlight() >= 2*limit {
		return false
	}
	c.allowance -= size
	m.passed += size
	return true
}

// schedule puts a call where its first message belongs.
func (m *Mux) schedule(c *Call) {
	switch {
	case len(c.queue) == 0:
		c.turn.leave()
	case m.credit(c) <= 0 && c.queue[0].needsCredit():
		c.turn.join(&m.starved, c)
	default:
		c.turn.join(&m.ready, c)
	}
}

// pump gives turns for as long as the link has room.
func (m *Mux) pump() {
	start := m.pacer.sent
	for pieces := 0; m.ready.Len() > 0 && m.woken < maxWoken && !m.conn.Full(); pieces++ {
		if m.pacer.needsMark() {
			m.ping()
		}
		if !m.pacer.mayCarry() {
			return
		}
		if pieces == piecesPerRun || m.pacer.sent-start >= bytesPerRun {
			m.conn.Wake()
			return
		}
		m.takeTurn(m.nextTurn())
		if m.pacer.markDue() {
			m.ping()
		}
	}
}

// nextTurn returns the call whose turn it is.
func (m *Mux) nextTurn() *Call {
	if m.leadersTurn && m.leader != nil && m.leader.turn.in == &m.ready {
		m.leadersTurn = false
		return m.leader
	}
	m.leadersTurn = true
	c := front(&m.ready)
	kind := c.queue[0].Kind
	if m.leader == nil && kind != wire.KindData && kind != wire.KindBulk {
		m.leader = c
	}
	return c
}

// endLead follows the end of a call's first message.
func (m *Mux) endLead(c *Call) {
	if m.leader == c {
		m.leader = nil
	}
}

func (m *Mux) takeTurn(c *Call) {
	size := m.piece
	m.pacer.OneSided = c.queue[0].OneSided
	if m.pacer.OneSided {
		size = min(m.pacer.Piece(), MaxOneSided)
	}
	if c.queue[0].needsCredit() {
		credit := m.credit(c)
		if credit <= 0 {
			// The window has shrunk.
			m.schedule(c)
			return
		}
		size = int(min(int64(size), max(credit, minPiece)))
	}
	m.passed = 0
	m.ready.MoveToBack(c.turn.element)
	if m.sendPiece(c, size) {
		m.finishMessage(c)
	}
	m.schedule(c)
}

func (m *Mux) finishMessage(c *Call) {
	msg := c.queue[0]
	c.queue = slices.Delete(c.queue, 0, 1)
	msg.end(true)
	m.endLead(c)
	// All who have been woken can use theirs within twice the limit.
	c.allowance = min(m.pacer.Limit()/maxWoken, MaxInline, max(minPiece, roundSize/m.ready.Len()))
	if !msg.awaited {
		return
	}
	if msg.Kind == wire.KindData && !c.woken {
		c.woken = true
		m.woken++
	}
	c.Owner.Sent(msg.Kind)
}

// Resumed reports that the sender of a Data message has seen it leave.
func (m *Mux) Resumed(c *Call) {
	if c.woken {
		c.woken = false
		m.woken--
		m.pump()
	}
}

func (m *Mux) ping() {
	m.pings++
	m.pacer.Mark(m.conn.Now())
	m.SendNow(wire.Header{Kind: wire.KindPing, ID: m.pings}, nil)
}

func (m *Mux) ponged(number uint64, body []byte) error {
	arrived, _, err := wire.CutNumber(body)
	if err != nil || number > m.pings {
		return errors.New("a Pong answers no Ping, or has no time")
	}
	draining := m.pacer.draining
	for now := m.conn.Now(); m.pongs < number; m.pongs++ {
		m.pacer.Confirm(now, time.Duration(arrived))
	}
	if !draining && m.pacer.draining && m.pacer.sent > m.pacer.marked {
		// The link is empty only when these have arrived too.
		m.ping()
	}
	m.resize()
	m.pump()
	return nil
}

// resize follows the pacer.
func (m *Mux) resize() {
	m.piece = min(m.pacer.Piece(), m.maxPiece)
	if m.lendFrom > 0 && !m.pacer.shortTrip(m.piece) {
		m.piece = min(m.piece, max(minPiece, m.lendFrom-frameOverhead))
	}
	m.maxWhole = min(m.piece, MaxInline)
	limit := m.pacer.Limit()
	if limit > m.toldFlight*5/4 || limit < m.toldFlight/2 {
		m.toldFlight = limit
		m.SendNow(wire.Header{Kind: wire.KindFlight, ID: uint64(limit)}, nil)
	}
}

func (m *Mux) credited(id uint64, body []byte) error {
	released, _, err := wire.CutNumber(body)
	c := m.calls[id]
	if err != nil || c == nil {
		return err
	}
	c.peerReleased = max(c.peerReleased, released)
	m.schedule(c)
	m.pump()
	return nil
}

func (m *Mux) setPeerWindow(window uint64) error {
	if window < minWindow || window > MaxWindow {
		return errors.New("a Window is out of range")
	}
	wider := int64(window) > m.peerWindow
	m.peerWindow = int64(window)
	for wider && m.starved.Len() > 0 {
		c := front(&m.starved)
		c.turn.join(&m.ready, c)
	}
	m.pump()
	return nil
}
