// Package mux carries the messages of many calls over one connection. It owns the frames,
// the windows and the order of sending, and is the same at both ends.
//
// It does no I/O, has no goroutine and takes no lock of its own: its owner gives it a connection
// and a clock, and calls one method at a time.
package mux

import (
	"container/list"
	"iter"
	"maps"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// Conn is the connection below a Mux, which delivers frames whole and in order.
type Conn interface {
	// Send takes a copy of a frame, even if the link is full.
	Send(frame []byte)
	// Full reports whether the link wants no more. Poll is to be called when that ends.
	Full() bool
	// Wake asks for a call of Poll. It may be called from any goroutine.
	Wake()
	// Now reads a clock that never goes back.
	Now() time.Duration
}

// Config describes a Mux.
type Config struct {
	Conn   Conn
	Budget *Budget
	// MaxFrame is the most that the link takes at once, and at least 8 KiB.
	MaxFrame int
	// LendFrom is the size from which a frame costs the link a round trip, or zero.
	LendFrom int
}

// Mux is one end of a connection.
type Mux struct {
	// Account is for the owner to count what it keeps of the messages.
	Account Account
	conn    Conn
	calls   map[uint64]*Call
	sender
	receiver
	// small is room for the frames that need no more.
	small [256]byte
}

// Owner is who a Call belongs to.
type Owner interface {
	// Sent reports that a message for which Send returned false has all left. It may
	// Close the call, and must not send. After a Data message, Resumed must follow soon.
	Sent(wire.Kind)
}

// Call is the state of one call. It may be opened again once it has been closed.
type Call struct {
	ID    uint64
	Owner Owner
	open  bool
	outbound
	inbound
}

// Init prepares a Mux, which must not be copied afterwards.
func (m *Mux) Init(cfg Config) {
	m.conn, m.calls = cfg.Conn, make(map[uint64]*Call)
	m.Account.budget, m.Account.wake = cfg.Budget, cfg.Conn.Wake
	m.maxPiece, m.lendFrom = min(maxPiece, cfg.MaxFrame-frameOverhead), cfg.LendFrom
	m.peerWindow, m.window, m.widest = InitialWindow, InitialWindow, InitialWindow
	m.toldFlight = initialFlight
	m.resize()
}

// Open adds a call, with an id that no other has.
func (m *Mux) Open(c *Call, id uint64, owner Owner) {
	*c = Call{ID: id, Owner: owner, open: true}
	c.allowance = m.maxWhole
	m.calls[id] = c
}

// Close drops what a call has not sent, and ignores its frames from now on. Its whole
// messages can still be read.
func (m *Mux) Close(c *Call) {
	if !c.open {
		return
	}
	m.Drop(c)
	m.StopReceiving(c)
	c.open = false
	delete(m.calls, c.ID)
}

// Len returns the number of open calls.
func (m *Mux) Len() int { return len(m.calls) }

// Calls yields the open calls, which may be closed meanwhile.
func (m *Mux) Calls() iter.Seq[*Call] { return maps.Values(m.calls) }

// Poll does what was waiting for the link or the budget.
func (m *Mux) Poll() {
	m.answerPing()
	m.payDebts()
	m.admit()
	m.pump()
}

// SendNow sends a frame out of turn. It is for the few small ones that end or refuse a
// call, or belong to none. They cost no credit, so no message of that call may follow.
func (m *Mux) SendNow(h wire.Header, body []byte) {
	m.conn.Send(append(h.Append(m.small[:0]), body...))
}

// listEntry is a call's membership of one of several lists.
type listEntry struct {
	in      *list.List
	element *list.Element
}

func (p *listEntry) join(l *list.List, c *Call) {
	if p.in != l {
		p.leave()
		p.in, p.element = l, l.PushBack(c)
	}
}

func (p *listEntry) leave() {
	if p.in != nil {
		p.in.Remove(p.element)
		*p = listEntry{}
	}
}

func front(l *list.List) *Call { return l.Front().Value.(*Call) }
