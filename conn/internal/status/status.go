// Package status is what packages conn and transfer tell package debug. It holds no
// keys and no payloads, but its error texts can quote a peer.
package status

import (
	"net/netip"
	"time"

	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// Connector is an engine member that is a connection. Call it on the loop.
type Connector interface {
	// Brief is cheap enough to call for every connection.
	Brief() Brief
	Connection() Connection
}

// Acceptor is an engine member that is a listener. Call it on the loop.
type Acceptor interface {
	Listener() Listener
}

// Brief identifies a connection.
type Brief struct {
	// Serial is unique in the process.
	Serial        uint64
	State         fsm.State
	Local, Remote netip.AddrPort
	// Target is what was dialled, and empty for an accepted connection.
	Target string
	// Paused means that delivery is held up, for whatever reason.
	Paused bool
}

// Connection describes a connection.
type Connection struct {
	Brief
	SharedMemory   bool
	Raw, Resumable bool
	// TLS names the cipher suite, if there is one.
	TLS                        string
	Breaks                     uint64
	TimeBroken                 time.Duration
	Device, Provider, Fallback string
	// MadeBy is "rdma_cm", "pairing" or "tcp", and Pairing names the two ports.
	MadeBy, Pairing                string
	Since                          time.Time
	Attempts                       int
	Credits, Granted, Window       int
	Backlog, Retained              int
	MessagesSent, MessagesReceived uint64
	BytesSent, BytesReceived       uint64
	Reads, Writes, Atomics         uint64
	BytesRead, BytesWritten        uint64
	CreditStalls                   uint64
	LastError                      string
	Transitions                    []Transition
}

// Transition is one of a connection's latest transitions.
type Transition struct {
	fsm.Transition
	At time.Time
}

// Listener describes a listener.
type Listener struct {
	Addr netip.AddrPort
	// State is "listening", "paused", "rebinding" or "closing".
	State                   string
	Connections, Handshakes int
	Accepted, Refused       uint64
	// InvalidClients counts those that did not speak the listener's protocol.
	InvalidClients uint64
	// Providers lists those on which it has its port, with commas, on reactor.Any.
	Providers string
}

// FailedDial is an attempt that failed.
type FailedDial struct {
	At      time.Time
	Target  string
	State   fsm.State
	Attempt int
	Err     error
}

const keptDials = 32

// DialLog keeps a loop's latest failed attempts. Use it on the loop.
type DialLog struct{ recent fifo.Queue[FailedDial] }

// Dials returns the engine's log.
func Dials(e *engine.Engine) *DialLog {
	return engine.Local(e, func(*engine.Engine) *DialLog { return new(DialLog) })
}

// Add records an attempt.
func (l *DialLog) Add(d FailedDial) {
	if l.recent.Len() == keptDials {
		l.recent.Pop()
	}
	l.recent.Push(d)
}

// Recent returns the attempts, newest first.
func (l *DialLog) Recent() []FailedDial {
	all := make([]FailedDial, l.recent.Len())
	for i := range all {
		all[len(all)-1-i] = *l.recent.At(i)
	}
	return all
}
