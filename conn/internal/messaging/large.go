package messaging

import (
	"slices"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging/budget"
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
	// starting is the next large message, while it waits for its first memory.
	starting *largeMessage
	// undelivered is the size of them all, complete ones included.
	undelivered int
	wake        func()
}

// largeMessage is a message that is split over frames, or lent.
type largeMessage struct {
	session *Session
	claim   budget.Claim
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

// mayBegin keeps a paused connection from taking memory that others wait for.
func (s *Session) mayBegin(size int) bool {
	if n := len(s.unfinished); n > 0 && len(s.unfinished[n-1].buffer.Bytes) < s.unfinished[n-1].size {
		return false
	}
	return s.gate.Open() && s.ready.Len() <= maxReady && len(s.unfinished) <= wire.MaxLends &&
		(s.undelivered == 0 || s.undelivered+size <= maxUndelivered)
}

func (s *Session) beginLarge(frame *arrival) (bool, error) {
	lent := frame.kind == wire.Lend
	start, err := wire.ParseLarge(frame.kind, frame.body, s.cfg.Limits.MaxMessage)
	switch {
	case err != nil:
		return false, err
	case lent && !s.cfg.Fetches:
		return false, errLend
	case !s.mayBegin(start.Size):
		s.cancelStart()
		return false, nil
	case s.starting == nil:
		if s.wake == nil {
			s.wake = s.owner.Schedule
		}
		m := largePool.Get().(*largeMessage)
		m.session, m.size, m.lent, s.starting = s, start.Size, lent, m
		s.shared.Reassembly.Begin(&m.claim, m.size, s.wake)
	}
	m := s.starting
	if !s.grow(m, min(m.size, len(start.Prefix)+1)) {
		return false, nil
	}
	s.starting, s.unfinished, s.undelivered = nil, append(s.unfinished, m), s.undelivered+m.size
	s.ready.Push(arrival{kind: frame.kind, large: m})
	if lent {
		m.pieces, m.requested = m.store[:start.Pieces()], len(start.Prefix)
		for i := range m.pieces {
			m.pieces[i] = start.Piece(i)
		}
	} else {
		s.filling = m
	}
	return s.fill(m, start.Prefix)
}

func (s *Session) cancelStart() {
	if m := s.starting; m != nil {
		s.starting = nil
		m.recycle()
	}
}

// grow reports whether the buffer now has need bytes. No fetch may be in flight.
func (s *Session) grow(m *largeMessage, need int) bool {
	old := m.buffer
	if old != nil && need <= len(old.Bytes) {
		return true
	}
	if !m.claim.Grow(need) {
		return false
	}
	m.buffer = s.shared.Buffers.Get(m.claim.Held())
	if old != nil {
		copy(m.buffer.Bytes, old.Bytes[:m.filled])
		s.shared.Buffers.Put(old)
	}
	return true
}

func (s *Session) fill(m *largeMessage, part []byte) (bool, error) {
	if len(part) > m.size-m.filled {
		return false, errOversized
	}
	if !s.grow(m, m.filled+len(part)) {
		return false, nil
	}
	s.advance(m, copy(m.buffer.Bytes[m.filled:], part))
	return true, nil
}

// fetch starts to read the lent messages, in order.
func (s *Session) fetch() {
	for _, m := range s.unfinished {
		for len(m.pieces) > 0 {
			if m.requested == len(m.buffer.Bytes) && (m.filled < m.requested || !s.grow(m, m.requested+1)) {
				return
			}
			piece := &m.pieces[0]
			n := s.oneSided.Fetch(*piece, m.buffer, m.requested, m)
			if n == 0 {
				return
			}
			m.requested, piece.Addr = m.requested+n, piece.Addr+uint64(n)
			if piece.Length -= uint32(n); piece.Length == 0 {
				m.pieces = m.pieces[1:]
			}
		}
	}
}

// Fetched implements path.Fetcher.
func (m *largeMessage) Fetched(n int) {
	m.session.sinceHeard = 0
	m.session.advance(m, n)
}

func (s *Session) advance(m *largeMessage, n int) {
	m.filled += n
	s.noteIntake()
	if s.gained += n; n > 0 {
		s.sinceGain = 0
	}
	if !m.complete() {
		return
	}
	// From here on the message is bounded by its connection alone.
	m.claim.End()
	s.unfinished = slices.DeleteFunc(s.unfinished, func(other *largeMessage) bool { return other == m })
	s.countReceived(1, m.size)
	if !m.lent {
		s.filling = nil
		return
	}
	s.status.Fetched++
	s.counters.Fetched.Add(1)
	s.announce()
}

func (s *Session) dropLarge(m *largeMessage) {
	if !m.givenAway {
		s.shared.Buffers.Put(m.buffer)
	}
	s.undelivered -= m.size
	m.recycle()
}

func (m *largeMessage) recycle() {
	m.claim.End()
	*m = largeMessage{}
	largePool.Put(m)
}
