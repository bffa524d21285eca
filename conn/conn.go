package conn

import (
	"container/list"
	"crypto/tls"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Conn is one end of a connection. With Config.Reconnect it stands for a series
// of them. Its methods may be called from any goroutine.
type Conn struct {
	shared *shared
	cfg    *settings
	serial uint64
	// Exactly one of dial and request is set.
	dial    *dial
	request *connect.Request
	// resumes is set if this Conn only makes a link for that one.
	resumes *Conn
	done    chan struct{}
	// applyFunc is bound once, so that waking the loop allocates nothing.
	applyFunc         func()
	value             *atomic.Pointer[any]
	disconnectAllowed atomic.Bool
	// memoryExposed says that the peer may have read or written memory, which we do not see.
	memoryExposed atomic.Bool

	backlog  endpoint.Backlog
	counters endpoint.Counters

	// The loop alone uses these.
	job     loop.Job
	current fsm.Current
	events  fifo.Queue[event]
	firing  bool
	timer   verbs.Timer
	history status.History
	element *list.Element
	// link is the latest attempt, and endpoint is set once that is established.
	link     *connect.Link
	endpoint *endpoint.Endpoint
	// opened means that the endpoint has had its OnOpen.
	opened     bool
	resumption *resumption
	closeWatch *closeWatch
	// closeCutShort means that the link has failed with messages that preceded Close.
	closeCutShort bool
	// cause is why the latest link ended, and nil if it ended cleanly. failure is
	// what its unfinished ops get, once its queue pair is gone.
	cause, failure error

	mu sync.Mutex
	// state, info and err copy what the loop knows.
	state      fsm.State
	info       Info
	err        error
	everOpened bool
	breaks     uint64
	timeBroken time.Duration
	// closedBy, drain and abort are what has been asked for, and applying means that
	// the loop is on its way to act on them.
	closedBy closer
	drain    drainState
	abort    error
	applying bool
	// refusalNoted means that the drain has been told of a send that it refused.
	refusalNoted bool
}

// closer is who has closed a connection for good.
type closer uint8

const (
	byNobody closer = iota
	byLibrary
	byApplication
)

// shared is what the connections of one reactor have in common.
type shared struct {
	*engine.Engine
	loop      *loop.Loop
	network   *connect.Network
	endpoints *endpoint.Shared
	machine   *fsm.Machine
	// warned holds the messages of warnOnce.
	warned sync.Map
}

func sharedOf(e *engine.Engine) *shared {
	return engine.Local(e, func(e *engine.Engine) *shared {
		return &shared{
			Engine: e, loop: e.Loop(), network: connect.NetworkOf(e), endpoints: endpoint.SharedOf(e), machine: fsm.NewMachine(fsm.Connection()),
		}
	})
}

var serials atomic.Uint64

func newConn(s *shared, cfg *settings, request *connect.Request) *Conn {
	c := &Conn{shared: s, cfg: cfg, serial: serials.Add(1), done: make(chan struct{}), state: fsm.Idle, request: request, value: new(atomic.Pointer[any])}
	c.job.Init(s.loop, loop.Flush, c.turn)
	c.backlog.Init(s.endpoints, endpoint.BacklogConfig{Job: &c.job, Limit: cfg.MaxBacklog, Answers: request != nil, Refused: c.noteRefusal})
	c.applyFunc, c.timer = c.apply, s.loop.NewTimer(c.deadlinePassed)
	return c
}

// Info describes a connection as it was last established.
type Info struct {
	Local, Remote netip.AddrPort
	Device        string
	// Port is the device's port, counted from 1.
	Port         int
	Transport    verbs.Transport
	Capabilities verbs.Capabilities
	// MTU is the largest payload of one packet.
	MTU int
	// MaxMessageSize is the largest message that may be sent.
	MaxMessageSize int
	// ReadDepth is how many of our Reads can be in flight; more are queued.
	ReadDepth int
	// PeerData is the peer's private data. On a raw connection the device may
	// have padded it with zeros. It must not be modified.
	PeerData []byte
	// Provider names the provider that carries the connection, such as "ibv" or "iwarp".
	Provider string
	// Fallback is why a dial on reactor.Any did not connect by RDMA. Otherwise it is nil.
	Fallback error
	// Pairing is nil unless the two ends paired their ports over TCP, in place of rdma_cm.
	// Local and Remote are then those of the TCP connection. It must not be modified.
	Pairing *verbs.Pairing
	// SharedMemory means that the messages take shared memory now. It comes and goes
	// with the traffic; see reactor.Config.SharedMemory.
	SharedMemory bool
	// Resumable means that both ends have set Config.Resume. The fields that describe
	// the link then change with it.
	Resumable bool
	// TLS describes the handshake, and is nil without one. It must not be modified.
	TLS *tls.ConnectionState
}

// Stats are a connection's counters, over all its reconnections.
type Stats struct {
	// Messages count as sent when they join the backlog.
	MessagesSent, MessagesReceived uint64
	BytesSent, BytesReceived       uint64
	// MessagesLent counts the large messages that the peer was given to Read, and
	// MessagesFetched those that we Read.
	MessagesLent, MessagesFetched uint64
	// BytesCopied counts the payload that Send and Post copied.
	BytesCopied uint64
	// CreditStalls counts the times that sending had to wait for the peer.
	CreditStalls uint64
	// Reads, Writes and Atomics count our one-sided operations once they have been
	// given to the device. BytesRead and BytesWritten grow as their parts complete.
	// Lent messages are not among them, and the peer's operations cannot be seen.
	Reads, Writes, Atomics  uint64
	BytesRead, BytesWritten uint64
	// Backlog is the number of bytes that count against Config.MaxBacklog now.
	Backlog int
	// Breaks counts those that the connection has resumed from, and TimeBroken adds them up.
	Breaks     uint64
	TimeBroken time.Duration
}

// Info describes the connection. Before the first OnOpen it is empty.
func (c *Conn) Info() Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.info
}

