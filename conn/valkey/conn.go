package valkey

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// network is the Net of every *net.OpError.
const network = "rdma"

const (
	// closePatience is how long Close waits without progress.
	closePatience = 2 * time.Second
	// lingerTime is how long a closed connection waits for the server to read its last bytes.
	lingerTime = 30 * time.Second
)

var errServerClosed = fmt.Errorf("%w: the server has closed the connection", syscall.EPIPE)

// Conn is a connection to Valkey over RDMA. It implements [net.Conn], and has no goroutine.
type Conn struct {
	local, remote *net.TCPAddr
	// writeMu is held for a whole Write.
	writeMu sync.Mutex

	mu   sync.Mutex
	conn *conn.Conn
	// memory is the outbox and then the inbox, and region makes it usable.
	memory           []byte
	region           *conn.Region
	in               inbox
	out              outbox
	credits          credits
	reading, writing waiters
	// timer sends keepalives, and after Close ends the wait for the server.
	timer  *time.Timer
	closed bool
	// failure is why nothing more can be written or arrive.
	failure error
}

// waiters is the goroutines that wait on one direction, and their deadline.
type waiters struct {
	changed  sync.Cond
	deadline time.Time
	timer    *time.Timer
}

// Info describes the connection underneath, such as its device and transport.
func (c *Conn) Info() conn.Info { return c.conn.Info() }

// LocalAddr implements [net.Conn] with a *net.TCPAddr.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr implements [net.Conn] with a *net.TCPAddr.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, &c.reading, &c.writing) }

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, &c.reading) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.writing) }

func (c *Conn) setDeadline(t time.Time, directions ...*waiters) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	for _, w := range directions {
		w.setDeadline(t)
	}
	return nil
}

func (w *waiters) setDeadline(t time.Time) {
	w.deadline = t
	switch {
	case w.timer == nil && t.IsZero():
	case w.timer == nil:
		w.timer = time.AfterFunc(time.Until(t), w.expire)
	case t.IsZero():
		w.timer.Stop()
	default:
		w.timer.Reset(time.Until(t))
	}
}

func (w *waiters) expire() {
	w.changed.L.Lock()
	defer w.changed.L.Unlock()
	w.changed.Broadcast()
}

func (w *waiters) expired() bool { return !w.deadline.IsZero() && time.Until(w.deadline) <= 0 }

// interruption returns why a call may not start or go on waiting, or nil.
func (c *Conn) interruption(w *waiters) error {
	switch {
	case c.closed:
		return net.ErrClosed
	case w.expired():
		return os.ErrDeadlineExceeded
	}
	return nil
}

// wake is called on the loop.
func (c *Conn) wake(w *waiters) {
	w.changed.Broadcast()
	c.conn.Reactor().Yield()
}

// Close releases a blocked Read or Write, and waits until what was written is in the
// server's memory, which needs nothing of the server's program. After 2 s without progress
// it returns an error that matches conn.ErrCloseTimeout, and delivery goes on.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	c.closed = true
	c.reading.setDeadline(time.Time{})
	c.reading.changed.Broadcast()
	c.writing.changed.Broadcast()
	c.timer.Stop()
	if c.failure == nil {
		c.linger()
	}
	return c.opError("close", c.awaitDelivery())
}

// linger keeps the connection until the server has answered a last probe, because it drops
// what it has not read when it hears of a disconnect.
func (c *Conn) linger() {
	if c.out.posted < c.out.taken {
		c.postWaiting()
	}
	c.probe()
	c.timer = time.AfterFunc(lingerTime, func() { _ = c.conn.Close() })
}

func (c *Conn) disconnectIfRead() {
	if len(c.credits.probes) == 0 {
		_ = c.conn.Close()
	}
}

func (c *Conn) awaitDelivery() error {
	out, w := &c.out, &c.writing
	defer w.setDeadline(time.Time{})
	for out.done < out.taken && c.failure == nil {
		w.setDeadline(time.Now().Add(closePatience))
		for before := out.done; out.done == before && c.failure == nil; w.changed.Wait() {
			if w.expired() {
				return fmt.Errorf("%w: the last %d bytes have not arrived after %v without progress; delivery goes on", conn.ErrCloseTimeout, out.taken-out.done, closePatience)
			}
		}
	}
	if out.done < out.taken {
		return c.failure
	}
	return nil
}

// breakWith ends the connection for a reason of our own. c.mu is held.
func (c *Conn) breakWith(cause error) {
	c.fail(fmt.Errorf("%w: %w", syscall.ECONNRESET, cause))
	c.conn.Abort()
}

// lostWrite ends the connection, unless that is why the Write has failed.
func (c *Conn) lostWrite(err error) {
	if !errors.Is(err, net.ErrClosed) {
		c.breakWith(err)
	}
}

func (c *Conn) fail(err error) {
	if c.failure == nil {
		c.failure = err
	}
	c.reading.changed.Broadcast()
	c.writing.changed.Broadcast()
}

// ended is OnClose.
func (c *Conn) ended(under *conn.Conn, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	closed, _ := errors.AsType[*conn.ClosedError](err)
	switch {
	case errors.Is(err, reactor.ErrClosed):
		c.fail(reactor.ErrClosed)
	case closed == nil || errors.Is(err, conn.ErrPeerDisconnected):
		c.fail(errServerClosed)
	default:
		// As text, because a cause that matches a deadline would pass for the caller's own.
		c.fail(fmt.Errorf("%w: %s", syscall.ECONNRESET, closed.Cause.Error()))
	}
	if c.out.posted < c.out.taken {
		// The refusal tells a drain, if there is one, that bytes were lost.
		_ = under.Send(nil)
	}
	c.timer.Stop()
	// What has arrived can still be read.
	_ = c.region.Close()
}

func (c *Conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}
