package rpc

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// loan is a call's Buffer. Taking it back under a Write would end the connection,
// so its call stays on the link, even if abandoned, until the server answers.
// Client.mu guards it.
type loan struct {
	call  *call
	slice conn.Slice
	// window is nil on a device that has none.
	window *conn.Window
	// free is closed when the server can no longer write.
	free           chan struct{}
	sent, answered bool
	// stallTimer limits how long the server may keep the buffer of an abandoned call.
	stallTimer verbs.Timer
}

func (n *loan) beginLocked(l *link) error {
	if size := len(n.call.frame.bytes); size > l.maxMessage {
		return fmt.Errorf("%w: the request has %d bytes with its header, and the connection takes %d", conn.ErrMessageSize, size, l.maxMessage)
	}
	if l.encrypted || l.resumable {
		return fmt.Errorf("%w: a Buffer is filled by RDMA Write, which a connection with TLS or Resume does not have", errors.ErrUnsupported)
	}
	if l.windows {
		return l.out.conn.LendFunc(n.slice, conn.RemoteWrite, func(w *conn.Window, err error) {
			var descriptor conn.Descriptor
			if err == nil {
				descriptor = w.Descriptor()
			}
			n.lent(w, descriptor, err)
		})
	}
	err := l.out.conn.DescribeFunc(n.slice, func(d conn.Descriptor, err error) { n.lent(nil, d, err) })
	if errors.Is(err, conn.ErrInvalid) {
		err = fmt.Errorf("%s has no memory windows, so a Buffer needs RemoteWrite: %w", l.out.conn.Info().Device, err)
	}
	return err
}

// lent sends the call, even on a retired link: the server serves until we close.
func (n *loan) lent(window *conn.Window, descriptor conn.Descriptor, err error) {
	k := n.call
	k.client.mu.Lock()
	if k.link == nil {
		k.client.mu.Unlock()
		return
	}
	if n.window = window; err == nil && !k.finished {
		wire.SetBuffer(k.frame.bytes, descriptor)
		k.refreshTimeout()
		err = k.link.out.send(k.frame.bytes)
		n.sent, k.mayHaveRun = err == nil, err == nil
		k.dropFrame()
	}
	if n.sent {
		k.client.mu.Unlock()
		return
	}
	n.takeBackAndUnlock(answer{err: err, refused: true})
}

func (n *loan) answeredAndUnlock(a answer) error {
	if !n.sent || n.answered {
		n.call.client.mu.Unlock()
		return errors.New("an answer came for a call that awaits none")
	}
	a.body = bytes.Clone(a.body)
	n.takeBackAndUnlock(a)
	return nil
}

// takeBackAndUnlock ends the loan, and then the call unless that has finished.
func (n *loan) takeBackAndUnlock(a answer) {
	k, window := n.call, n.window
	n.answered = true
	k.client.mu.Unlock()
	settle := func() {
		k.client.mu.Lock()
		l, tell := k.link, !k.finished
		if l != nil {
			n.releaseLocked()
			k.detachLocked()
		}
		if tell {
			k.finished, k.mayHaveRun = true, !a.refused
		}
		k.client.mu.Unlock()
		if tell {
			k.finish(&a)
		}
	}
	if window == nil {
		settle()
	} else {
		window.RevokeFunc(settle)
	}
}

func (n *loan) releaseLocked() {
	close(n.free)
	if n.stallTimer != nil {
		n.call.client.host.Loop().Post(n.stallTimer.Stop)
	}
}

// abandonLocked returns the error of a call that ends before its loan. A server
// that keeps the buffer for StallTimeout loses its connection.
func (n *loan) abandonLocked(cause error) error {
	c, l := n.call.client, n.call.link
	limit := cmp.Or(c.cfg.Conn.StallTimeout, 30*time.Second)
	c.host.Loop().Post(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if n.call.link == nil {
			return
		}
		n.stallTimer = c.host.Loop().NewTimer(func() {
			c.mu.Lock()
			kept := n.call.link != nil
			c.mu.Unlock()
			if kept {
				l.abort(fmt.Errorf("%w: the server kept a cancelled call's buffer for %v", conn.ErrStalled, limit))
			}
		})
		n.stallTimer.Reset(limit)
	})
	return &conn.InFlightError{Err: cause, Done: n.free}
}
