// Package session runs the messages of an established link, managed or raw, behind
// one type: its turns and ticks, retained messages, and what is left at its end.
// Everything here is for the loop alone, unless a comment says otherwise.
package session

import (
	"cmp"
	"crypto/tls"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/backlog"
	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging/budget"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/qp"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/resume"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/secure"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/shm"
	"github.com/rdmareactor/rdmareactor/conn/internal/raw"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

const (
	// MinHeartbeat is the shortest heartbeat timeout, so that no peer can make us spin.
	MinHeartbeat = 300 * time.Millisecond
	// Bounds of the period of a tick.
	slowestTick = time.Second
	fastestTick = 10 * time.Millisecond
)

// Config is the part of conn.Config that concerns this package, with its defaults
// filled in.
type Config struct {
	MaxRetained, ReadThreshold     int
	HeartbeatTimeout, StallTimeout time.Duration
	AllowMutualPause               bool
	// AlwaysLends means that the application has set ReadThreshold itself.
	AlwaysLends  bool
	MaxBacklog   int
	BreakTimeout time.Duration
	TLS          *tls.Config
}

// Owner is the connection that a session belongs to. Its first four methods call
// the application, and are called only from Turn and Finish.
type Owner interface {
	Message([]byte)
	Writable()
	// PeerClosed reports whether the application will close our direction itself.
	// With tell false, the application is not called.
	PeerClosed(tell bool) (closesItself bool)
	// PeerDraining is PeerClosed for the peer's request that we close.
	PeerDraining(tell bool) (closesItself bool)
	// CloseUnasked closes our direction for an application that will not.
	CloseUnasked()
	// PathChanged says that messages have moved to shared memory, or back.
	PathChanged(sharedMemory bool)
	State() fsm.State
	Fire(fsm.Event, error)
	// Schedule asks for a turn.
	Schedule()
	// GiveWay is that of messaging.Owner.
	GiveWay() bool
}

// Shared is what the sessions of one reactor have in common.
type Shared struct {
	loop     *loop.Loop
	clock    func() time.Duration
	messages messaging.Shared
	rings    *shm.Shared
	resumes  resume.Shared
	tickers  loop.Tickers
}

// NewShared may be called anywhere.
func NewShared(e *engine.Engine) *Shared {
	return &Shared{loop: e.Loop(), clock: e.Loop().Elapsed, rings: shm.NewShared(e.Loop(), e.Config().SharedMemory), messages: messaging.Shared{
		Buffers: bulk.NewCache(e.Loop()), Reassembly: budget.New(e.Config().MaxReassembly), Counters: &e.Metrics().Counters,
	}}
}

// Buffers returns the cache of ordinary memory. It may be called anywhere.
func (s *Shared) Buffers() *bulk.Cache { return s.messages.Buffers }

// protocol is the part of a session in which managed and raw ones differ.
type protocol interface {
	Deliver()
	Send(closing bool) (drained bool)
	Tick(elapsed time.Duration) error
	EndedCleanly() bool
	Progress() uint64
}

// Session is a connection's messages from one OnOpen to its OnClose.
type Session struct {
	shared *Shared
	owner  Owner
	// link is nil during a break.
	link   *connect.Link
	limits *path.Limits
	queue  *backlog.Queue
	gate   backlog.Gate
	// protocol is either managed or raw.
	protocol protocol
	managed  *messaging.Session
	raw      *raw.Session
	// These are the paths that a managed session may have above its link's.
	local  *shm.Path
	resume *resuming
	secure *secure.Path
	rings  int32

	stopTicks func()
	// deliversFirst tells who got the first use of the backlog's latest room.
	deliversFirst bool
	// closeWhenIdle means that our direction closes as soon as the application holds nothing.
	closeWhenIdle bool
	inCallback    bool
}

// New returns a session for a link that has just been established.
func New(shared *Shared, owner Owner, link *connect.Link, queue *backlog.Queue) *Session {
	return &Session{shared: shared, owner: owner, link: link, limits: &link.Limits, queue: queue, gate: backlog.Gate{Pauses: &queue.Pauses, Clock: shared.clock}}
}

// Start takes over the link's events, and counts what arrives in received. With TLS,
// the owner gets the event Establish after the handshake.
func (s *Session) Start(cfg *Config, received *messaging.Counters) {
	l, period := s.link, min(slowestTick, cfg.StallTimeout/4)
	s.gate.Limit = cfg.MaxRetained
	if l.Raw != nil {
		s.raw = &raw.Session{
			Queue: s.queue, Gate: &s.gate, Path: l.Raw, Message: parts{s}.Message,
			Totals: s.shared.messages.Counters, Messages: &received.Messages, Bytes: &received.Bytes,
		}
		s.protocol = s.raw
		s.queue.Attach(s.raw)
		s.handOver(cfg, parts{s})
	} else {
		s.startManaged(cfg, received)
		period = s.managed.TickPeriod(period)
	}
	if s.resume != nil {
		period = min(period, s.resume.TickPeriod())
	}
	s.stopTicks = s.shared.tickers.Subscribe(s.shared.loop, max(fastestTick, period), s.tick)
}

func (s *Session) startManaged(cfg *Config, received *messaging.Counters) {
	terms := cfg.terms(s.link)
	top, notify := s.stack(cfg, terms.MaxDelay())
	if terms.Limits = s.limits; s.limits.MessagesOnly != "" {
		terms.Fetches, terms.LendFrom = false, 0
	}
	if s.resume != nil {
		// Silence ends only a link, and the path watches for it.
		terms.PeerTimeout, terms.Heartbeat = 0, 0
	}
	s.managed = messaging.New(terms, &s.shared.messages, parts{s}, s.queue, &s.gate, received, top)
	s.protocol = s.managed
	s.managed.Stagger(s.shared.loop.Random().Float64())
	notify(s.managed)
}

// Limits says what the session can send.
func (s *Session) Limits() *path.Limits { return s.limits }

// Open lets the messages flow.
func (s *Session) Open() {
	if s.secure != nil {
		s.secure.Open()
	}
}

// terms combines the config with what a link has agreed.
func (c *Config) terms(l *connect.Link) messaging.Config {
	terms := messaging.Config{
		Fetches: l.Fetches(), PeerTimeout: c.HeartbeatTimeout, Heartbeat: c.HeartbeatTimeout,
		StallTimeout: c.StallTimeout, AllowMutualPause: c.AllowMutualPause,
	}
	if l.Peer.Reads && l.ResponderDepth > 0 && l.Limits.Device.Capabilities.Windows {
		terms.LendFrom = c.ReadThreshold
	}
	if l.Peer.Heartbeat > 0 {
		theirs := max(l.Peer.Heartbeat, MinHeartbeat)
		terms.Heartbeat = min(cmp.Or(c.HeartbeatTimeout, theirs), theirs)
	}
	return terms
}

// running is false once the link has stopped, unless the session goes on without it.
func (s *Session) running() bool {
	if s.resume != nil {
		return s.owner.State() != fsm.Flushing
	}
	return s.link.QP.Sending()
}

func (s *Session) tick(elapsed time.Duration) {
	if !s.running() {
		return
	}
	s.queue.Tick()
	var err error
	if s.resume != nil && !s.resume.Flowing() {
		err = s.tickInBreak(elapsed)
	} else {
		err = s.protocol.Tick(elapsed)
	}
	if err != nil {
		s.owner.Fire(fsm.Timeout, err)
	}
}

// Turn delivers what it can, and then posts what the application has sent. If a
// callback does not return, the next turn goes on behind it.
func (s *Session) Turn() {
	if s.inCallback = false; s.resume != nil || s.secure != nil {
		s.advanceState()
	}
	if s.running() {
		s.deliver()
	}
	if s.resume != nil && s.EndedCleanly() {
		s.resume.End()
	}
	if s.running() && s.protocol.Send(s.owner.State() == fsm.Draining) {
		s.owner.Fire(fsm.Drain, nil)
	}
}

// advanceState raises the events that lead to a callback, which a path cannot do in
// the middle of a frame.
func (s *Session) advanceState() {
	switch state := s.owner.State(); {
	case state == fsm.Securing && s.TLS() != nil:
		s.owner.Fire(fsm.Establish, nil)
	case state == fsm.Suspended && s.resume.Flowing():
		s.endLingering()
		s.owner.Fire(fsm.Resume, nil)
	}
}

// deliver lets OnMessage and OnWritable go first in turn when the backlog has room
// again. Either can fill it, which on an accepted connection shuts the other out.
func (s *Session) deliver() {
	s.closeIfIdle()
	s.gate.BeginTurn()
	if s.queue.HadRoom() {
		s.deliversFirst = !s.deliversFirst
		if s.deliversFirst {
			s.protocol.Deliver()
		}
		if s.queue.Writable() {
			s.owner.Writable()
		}
	}
	s.protocol.Deliver()
	if s.gate.OutOfTime() {
		s.owner.Schedule()
	}
	s.closeIfIdle()
}

// EndedCleanly reports whether a disconnect now would lose nothing.
func (s *Session) EndedCleanly() bool { return s.protocol.EndedCleanly() }

// Arrival describes the raw message that is being delivered. It reports false on a
// managed connection.
func (s *Session) Arrival() (qp.Arrival, bool) {
	if s.raw == nil {
		return qp.Arrival{}, false
	}
	return s.raw.Current, true
}

// Discard stops delivery for good.
func (s *Session) Discard() { s.gate.Discard() }

// Stop comes before the link is closed, and after the backlog has begun to refuse.
func (s *Session) Stop() {
	s.stopTicks()
	s.queue.Detach()
	if s.resume != nil {
		s.endLingering()
	}
	if s.secure != nil {
		s.secure.Stop()
	}
}

// Destroyed says that the queue pair is gone. What has arrived is then delivered in
// spite of any pause, and before the ops that are left are failed.
func (s *Session) Destroyed() {
	if s.local != nil {
		s.local.Stop()
	}
	s.gate.End()
	s.queue.LaterUntil(s.deliverRest)
}

// deliverRest delivers a turn's worth of what is left, and reports whether that was all.
func (s *Session) deliverRest() bool {
	s.gate.BeginTurn()
	s.protocol.Deliver()
	return !s.gate.OutOfTime()
}

// Finish fails a turn's worth of the backlog, and reports whether the session has
// ended. It follows Destroyed, and takes the place of Turn.
func (s *Session) Finish(failure error) bool {
	s.inCallback = false
	if !s.queue.Discard(failure) || !s.queue.RunCallbacks() {
		return false
	}
	if s.managed != nil {
		s.managed.Close()
	}
	if s.secure != nil {
		s.secure.Close()
	}
	if s.resume != nil {
		s.resume.Close()
	}
	return true
}

// parts is a session as its protocol and a raw queue pair see it.
type parts struct{ *Session }

func (p parts) Message(message []byte) {
	p.inCallback = true
	p.owner.Message(message)
	p.inCallback = false
}

func (p parts) Schedule()             { p.owner.Schedule() }
func (p parts) GiveWay() bool         { return p.owner.GiveWay() }
func (p parts) Writable()             { p.owner.Schedule() }
func (parts) Frame(*path.Frame) error { return nil }

func (p parts) Failed(cause error) {
	if p.link != nil {
		p.link.Failed(cause)
	} else {
		p.owner.Fire(fsm.Fail, cause)
	}
}
