package stream

import (
	"container/list"
	"context"
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// Conn is one end of a stream. It implements [net.Conn], and has no goroutine.
type Conn struct {
	conn          *conn.Conn
	local, remote *net.TCPAddr
	// place is the stream's among its reactor's members. The loop alone uses it.
	place *list.Element
	guest loop.Guest
	// Where both are locked, in comes first.
	in  reader
	out writer
}

// attach makes a stream of a connection that has just opened.
func attach(under *conn.Conn, cfg *Config) *Conn {
	info := under.Info()
	c := &Conn{conn: under, local: net.TCPAddrFromAddrPort(info.Local), remote: net.TCPAddrFromAddrPort(info.Remote)}
	c.in.changed.L, c.out.changed.L = &c.in.mu, &c.out.mu
	c.guest.Init(c.engine().Loop())
	c.in.limit, c.in.guest = cfg.ReadBuffer, &c.guest
	c.out.batchSize, c.out.batchSentFunc = cfg.WriteBuffer/batches, c.batchSent
	c.out.pieceSize = max(1, min(info.MaxMessageSize, c.out.batchSize))
	under.SetValue(c)
	if c.place = c.engine().JoinAt(engine.Sessions, member{c}); c.place == nil && !c.engine().Closed() {
		// The reactor is being drained.
		_ = c.Close()
	}
	return c
}

func streamOf(c *conn.Conn) *Conn { return c.Value().(*Conn) }

// member lets a reactor's drain end the stream before it closes the connection.
type member struct{ stream *Conn }

func (m member) Evict() { m.stream.leave() }

func (m member) Drain() {
	_ = m.stream.Close()
	m.stream.leave()
}

func (c *Conn) engine() *engine.Engine { return (*engine.Engine)(c.conn.Reactor()) }

func (c *Conn) leave() {
	if c.place != nil {
		c.engine().Leave(c.place)
		c.place = nil
	}
}

// Info describes the connection underneath, such as its device and transport.
func (c *Conn) Info() conn.Info { return c.conn.Info() }

// Stats returns the counters of the connection underneath. Its bytes are those of
// the stream, counted when Write takes them and when they arrive.
func (c *Conn) Stats() conn.Stats { return c.conn.Stats() }

// Close releases a blocked Read or Write and drops what is unread. It does not
// wait: what was written is still delivered, if the peer takes it within
// Config.Conn.CloseTimeout and the reactor lasts that long. After that the
// peer's Writes fail.
func (c *Conn) Close() error {
	if !c.in.close() {
		return c.opError("close", net.ErrClosed)
	}
	c.out.mu.Lock()
	c.out.closed = true
	// As with TCP, closing a broken stream succeeds; Shutdown tells of the break.
	_ = c.finishWriting()
	c.out.mu.Unlock()
	c.guest.Recall()
	c.conn.Resume()
	return c.conn.Close()
}

// Shutdown is Close, if that has not been called, and then waits for the end of
// the connection. Nil means that all that was written reached the peer's end of
// the stream. If ctx ends first, the connection is aborted.
func (c *Conn) Shutdown(ctx context.Context) error {
	_ = c.Close()
	select {
	case <-c.conn.Done():
		return c.opError("close", translate(c.conn.Err()))
	case <-ctx.Done():
		c.conn.Abort()
		return c.opError("close", ctx.Err())
	}
}

// peerClosed is OnPeerClose. Nobody is left to read, so the connection can go
// while the unread bytes stay.
func (c *Conn) peerClosed() {
	c.in.fail(errTruncated)
	c.out.fail(errPeerClosed)
	_ = c.conn.Close()
}

// ended is OnClose. A clean end has been through peerClosed.
func (c *Conn) ended(err error) {
	c.leave()
	if err != nil {
		err = translate(err)
		c.in.fail(err)
		c.out.fail(err)
	}
}

// LocalAddr implements [net.Conn] with a *net.TCPAddr.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr implements [net.Conn] with a *net.TCPAddr.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.opError("set", c.in.setDeadline(t)) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.opError("set", c.out.setDeadline(t)) }
