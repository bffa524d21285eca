package endpoint

import (
	"slices"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// Limits on one connection's undelivered messages, beyond which no large one starts.
const (
	maxUndelivered = 8 << 20
	maxReady       = 4096
)

// reassembly is a connection's large messages on their way in.
type reassembly struct {
	// unfinished holds those that are not complete, oldest first. All but the last
	// have their whole size, so that no message waits for a later one's memory.
	unfinished []*largeMessage
	// filling is the split message whose fragments are arriving.
	filling *largeMessage
	// partsLeft is what is still to come of a split message that goes to Endpoint.Parts.
	partsLeft int
	// starting is the next large message, while it waits for its first memory.
	starting *largeMessage
	// undelivered is the size of them all, complete ones included.
	undelivered int
	wake        func()
	// fetches means that the peer may lend.
	fetches bool
}

// largeMessage is a message that is split over frames, or lent.
type largeMessage struct {
	endpoint *Endpoint
	claim    flow.Claim
	// buffer is as long as the claim allows so far.
	buffer       *bulk.Buffer
	size, filled int
	givenAway    bool

	// pieces is what is left to fetch, which lands from requested on.
	lent      bool
	pieces    []wire.Piece
	store     [wire.MaxPieces]wire.Piece
	requested int
}

var largePool = sync.Pool{New: func() any { return new(largeMessage) }}

func (m *largeMessage) complete() bool { return m.filled == m.size }

// midMessage reports whether the next data frame must be a fragment.
func (e *Endpoint) midMessage() bool { return e.filling != nil || e.partsLeft > 0 }

// mayBegin keeps a paused connection from taking memory that others wait for.
func (e *Endpoint) mayBegin(size int) bool {
	n := len(e.unfinished)
	if n > 0 && len(e.unfinished[n-1].buffer.Bytes) < e.unfinished[n-1].size {
		return false
	}
	return e.unpaused() && e.ready.Len() <= maxReady && len(e.unfinished) <= wire.MaxLends &&
		(e.undelivered == 0 || e.undelivered+size <= maxUndelivered)
}

func (e *Endpoint) beginLarge(frame *arrival) (bool, error) {
	lent := frame.kind == wire.Lend
	start, err := wire.ParseLarge(frame.kind, frame.body, e.limits.MaxMessage)
	switch {
	case err != nil:
		return false, err
	case lent && !e.fetches:
		return false, errLend
	case !e.mayBegin(start.Size):
		e.cancelStart()
		return false, nil
	case e.starting == nil:
		if e.wake == nil {
			e.wake = e.job.Schedule
		}
		m := largePool.Get().(*largeMessage)
		m.endpoint, m.size, m.lent, e.starting = e, start.Size, lent, m
		e.shared.reassembly.Begin(&m.claim, m.size, e.wake)
	}
	m := e.starting
	if !e.grow(m, min(m.size, len(start.Prefix)+1)) {
		return false, nil
	}
	e.starting, e.unfinished, e.undelivered = nil, append(e.unfinished, m), e.undelivered+m.size
	e.ready.Push(arrival{kind: frame.kind, large: m})
	if lent {
		m.pieces, m.requested = m.store[:start.Pieces()], len(start.Prefix)
		for i := range m.pieces {
			m.pieces[i] = start.Piece(i)
		}
	} else {
		e.filling = m
	}
	return e.fill(m, start.Prefix)
}

func (e *Endpoint) cancelStart() {
	m := e.starting
	if m != nil {
		e.starting = nil
		m.recycle()
	}
}

// grow reports whether the buffer now has need bytes. No fetch may be in flight.
func (e *Endpoint) grow(m *largeMessage, need int) bool {
	old := m.buffer
	if old != nil && need <= len(old.Bytes) {
		return true
	}
	if !m.claim.Grow(need) {
		return false
	}
	m.buffer = e.shared.buffers.Get(m.claim.Held())
	if old != nil {
		copy(m.buffer.Bytes, old.Bytes[:m.filled])
		e.shared.buffers.Put(old)
	}
	return true
}

func (e *Endpoint) fill(m *largeMessage, part []byte) (bool, error) {
	if len(part) > m.size-m.filled {
		return false, errOversized
	}
	if !e.grow(m, m.filled+len(part)) {
		return false, nil
	}
	e.advance(m, copy(m.buffer.Bytes[m.filled:], part))
	return true, nil
}

// fetch starts to read the lent messages, in order.
func (e *Endpoint) fetch() {
	for _, m := range e.unfinished {
		for len(m.pieces) > 0 {
			if m.requested == len(m.buffer.Bytes) && (m.filled < m.requested || !e.grow(m, m.requested+1)) {
				return
			}
			piece := &m.pieces[0]
			n := e.qp.fetch(*piece, m)
			if n == 0 {
				return
			}
			m.requested, piece.Addr = m.requested+n, piece.Addr+uint64(n)
			piece.Length -= uint32(n)
			if piece.Length == 0 {
				m.pieces = m.pieces[1:]
			}
		}
	}
}

// fetched says that the bytes of the oldest fetch have landed.
func (m *largeMessage) fetched(n int) {
	m.endpoint.liveness.Heard()
	m.endpoint.advance(m, n)
}

func (e *Endpoint) advance(m *largeMessage, n int) {
	m.filled += n
	e.noteIntake()
	e.gained += n
	if n > 0 {
		e.sinceGain = 0
	}
	if !m.complete() {
		return
	}
	// From here on the message is bounded by its connection alone.
	m.claim.End()
	e.unfinished = slices.DeleteFunc(e.unfinished, func(other *largeMessage) bool { return other == m })
	e.counters.addReceived(e.shared.totals, 1, m.size)
	if !m.lent {
		e.filling = nil
		return
	}
	e.status.Fetched++
	e.counters.Fetched.Add(1)
	e.announce()
}

func (e *Endpoint) dropLarge(m *largeMessage) {
	if !m.givenAway {
		e.shared.buffers.Put(m.buffer)
	}
	e.undelivered -= m.size
	m.recycle()
}

func (m *largeMessage) recycle() {
	m.claim.End()
	*m = largeMessage{}
	largePool.Put(m)
}
