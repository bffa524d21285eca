// Package messaging turns a path's frames into messages, as docs/protocol.md lays
// out: packing and splitting, reassembly, delivery, heartbeats and the close. It
// does no I/O and reads no clock. Everything here is for the loop alone, unless a
// comment says otherwise.
package messaging

import (
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/backlog"
	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging/budget"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/tracing"
)

// Owner is the connection that a session belongs to.
type Owner interface {
	// These three call the application, and are called only by Deliver. If one of
	// them does not return, the next Deliver goes on behind it.
	Message([]byte)
	PeerClosed()
	CloseRequested()
	// Schedule asks for a turn, which is Deliver and then Send.
	Schedule()
	// GiveWay reports whether woken goroutines are to run first. A turn then follows.
	GiveWay() bool
	Failed(cause error)
}

// Shared is what the sessions of one loop have in common.
type Shared struct {
	Buffers    *bulk.Cache
	Reassembly *budget.Budget
	Counters   *tracing.Counters
	// keptFrames counts the sessions that hold a frame open between turns.
	keptFrames int
	// Scratch space for lending a message.
	whole  [1]path.Slice
	pieces [wire.MaxPieces]wire.Piece
}

// Counters outlast a session, and any goroutine may read them.
type Counters struct {
	Messages, Bytes atomic.Uint64
	Lent, Fetched   atomic.Uint64
}

// Config is the terms of a session.
type Config struct {
	Limits *path.Limits
	// LendFrom is the size from which a message is lent, and zero for never.
	LendFrom int
	// Fetches means that the peer may lend.
	Fetches bool
	// PeerTimeout is the maximum time without a sign of the peer, and Heartbeat the
	// shorter of that and the peer's own. Zero means that there is none.
	PeerTimeout, Heartbeat time.Duration
	StallTimeout           time.Duration
	AllowMutualPause       bool
}

// Session is both directions of a managed connection's messages.
type Session struct {
	cfg      Config
	shared   *Shared
	owner    Owner
	queue    *backlog.Queue
	gate     *backlog.Gate
	counters *Counters

	path path.Path
	// oneSided is nil if the path cannot reach registered memory.
	oneSided path.OneSided
	status   path.Status
	// progress grows whenever data moves, in either direction.
	progress uint64

	sender
	receiver
	timers
}

// New starts a session on a path, whose events must go to it from now on.
func New(cfg Config, shared *Shared, owner Owner, queue *backlog.Queue, gate *backlog.Gate, counters *Counters, p path.Path) *Session {
	s := &Session{cfg: cfg, shared: shared, owner: owner, queue: queue, gate: gate, counters: counters, path: p}
	s.oneSided, _ = p.(path.OneSided)
	queue.Attach(s)
	return s
}

// Writable implements path.Events.
func (s *Session) Writable() { s.owner.Schedule() }

// Failed implements path.Events.
func (s *Session) Failed(cause error) { s.owner.Failed(cause) }

func (s *Session) announce() {
	s.path.Announce(s.status)
	s.owner.Schedule()
}

// Send gives the path what it will take. With closing, Fin follows the backlog, and
// the result is whether both directions have ended and the path may disconnect.
func (s *Session) Send(closing bool) (drained bool) {
	s.starved = false
	if s.oneSided != nil {
		// Fetches go before the backlog, which may itself be waiting for the peer.
		if len(s.unfinished) > 0 {
			s.fetch()
		}
		s.oneSided.Resume()
	}
	if s.owesProgress {
		s.owesProgress = false
		s.status.Flags ^= wire.Progress
		s.path.Announce(s.status)
	}
	empty := s.queue.Drain()
	if closing && empty && !s.finSent {
		s.finSent = s.sendEmpty(wire.Fin)
	}
	idle := s.path.Flush(s.hints(closing))
	return closing && idle && s.EndedCleanly()
}

func (s *Session) hints(closing bool) path.Hints {
	waiting := s.lent > 0 || (s.finSent && !s.finAcked) || s.status.Flags&wire.WantsProgress != 0
	return path.Hints{Waiting: waiting, Behind: s.gate.Any() || s.arrived.Len() > 0, Closing: closing}
}

// EndedCleanly reports whether a disconnect now would lose nothing.
func (s *Session) EndedCleanly() bool { return s.finAcked && s.status.Flags&wire.FinAck != 0 }

// Acknowledged reports whether the peer has delivered everything that we sent, and our Fin.
func (s *Session) Acknowledged() bool { return s.finAcked }

// Progress returns a number that changes whenever data moves, in either direction.
func (s *Session) Progress() uint64 { return s.progress }

// AskForProgress has the peer report from now on how it gets on with our data. A slow
// reader frees a credit too rarely for that to show.
func (s *Session) AskForProgress() {
	if s.status.Flags&wire.WantsProgress == 0 {
		s.status.Flags |= wire.WantsProgress
		s.announce()
	}
}

// noteIntake follows work on the peer's data.
func (s *Session) noteIntake() {
	s.progress++
	if s.peerFlags&wire.WantsProgress != 0 {
		s.owesProgress = true
	}
}

// Close drops what was not delivered, once the path has let go of all memory.
func (s *Session) Close() {
	for ; s.ready.Len() > 0; s.ready.Drop() {
		s.discard(s.ready.Front())
	}
	for s.arrived.Len() > 0 {
		s.path.Release(s.arrived.Pop().buffer)
	}
	s.cancelStart()
	s.unfinished, s.filling = nil, nil
}
