package stream

import (
	"io"
	"sync/atomic"
)

// reader is the direction from the peer.
type reader struct {
	direction
	unread buffer
	window window
	// dst is the unfilled part of a waiting Read's slice. Messages go straight
	// there, and go on doing so until its goroutine runs.
	dst []byte
	// received counts the bytes that have arrived. Of them, due are to be confirmed by the next
	// tick, which a Write can do sooner and for nothing. It needs no lock.
	received uint64
	due      atomic.Uint64
	// finished means that the peer has ended its direction, and cut is why, unless its program did.
	finished bool
	cut      error
	// failure follows the unread bytes, unless the peer had finished.
	failure error
	// held means that a drain would wait for nothing but the unread bytes.
	held bool
}

// Read implements [net.Conn]. What arrived before a failure can still be read.
func (c *Conn) Read(p []byte) (int, error) {
	r := &c.in
	r.callMu.Lock()
	defer r.callMu.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		err := r.interruption()
		switch {
		case err != nil || len(p) == 0:
			return 0, c.opError("read", err)
		case r.unread.size > 0:
			return c.readBuffered(p), nil
		case r.cut != nil:
			return 0, c.opError("read", r.cut)
		case r.finished:
			return 0, io.EOF
		case r.failure != nil:
			return 0, c.opError("read", r.failure)
		}
		r.dst = p
		r.wait()
		n := len(p) - len(r.dst)
		r.dst = nil
		if n > 0 {
			c.noteLast(true)
			return n, nil
		}
	}
}

func (c *Conn) readBuffered(p []byte) int {
	r := &c.in
	n := r.unread.read(p)
	c.noteLast(true)
	c.grantRoom()
	if r.held && r.unread.size == 0 {
		c.loop().Post(c.leave)
	}
	return n
}

// noteLast records whether the program's latest call was a Read or a Write.
func (c *Conn) noteLast(read bool) {
	if c.readLast.Load() != read {
		c.readLast.Store(read)
	}
}

func (c *Conn) receiveData(message []byte, small bool) error {
	c.noteUse()
	r := &c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.finished {
		return errAfterEnd
	}
	if len(message) > r.window.room {
		return errOverrun
	}
	r.window.room -= len(message)
	r.received += uint64(len(message))
	if r.closed {
		// The peer's answer to our close is behind these bytes.
		c.progress.Add(1)
		return nil
	}
	if !c.ticking {
		r.due.Store(r.received)
		c.needTick()
	}
	c.assist.Delivered(r.dst != nil && small)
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
	c.grantRoom()
	return nil
}

// receiveEnd takes the end of the peer's direction. With cut, Read returns that for io.EOF.
func (c *Conn) receiveEnd(cut error) error {
	r := &c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.finished {
		return errAfterEnd
	}
	r.finished, r.cut = true, cut
	r.endWindow()
	c.out.mu.Lock()
	c.confirm(r.received)
	c.out.mu.Unlock()
	r.signal()
	c.conn.Reactor().Yield()
	return nil
}

// confirm tells the peer that so many bytes have arrived, unless it knows. c.out.mu is held.
func (c *Conn) confirm(received uint64) {
	if received > c.out.acknowledged {
		c.out.acknowledged = received
		// A failure reaches the program through OnClose.
		_ = c.controlLocked(controlAck, received)
	}
}

// confirmDue sends an Ack in a frame of its own only if no Write has carried the one that was
// due. So a stream that talks both ways never does. c.in.mu is held.
func (c *Conn) confirmDue() {
	r, w := &c.in, &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.acknowledged < r.due.Load() || !w.wroteLately {
		c.confirm(r.received)
	}
	w.wroteLately = false
	r.due.Store(r.received)
	if w.acknowledged < r.received {
		c.needTick()
	}
}

func (c *Conn) tickReader() {
	r := &c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	c.confirmDue()
	if r.window.wanted > 0 && r.window.room == 0 {
		c.growWindow()
	}
}

// holdUntilRead reports whether there are unread bytes. If so, the Read that takes the
// last of them has the stream leave its reactor.
func (r *reader) holdUntilRead() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held = r.unread.size > 0
	return r.held
}

func (r *reader) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.failure == nil {
		r.failure = err
	}
	r.endWindow()
	r.signal()
}

// close drops what is unread, and reports whether it is the first call.
func (r *reader) close() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	first := !r.closed
	r.closed, r.unread = true, buffer{}
	r.endWindow()
	r.signal()
	return first
}
