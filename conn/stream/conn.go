package stream

import (
	"context"
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Conn is one end of a stream. It implements [net.Conn], and has no goroutine.
type Conn struct {
	conn          *conn.Conn
	local, remote *net.TCPAddr
	// Where both are locked, in comes first.
	in  reader
	out writer
}

// Dial connects to addr, which is HOST:PORT. Like net.Dial it tries each address
// of the host once. Once connected, ctx no longer matters. The error wraps a
// *conn.DialError, unless addr or cfg is at fault or the peer is not a stream.
func Dial(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Conn, error) {
	c, err := dial(ctx, r, addr, cfg)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: dialError{err}}
	}
	return c, nil
}

func dial(ctx context.Context, r *reactor.Reactor, addr string, cfg Config) (*Conn, error) {
	cfg, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	cfg.Conn.OnOpen = func(c *conn.Conn) { attach(c, &cfg) }
	c, err := conn.Dial(ctx, r, addr, cfg.Conn)
	if err != nil {
		return nil, err
	}
	if greeted(c.Info().PeerData) != version {
		c.Abort()
		return nil, errNotStream
	}
	return streamOf(c), nil
}

// attach makes a stream of a connection that has just opened.
func attach(under *conn.Conn, cfg *Config) *Conn {
	info := under.Info()
	c := &Conn{conn: under, local: net.TCPAddrFromAddrPort(info.Local), remote: net.TCPAddrFromAddrPort(info.Remote)}
	c.in.changed.L, c.out.changed.L = &c.in.mu, &c.out.mu
	c.in.limit = cfg.ReadBuffer
	c.out.lapSize, c.out.lapSentFunc = cfg.WriteBuffer/laps, c.lapSent
	c.out.pieceSize = max(1, min(info.MaxMessageSize, c.out.lapSize))
	under.SetValue(c)
	return c
}

func streamOf(c *conn.Conn) *Conn { return c.Value().(*Conn) }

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
	c.in.fail(errCutShort)
	c.out.fail(errPeerClosed)
	_ = c.conn.Close()
}

// ended is OnClose. A clean end has been through peerClosed.
func (c *Conn) ended(err error) {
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
