package conn

import (
	"crypto/tls"
	"net"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/reactor"
)

// Config describes a connection, or all those of a listener. The zero value of
// every field is a good default, and any callback may be nil.
type Config struct {
	// OnOpen is called when the connection is established, before any message.
	OnOpen func(*Conn)
	// OnMessage is called for each message, in order.
	OnMessage func(*Conn, Message)
	// OnWritable is called when a backlog that was full has room again.
	OnWritable func(*Conn)
	// OnPeerClose is called after the peer's last message, if it closed
	// gracefully. The connection can still send, and must be closed. Without
	// this callback it closes by itself, once nothing is retained or paused.
	OnPeerClose func(*Conn)
	// OnPeerDrain is called when a listener that is shutting down asks us to end our
	// direction, and the application must then call Close. Without this callback
	// the connection closes by itself, once nothing is retained or paused.
	OnPeerDrain func(*Conn)
	// OnClose is called once for each OnOpen, when the device has let go of
	// everything. A nil error on a managed connection means that both sides
	// delivered every message.
	OnClose func(*Conn, error)
	// OnResume is called when a connection with Resume has come through a break.
	OnResume func(*Conn, Break)
	// OnDialError is called if dialling ends without a connection.
	OnDialError func(*Conn, *DialError)
	// OnRequest lets a listener accept or reject each peer, at once or later
	// from any goroutine. Without it every peer is accepted.
	OnRequest func(*Request)

	// PrivateData goes to the peer in the handshake: up to 16 bytes from a
	// dialler and 128 from a listener, or on a raw connection what the device
	// allows.
	PrivateData []byte
	// Raw, if not nil, makes the connection raw.
	Raw *RawConfig
	// TLS, if not nil, encrypts the messages with TLS 1.3, and the peer must do so too.
	// A dialler without a ServerName checks the host that it dialled. OnOpen follows the
	// handshake, and one-sided operations are refused.
	TLS *tls.Config
	// Resume, if not zero, is the longest outage that the connection waits out. If the
	// peer sets it too, a link that fails is replaced, no message is lost or repeated,
	// and one-sided operations are refused.
	Resume time.Duration
	// BreakTimeout takes the place of HeartbeatTimeout on such a connection: it is the
	// time without a sign of the peer after which the link is replaced, from 300 ms to
	// a minute. It grows on a slow link. Zero means 700 ms.
	BreakTimeout time.Duration

	// MaxMessageSize is the largest message; the smaller of the two sides'
	// limits holds. Zero means 64 MiB, which is also the most.
	MaxMessageSize int
	// MaxBacklog is the number of unsent bytes at which Send refuses more, and
	// at which an accepted connection pauses delivery. Zero means 4 MiB.
	MaxBacklog int
	// MaxRetained is the number of retained bytes at which delivery pauses. Zero
	// means 4 MiB.
	MaxRetained int
	// MaxWindow is the most receive buffers that a busy peer is granted, up to
	// 16,384, or 2,048 in a receive queue that is not shared. Zero means 256.
	MaxWindow int
	// PrivateQueue gives a managed connection its own receive queue, so that a
	// peer that ignores its credits delays no other. On iWARP that is always so.
	PrivateQueue bool
	// ReadThreshold is the size from which the peer fetches a message by RDMA
	// Read, where the device can lend memory to that peer alone. Zero means
	// 64 KiB, except over shared memory, and a negative value never.
	ReadThreshold int
	// ReadDepth is how many Reads may be in flight each way, as far as the
	// devices and the peer allow. Zero means 16, and a negative value none.
	ReadDepth int

	// HandshakeTimeout bounds each of resolving, connecting, waiting for
	// OnRequest's answer, accepting and the TLS handshake. Zero means 10 s.
	HandshakeTimeout time.Duration
	// HeartbeatTimeout is the maximum time without a sign of the peer, from 300 ms
	// to an hour. Zero means 15 s, and a negative value no limit.
	HeartbeatTimeout time.Duration
	// StallTimeout bounds how long both sides may wait for each other while
	// paused, and how long a posted send or a large message may make no progress.
	// Zero means 30 s.
	StallTimeout time.Duration
	// AllowMutualPause lets both sides wait for each other for as long as it takes,
	// as over TCP. It is enough that one side sets it.
	AllowMutualPause bool
	// CloseTimeout is how long a graceful close may make no progress. Zero means 30 s.
	CloseTimeout time.Duration

	// TypeOfService is the IP TOS or traffic-class byte. Zero means the reactor's.
	TypeOfService uint8
	// ACKTimeout is how long InfiniBand and RoCE wait before they resend, rounded
	// up to 4.096 µs times a power of two. Zero leaves it to the kernel, unless
	// HeartbeatTimeout is under 4 s. It then means a quarter of that, and at most 512 ms.
	ACKTimeout time.Duration
	// RetryCount is how often they resend, and RNRRetryCount how often a peer
	// does when no receive is posted: 1 to 7, or negative for never. Zero means
	// 7, which for RNRRetryCount is without end.
	RetryCount, RNRRetryCount int

	// PortPair, if not zero, makes a dial connect by pairing or not at all, on that pair
	// of ports. Info.Pairing of an earlier connection tells how many there are.
	PortPair int
	// Source is the IP address or interface to dial from. Empty leaves it to the
	// routing table.
	Source string
	// Resolver looks up host names. Nil means net.DefaultResolver.
	Resolver *net.Resolver
	// Backoff returns the delays between a dial's attempts, until backoff.Stop.
	// Nil means doubling from 100 ms to 5 s, with jitter and without end.
	Backoff func() backoff.BackOff
	// NoRetry makes one attempt on each address of the host, and at once, even
	// if other dials have found it down.
	NoRetry bool
	// Reconnect dials again, on the same Conn, whenever the connection ends
	// other than by Close or Abort.
	Reconnect bool
	// HealthyAfter is how long a connection must last for the delays to start
	// from the beginning, and how long RDMA must work before a connection with Resume
	// moves back to it. Zero means 10 s.
	HealthyAfter time.Duration

	// MaxConns limits a listener's connections, unfinished ones included. Zero
	// leaves the limit to the pool and the device.
	MaxConns int
	// MaxHandshakes limits its unfinished connections. Zero means 1024.
	MaxHandshakes int
	// Plain, if not nil, has a listener serve the clients that know only TCP too.
	Plain *PlainConfig
	// Spread lists reactors, of the same provider, that take a listener's
	// connections in turn; callbacks then run on several loops at once. Empty
	// means the listener's own reactor.
	Spread []*reactor.Reactor
}

// RawConfig describes the receives of a raw connection. Each is posted again
// after its message has been delivered. There is no flow control: on iWARP a
// message that finds no receive ends the connection.
type RawConfig struct {
	// ReceiveSize is the largest message that can arrive. Zero means 4 KiB.
	ReceiveSize int
	// ReceiveDepth is the number of receives, up to 4096. Zero means 64.
	ReceiveDepth int
	// Scatter, if not nil, supplies the receives in place of the two fields
	// above: a list of writable slices for each. It is called on the loop before
	// each handshake, and the slices are in use until that connection has ended.
	Scatter func(*Conn) [][]Slice
	// Immediate says that the protocol needs immediate data. On a device without it the
	// connection fails with errors.ErrUnsupported, before anything is sent to the peer.
	Immediate bool
}
