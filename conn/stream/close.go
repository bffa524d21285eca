package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// closePatience is how long Close waits without progress.
const closePatience = 2 * time.Second

// delivery is the fate of what was written to a stream.
type delivery struct {
	// done is closed by the loop, after it has set the other fields.
	done    chan struct{}
	settled bool
	err     error
}

func (d *delivery) settle(err error) {
	if !d.settled {
		d.settled, d.err = true, err
		close(d.done)
	}
}

// Close releases a blocked Read or Write, drops what is unread, and waits until the
// peer's end of the stream has all that was written. That takes one round trip behind the
// last byte, whether or not the peer's program reads. After nil the process may exit.
//
// After 2 s without progress, Close returns an error that matches conn.ErrCloseTimeout,
// and delivery goes on. In a callback of any reactor Close does not wait, and its own
// reactor's Drain tells the outcome.
func (c *Conn) Close() error {
	if !c.beginClose() {
		return c.opError("close", net.ErrClosed)
	}
	select {
	case <-c.delivery.done:
		return c.opError("close", c.delivery.err)
	default:
	}
	if loop.OnAnyLoop() {
		return nil
	}
	return c.opError("close", c.awaitDelivery())
}

// Shutdown is Close, if that has not been called, but waits for the end of the connection
// for as long as ctx allows. If ctx ends first, the connection is aborted.
func (c *Conn) Shutdown(ctx context.Context) error {
	c.beginClose()
	select {
	case <-c.conn.Done():
		return c.opError("close", translate(c.conn.Err()))
	case <-ctx.Done():
		c.conn.Abort()
		return c.opError("close", ctx.Err())
	}
}

// beginClose reports whether it is the first call.
func (c *Conn) beginClose() bool {
	if !c.in.close() {
		return false
	}
	c.out.mu.Lock()
	c.out.closed = true
	c.closeConnLocked()
	c.out.mu.Unlock()
	c.assist.Recall()
	c.loop().Post(c.closeOnLoop)
	return true
}

// abort breaks a stream that its program will not use.
func (c *Conn) abort() {
	c.conn.Abort()
	c.beginClose()
}

// closeConnLocked ends our direction, and then the connection's. c.out.mu is held.
func (c *Conn) closeConnLocked() {
	// A failure reaches Close through OnClose.
	_ = c.finishWriting(controlEnd, errWriteClosed)
	c.out.connClosed = true
	_ = c.conn.Close()
}

func (c *Conn) closeOnLoop() {
	c.closing = true
	if c.connEnded {
		c.leave()
	} else {
		c.tickAfter(tickPeriod)
	}
}

// awaitDelivery counts periods, so that a suspension of this process blames no peer.
func (c *Conn) awaitDelivery() error {
	ticker := time.NewTicker(tickPeriod)
	defer ticker.Stop()
	seen := c.progress.Load()
	for idle := time.Duration(0); idle < closePatience; idle += tickPeriod {
		select {
		case <-c.delivery.done:
			return c.delivery.err
		case <-ticker.C:
		}
		now := c.progress.Load()
		if now != seen {
			seen, idle = now, -tickPeriod
		}
	}
	missing := c.out.unconfirmed()
	if missing == 0 {
		return nil
	}
	return fmt.Errorf("%w: the peer has not confirmed the last %d bytes after %v without progress; delivery goes on", conn.ErrCloseTimeout, missing, closePatience)
}

// tickClose stops waiting for the answer of a peer that has every byte. The end of the
// stream has left by now.
func (c *Conn) tickClose() {
	switch {
	case !c.closing:
	case c.out.unconfirmed() == 0:
		c.delivery.settle(nil)
	default:
		c.needTick()
	}
}

// peerClosed is OnPeerClose. Either it answers our close, behind all our bytes, or nobody
// is left to read them. So the connection can go while the unread bytes stay.
func (c *Conn) peerClosed() {
	c.peerHasClosed = true
	c.out.mu.Lock()
	closedFirst := c.out.connClosed
	c.out.failLocked(errPeerClosed)
	c.closeConnLocked()
	c.out.mu.Unlock()
	if closedFirst {
		c.in.fail(errDraining)
	} else {
		c.in.fail(errTruncated)
	}
	// The peer needs our answer in order to end cleanly, and the process may exit as
	// soon as Close returns. A task that a task posts runs after the answer has been sent.
	on := c.loop()
	on.Post(func() {
		on.Post(func() {
			c.delivery.settle(nil)
			on.Yield()
		})
	})
}

// ended is OnClose. A clean end has been through peerClosed.
func (c *Conn) ended(err error) {
	c.connEnded = true
	c.out.mu.Lock()
	c.out.connClosed = true
	delivered := c.out.confirmed == c.out.sent || c.peerHasClosed
	c.out.mu.Unlock()
	leftUnused := !c.used.Load() && errors.Is(err, conn.ErrPeerDisconnected)
	if err != nil {
		err = translate(err)
		c.fail(err)
	}
	if err != nil && c.listener != nil && !c.queued.Load() && !leftUnused {
		c.listener.noteLoss(err)
	}
	if delivered {
		err = nil
	}
	c.delivery.settle(err)
	if c.listener == nil || !c.in.holdUntilRead() {
		c.leave()
	}
}
