package stream

import (
	"fmt"
	"io"

	"github.com/rdmareactor/rdmareactor/conn"
)

// reader is the direction from the peer.
type reader struct {
	direction
	unread buffer
	limit  int
	paused bool
	// dst is the unfilled part of a waiting Read's slice. Messages go straight
	// there, and go on doing so until its goroutine runs.
	dst []byte
	// finished means that the peer has ended its direction.
	finished bool
	// failure follows the unread bytes, unless the peer had finished.
	failure error
}

// Read implements [net.Conn]. What arrived before a failure can still be read.
func (c *Conn) Read(p []byte) (int, error) {
	r := &c.in
	r.callMu.Lock()
	defer r.callMu.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		switch err := r.interruption(); {
		case err != nil || len(p) == 0:
			return 0, c.opError("read", err)
		case r.unread.size > 0:
			n := r.unread.read(p)
			if r.paused && r.unread.size <= r.limit/2 {
				r.paused = false
				c.conn.Resume()
			}
			return n, nil
		case r.finished:
			return 0, io.EOF
		case r.failure != nil:
			return 0, c.opError("read", r.failure)
		}
		r.dst = p
		r.wait()
		n := len(p) - len(r.dst)
		if r.dst = nil; n > 0 {
			return n, nil
		}
	}
}

// received is OnMessage.
func (c *Conn) received(message []byte) {
	r := &c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.closed:
		return
	case r.finished:
		c.out.fail(&brokenError{fmt.Errorf("%w: %w", conn.ErrProtocol, errAfterEnd)})
		c.conn.Abort()
		return
	}
	r.finished = len(message) == 0
	c.guest.Delivered(r.dst != nil && len(message) <= smallMessage)
	if c.out.direct.Load() != directWrites {
		c.out.direct.Store(directWrites)
	}
	if r.dst != nil {
		r.signal()
		c.conn.Reactor().Yield()
	}
	n := copy(r.dst, message)
	r.dst = r.dst[n:]
	r.unread.write(message[n:])
	if r.unread.size >= r.limit {
		r.paused = true
		c.conn.Pause()
	}
}

func (r *reader) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.failure == nil {
		r.failure = err
	}
	r.signal()
}

// close drops what is unread, and reports whether it is the first call.
func (r *reader) close() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	first := !r.closed
	r.closed, r.unread = true, buffer{}
	r.signal()
	return first
}
