// Package endpoint is the data plane. An [Endpoint] takes an open connection's messages
// from its [Backlog] to its [QP] and back, as docs/protocol.md lays out. Everything here is
// for the loop alone, unless a comment says otherwise.
package endpoint

import (
	"crypto/tls"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/resume"
	"github.com/rdmareactor/rdmareactor/conn/internal/secure"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// Config is the part of conn.Config that concerns an endpoint, with its defaults filled in.
type Config struct {
	MaxRetained, ReadThreshold     int
	HeartbeatTimeout, StallTimeout time.Duration
	AllowMutualPause               bool
	// AlwaysLends means that the application has set ReadThreshold itself.
	AlwaysLends  bool
	BreakTimeout time.Duration
	TLS          *tls.Config
}

// Owner is the connection that an endpoint belongs to. Its first three methods call the
// application, and are called only in a turn.
type Owner interface {
	Writable()
	// PeerClosed reports whether the application will close our direction itself.
	// With tell false, the application is not called.
	PeerClosed(tell bool) (closesItself bool)
	// PeerDraining is PeerClosed for the peer's request that we close.
	PeerDraining(tell bool) (closesItself bool)
	// CloseUnasked closes our direction for an application that will not.
	CloseUnasked()
	// CallbackFailed says that OnMessage has panicked or ended its goroutine, outside a turn.
	CallbackFailed(error)
	// PathChanged says that messages have moved to shared memory, or back.
	PathChanged(sharedMemory bool)
	Fire(fsm.Event, error)
	// Lost says that the current link has failed.
	Lost(cause error)
}

// Endpoint is a connection's messages from one OnOpen to its OnClose.
type Endpoint struct {
	// OnMessage calls the application. If it does not return, the next turn goes on behind it.
	OnMessage func([]byte)
	// Parts, if not nil, gets the messages that are split over frames, in place of OnMessage.
	Parts PartReceiver

	shared   *Shared
	cfg      *Config
	owner    Owner
	job      *loop.Job
	backlog  *Backlog
	counters *Counters
	limits   *Limits

	// qp is nil during a break.
	qp *QP
	// layer is the topmost of those that follow, and nil on a plain connection.
	layer  path.Path
	secure *secure.Path
	resume *resume.Path
	// linkFrameBody is the largest body that the links of a resumable endpoint must take.
	linkFrameBody int
	// ringsInUse counts, because the rings of a broken link may outlast it.
	ringsInUse int

	state fsm.State
	// closing and flushing copy the state for the sake of speed.
	closing, flushing bool
	// closeWhenIdle means that our direction closes as soon as the application holds nothing.
	closeWhenIdle bool
	raw, finished bool

	// status is what our frames' headers say.
	status path.Status
	// progress grows whenever data moves, in either direction.
	progress uint64
	sender
	receiver
	timers
}

// New returns an endpoint that Start must follow.
func New(cfg *Config, owner Owner, backlog *Backlog, counters *Counters) *Endpoint {
	return &Endpoint{shared: backlog.shared, cfg: cfg, owner: owner, job: backlog.cfg.Job, backlog: backlog, counters: counters}
}

// Start takes over a queue pair that has just been established. An owner that is Securing
// gets the event Establish when that is over.
func (e *Endpoint) Start(q *QP, terms Terms) {
	e.limits, e.raw = q.limits, q.raw != nil
	if !e.raw {
		e.agree(terms)
		e.stackLayers(q, terms)
	}
	e.startTicks()
	e.attach(q, terms, true)
}

func (e *Endpoint) agree(terms Terms) {
	if terms.Resumable {
		// Silence ends only a link, and the layer watches for it.
		return
	}
	e.liveness = newLiveness(e.cfg.HeartbeatTimeout, terms.PeerHeartbeat)
	e.liveness.Stagger(e.shared.loop.Random().Float64())
	if e.cfg.TLS != nil {
		return
	}
	e.fetches = terms.Fetches
	if terms.PeerFetches {
		e.lendFrom = e.cfg.ReadThreshold
	}
}

// Limits says what the endpoint can send.
func (e *Endpoint) Limits() *Limits { return e.limits }

// SetState follows each of the connection's transitions.
func (e *Endpoint) SetState(state fsm.State) {
	e.state, e.closing, e.flushing = state, state == fsm.Draining, state == fsm.Flushing
	e.caughtUp = false
}

// running is false once the queue pair has stopped, unless the endpoint goes on without it.
func (e *Endpoint) running() bool {
	if e.resume != nil {
		return !e.flushing
	}
	return e.qp.sending
}

// Turn delivers what it can, and then posts what the application has sent. If a
// callback does not return, the next turn goes on behind it.
func (e *Endpoint) Turn() {
	e.inCallback, e.caughtUp = false, false
	if e.layer != nil {
		e.advanceState()
	}
	if !e.running() {
		return
	}
	e.closeIfIdle()
	e.beginDelivery()
	if e.backlog.hadRoom {
		e.announceRoom()
	}
	e.deliver()
	e.closeIfIdle()
	if e.running() && e.send() {
		e.owner.Fire(fsm.Drain, nil)
	}
	e.caughtUp = e.state == fsm.Established && !e.closeWhenIdle && !e.finArrived && !e.discarding && e.ready.Len()+e.arrived.Len()+e.partsLeft == 0
}

// announceRoom lets OnMessage and OnWritable go first in turn. Either can fill the backlog,
// which on an accepted connection shuts the other out.
func (e *Endpoint) announceRoom() {
	e.deliversFirst = !e.deliversFirst
	if e.deliversFirst {
		e.deliver()
	}
	e.backlog.hadRoom = false
	if e.backlog.takesWork() {
		e.owner.Writable()
	}
}

// Writable implements path.Events.
func (e *Endpoint) Writable() { e.job.Schedule() }

// Failed implements path.Events.
func (e *Endpoint) Failed(cause error) {
	switch {
	case e.finished:
	case e.qp != nil:
		e.owner.Lost(cause)
	default:
		e.owner.Fire(fsm.Fail, cause)
	}
}

// Discard stops delivery for good.
func (e *Endpoint) Discard() { e.discarding = true }

// Stop comes before the queue pair is destroyed, and after the backlog has begun to refuse.
func (e *Endpoint) Stop() {
	e.stopTicks()
	if e.secure != nil {
		e.secure.Stop()
	}
}

// Destroyed says that the queue pair is gone. What has arrived is then delivered in
// spite of any pause, and before the ops that are left are failed.
func (e *Endpoint) Destroyed() {
	e.ending = true
	e.backlog.Clear(retaining)
	e.backlog.laterUntil(func() bool {
		e.beginDelivery()
		e.deliver()
		return !e.interrupted
	})
}

// Finish fails a turn's worth of the backlog, and reports whether the endpoint has
// ended. It follows Destroyed, and takes the place of Turn.
func (e *Endpoint) Finish(failure error) bool {
	e.inCallback = false
	if !e.backlog.discard(failure) || !e.backlog.RunCallbacks() {
		return false
	}
	e.finished = true
	e.dropUndelivered()
	if e.secure != nil {
		e.secure.Close()
	}
	if e.resume != nil {
		e.resume.Close()
	}
	return true
}