// Stats returns the connection's counters.
func (c *Conn) Stats() Stats {
	sent, n := c.backlog.Totals(), &c.counters
	c.mu.Lock()
	defer c.mu.Unlock()
	return Stats{
		Breaks: c.breaks, TimeBroken: c.timeBroken,
		MessagesSent: sent.Messages, BytesSent: sent.Bytes, BytesCopied: sent.Bytes - sent.Uncopied, Backlog: sent.Backlog,
		MessagesReceived: n.Messages.Load(), BytesReceived: n.Bytes.Load(),
		MessagesLent: n.Lent.Load(), MessagesFetched: n.Fetched.Load(), CreditStalls: n.CreditStalls.Load(),
		Reads: n.Reads.Load(), Writes: n.Writes.Load(), Atomics: n.Atomics.Load(),
		BytesRead: n.BytesRead.Load(), BytesWritten: n.BytesWritten.Load(),
	}
}

// State returns where the connection stands.
func (c *Conn) State() fsm.State {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.state
}

// Reactor returns the reactor whose loop runs the connection's callbacks.
func (c *Conn) Reactor() *reactor.Reactor { return (*reactor.Reactor)(c.shared.Engine) }

// SetValue attaches the application's own state to the connection.
func (c *Conn) SetValue(v any) { c.value.Store(&v) }

// Value returns what SetValue attached, or nil.
func (c *Conn) Value() any {
	v := c.value.Load()
	if v != nil {
		return *v
	}
	return nil
}

// Done is closed when the connection has ended for good, after its last callback.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err tells why the connection last ended or why dialling did, as OnClose and
// OnDialError do. It is nil while the connection is open and after a clean close.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Pause stops delivery, from the next message on. The peer soon has to wait, for
// as long as it takes. If the connection ends meanwhile, the messages that had
// arrived are delivered all the same. A reconnection stays paused.
func (c *Conn) Pause() { c.backlog.Set(endpoint.Paused) }

// Resume undoes Pause.
func (c *Conn) Resume() {
	if c.backlog.Clear(endpoint.Paused) {
		c.mu.Lock()
		c.unlockAndApply()
	}
}

// Close ends our direction gracefully: the backlog is sent, and the peer may
// still answer all of it. Close does not wait; OnClose tells how it went. On a
// connection that is not established it is Abort. Calling it again does nothing.
func (c *Conn) Close() error {
	c.closeFor(byApplication)
	return nil
}

func (c *Conn) closeFor(by closer) {
	c.mu.Lock()
	c.closedBy = max(c.closedBy, by)
	c.backlog.Refuse(ErrClosed)
	c.unlockAndApply()
}

// Abort ends the connection at once, dropping what is unsent and undelivered.
// It does not wait.
func (c *Conn) Abort() { c.abortWith(ErrAborted) }

func (c *Conn) abortWith(cause error) {
	c.mu.Lock()
	c.abortLocked(cause)
	c.unlockAndApply()
}

func (c *Conn) abortLocked(cause error) {
	c.backlog.Set(endpoint.Aborted)
	if c.abort == nil {
		c.abort = cause
	}
	c.backlog.Refuse(ErrClosed)
}

// unlockAndApply has the loop run apply, with one post however often it is asked.
func (c *Conn) unlockAndApply() {
	posted := c.applying
	c.applying = true
	c.mu.Unlock()
	if !posted {
		c.shared.loop.Post(c.applyFunc)
	}
}

// apply acts on what the application has asked for.
func (c *Conn) apply() {
	c.mu.Lock()
	c.applying = false
	closing, draining, abort := c.closedBy != byNobody, c.drain == drainAsked, c.abort
	if draining {
		c.drain = drainBegun
	}
	c.mu.Unlock()
	c.job.Schedule()
	switch {
	case abort != nil:
		c.fire(fsm.Cancel, abort)
	case !closing && draining:
		c.beginDrain()
	case !closing:
	case c.current.In(fsm.Established, fsm.Suspended):
		c.endDirection()
	case !c.current.In(fsm.Draining, fsm.Disconnecting):
		c.fire(fsm.Cancel, ErrAborted)
	}
}

// stoppedLocked returns why the connection must not be dialled again, or nil.
func (c *Conn) stoppedLocked() error {
	switch {
	case c.abort != nil || c.closedBy == byNobody:
		return c.abort
	case c.closedBy == byLibrary && c.dial != nil:
		return reactor.ErrClosed
	}
	return ErrAborted
}
