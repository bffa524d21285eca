package conn

import (
	"container/list"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/status"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Conn is one end of a connection. With Config.Reconnect it stands for a series
// of them. Its methods may be called from any goroutine.
type Conn struct {
	home   *home
	cfg    *Config
	serial uint64
	// Exactly one of dialer and request is set.
	dialer  *dialer
	request *Request
	done    chan struct{}
	// attendFunc is attend, bound once so that waking the loop allocates nothing.
	attendFunc func()
	value      atomic.Pointer[any]
	// holds is the set of reasons not to deliver.
	holds atomic.Uint32

	messagesLent, messagesFetched, creditStalls atomic.Uint64

	// The loop alone uses these.
	current fsm.Current
	entered time.Time
	events  fifo.Queue[event]
	timer   verbs.Timer
	trace   tracing.Lifecycle
	history fifo.Queue[status.Transition]
	place   *list.Element
	link    *link
	// cause is why the latest link ended, and nil if it ended cleanly.
	cause error

	mu sync.Mutex
	// state and info copy what the loop knows.
	state fsm.State
	info  Info
	stats Stats
	// refusal is what Send returns; it is nil while the connection is open.
	refusal error
	err     error
	// closing and abort are the application's wishes.
	closing bool
	abort   error
	woken   bool
	outbox
}

// Reasons not to deliver.
const (
	heldByApplication uint32 = 1 << iota
	heldByBacklog
	heldByRetention
	// heldForGood outlasts the connection, where the others give way.
	heldForGood
)

var serials atomic.Uint64

func newConn(h *home, cfg *Config) *Conn {
	c := &Conn{home: h, cfg: cfg, serial: serials.Add(1), done: make(chan struct{}), state: fsm.Idle, refusal: ErrNotConnected}
	c.attendFunc = c.attend
	c.timer = h.loop.NewTimer(c.deadlinePassed)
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
	// Backlog is the number of bytes that count against Config.MaxBacklog now.
	Backlog int
}

// Info describes the connection. Before the first OnOpen it is empty.
func (c *Conn) Info() Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.info
}

// Stats returns the connection's counters.
func (c *Conn) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.stats
	s.Backlog = c.backlog
	s.MessagesLent, s.MessagesFetched, s.CreditStalls = c.messagesLent.Load(), c.messagesFetched.Load(), c.creditStalls.Load()
	return s
}

// State returns where the connection stands.
func (c *Conn) State() fsm.State {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.state
}

// Reactor returns the reactor whose loop runs the connection's callbacks.
func (c *Conn) Reactor() *reactor.Reactor { return (*reactor.Reactor)(c.home.Engine) }

// SetValue attaches the application's own state to the connection.
func (c *Conn) SetValue(v any) { c.value.Store(&v) }

// Value returns what SetValue attached, or nil.
func (c *Conn) Value() any {
	if v := c.value.Load(); v != nil {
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
func (c *Conn) Pause() { c.holds.Or(heldByApplication) }

// Resume undoes Pause.
func (c *Conn) Resume() {
	if c.holds.And(^heldByApplication)&heldByApplication != 0 {
		c.mu.Lock()
		c.unlockAndWake()
	}
}

// Close ends our direction gracefully: the backlog is sent, and the peer may
// still answer all of it. Close does not wait; OnClose tells how it went. On a
// connection that is not established it is Abort. Calling it again does nothing.
func (c *Conn) Close() error {
	c.mu.Lock()
	c.closing = true
	if c.refusal == nil || c.refusal == ErrNotConnected { //nolint:errorlint // A failure that wraps it must stay.
		c.refuse(ErrClosed)
	}
	c.unlockAndWake()
	return nil
}

// Abort ends the connection at once, dropping what is unsent and undelivered.
// It does not wait.
func (c *Conn) Abort() { c.abortWith(ErrAborted) }

func (c *Conn) abortWith(cause error) {
	c.mu.Lock()
	c.abortLocked(cause)
	c.unlockAndWake()
}

func (c *Conn) abortLocked(cause error) {
	c.holds.Or(heldForGood)
	if c.abort == nil {
		c.abort = cause
	}
	if c.refusal == nil || c.refusal == ErrNotConnected { //nolint:errorlint // A failure that wraps it must stay.
		c.refuse(ErrClosed)
	}
}

// unlockAndWake has the loop attend to the connection, with one post however
// often it is asked.
func (c *Conn) unlockAndWake() {
	woken := c.woken
	c.woken = true
	c.mu.Unlock()
	if !woken {
		c.home.loop.Post(c.attendFunc)
	}
}

// attend acts on what other goroutines, or callbacks, have asked for.
func (c *Conn) attend() {
	c.mu.Lock()
	c.woken = false
	closing, abort := c.closing, c.abort
	c.mu.Unlock()
	switch {
	case abort != nil:
		c.fire(fsm.Cancel, abort)
	case !closing:
	case c.current.In(fsm.Established):
		c.fire(fsm.Close, nil)
	case !c.current.In(fsm.Draining, fsm.Disconnecting):
		c.fire(fsm.Cancel, ErrAborted)
	}
	if c.link != nil {
		c.link.work.Schedule()
	}
}

// stopped returns why the connection must not be dialled again, or nil.
func (c *Conn) stopped() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.abort == nil && c.closing {
		return ErrAborted
	}
	return c.abort
}
