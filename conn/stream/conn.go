package stream

import (
	"container/list"
	"net"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// tickPeriod is the time between acknowledgements, and the unit of a stream's other times.
// A stream has ticks only while something depends on them.
const tickPeriod = 200 * time.Millisecond

// Conn is one end of a stream. It implements [net.Conn], and has no goroutine.
type Conn struct {
	conn          *conn.Conn
	cfg           *Config
	local, remote *net.TCPAddr
	// listener is nil for a stream that was dialled.
	listener *Listener
	assist   loop.Assist
	// Where both are locked, in comes first.
	in  reader
	out writer
	// progress counts the signs that bytes are moving between the two ends.
	progress atomic.Uint64
	// readLast means that the program has read since it last wrote.
	readLast atomic.Bool
	// queued means that the stream waits for Accept.
	queued atomic.Bool
	// used means that bytes have been written or have arrived.
	used     atomic.Bool
	delivery delivery

	// The loop alone uses the rest.
	controlFollows bool
	timer          verbs.Timer
	ticking        bool
	// element is the stream's among its reactor's members.
	element *list.Element
	drain   drain
	// These say that Close, OnPeerClose and OnClose have reached the loop.
	closing, peerHasClosed, connEnded bool
}

// attach makes a stream of a connection that has just opened.
func attach(under *conn.Conn, cfg *Config, listener *Listener) *Conn {
	info := under.Info()
	c := &Conn{conn: under, cfg: cfg, listener: listener}
	c.local, c.remote = net.TCPAddrFromAddrPort(info.Local), net.TCPAddrFromAddrPort(info.Remote)
	c.in.changed.L, c.out.changed.L = &c.in.mu, &c.out.mu
	c.assist.Init(c.loop())
	c.timer = c.loop().NewTimer(c.tick)
	c.delivery.done = make(chan struct{})
	c.in.assist = &c.assist
	c.in.window = newWindow(c.engine(), cfg)
	c.out.batchSize, c.out.batchSentFunc = cfg.WriteBuffer/batches, c.batchSent
	c.out.largestPiece = max(1, min(info.MaxMessageSize, c.out.batchSize))
	c.out.pieceSize = min(c.out.largestPiece, slowPiece)
	// A peer whose greeting is wrong gives no room, and is turned away by the caller.
	c.out.firstRoom, _ = parseGreeting(info.PeerData)
	c.out.room = c.out.firstRoom
	under.SetValue(receiver{c})
	under.AllowDisconnect(listener != nil)
	return c
}

// noteUse makes the peer's disconnect count as a loss from now on.
func (c *Conn) noteUse() {
	if !c.used.Load() {
		c.used.Store(true)
		c.conn.AllowDisconnect(false)
	}
}

func streamOf(c *conn.Conn) *Conn { return c.Value().(receiver).Conn }

func (c *Conn) engine() *engine.Engine { return (*engine.Engine)(c.conn.Reactor()) }

func (c *Conn) loop() *loop.Loop { return c.engine().Loop() }

// needTick runs on the loop.
func (c *Conn) needTick() {
	if !c.ticking {
		c.tickAfter(tickPeriod)
	}
}

func (c *Conn) tickAfter(delay time.Duration) {
	c.ticking = true
	c.timer.Reset(delay)
}

// tick does what has waited for time to pass. Each part asks for the next tick that it needs.
func (c *Conn) tick() {
	c.ticking = false
	if !c.connEnded {
		c.tickReader()
		c.tickWriter()
		c.tickClose()
	}
	c.tickDrain()
}

// fail breaks both directions.
func (c *Conn) fail(err error) {
	c.in.fail(err)
	c.out.fail(err)
}

// Info describes the connection underneath, such as its device and transport.
func (c *Conn) Info() conn.Info { return c.conn.Info() }

// Stats returns the counters of the connection underneath. Its bytes are those of
// the stream, counted when Write takes them and when they arrive.
func (c *Conn) Stats() conn.Stats {
	stats := c.conn.Stats()
	c.in.mu.Lock()
	defer c.in.mu.Unlock()
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	stats.BytesSent, stats.BytesReceived = c.out.sent, c.in.received
	return stats
}

// LocalAddr implements [net.Conn] with a *net.TCPAddr.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr implements [net.Conn] with a *net.TCPAddr.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	err := c.SetReadDeadline(t)
	if err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.opError("set", c.in.setDeadline(t)) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.opError("set", c.out.setDeadline(t)) }
