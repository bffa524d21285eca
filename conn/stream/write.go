package stream

import (
	"net"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn"
)

// The write buffer is counted in batches. Only the last message of a batch reports
// that it has gone, so the others are packed together and wake nobody.
const (
	batches = 4
	// messageCost is what a message counts for beside its bytes.
	messageCost = 16
)

// After a message has arrived, the next directWrites Writes are taken for its answer. If
// they are small and the loop sleeps, their caller sends them. Longer runs are worth batching.
const (
	directWrites = 4
	smallMessage = 16 << 10
)

// writer is the direction to the peer.
type writer struct {
	direction
	pieceSize, batchSize int
	// inBatch counts the bytes of the current batch, and unsent the full batches.
	inBatch, unsent int
	// batchSentFunc is batchSent, bound once so that Write allocates nothing.
	batchSentFunc func(error)
	// failure is why nothing more can be written.
	failure error
	// direct counts the direct Writes that are left. It needs no lock.
	direct atomic.Int32
}

// Write implements [net.Conn]. As with TCP, success means that the bytes are
// queued, not that the peer has them. Concurrent Writes do not interleave.
func (c *Conn) Write(p []byte) (int, error) {
	w := &c.out
	w.callMu.Lock()
	defer w.callMu.Unlock()
	for written := 0; ; {
		piece := p[written:min(len(p), written+w.pieceSize)]
		entered, err := c.writePiece(piece, len(p) <= smallMessage)
		if entered {
			c.guest.Leave()
		}
		if err != nil {
			return written, c.opError("write", err)
		}
		if written += len(piece); written == len(p) {
			return written, nil
		}
	}
}

// writePiece reports whether it has entered the loop as a guest.
func (c *Conn) writePiece(piece []byte, small bool) (entered bool, err error) {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	for {
		switch err := w.interruption(); {
		case err != nil:
			return false, err
		case w.failure != nil || len(piece) == 0:
			return false, w.failure
		case w.unsent >= batches:
		case small && w.direct.Load() > 0:
			w.direct.Add(-1)
			entered = c.guest.Enter()
			return entered, translate(c.send(piece))
		default:
			c.guest.Recall()
			return false, translate(c.send(piece))
		}
		c.guest.Recall()
		w.wait()
	}
}

func (c *Conn) send(piece []byte) error {
	w := &c.out
	if w.inBatch += len(piece) + messageCost; w.inBatch < w.batchSize {
		return c.conn.Send(piece)
	}
	err := c.conn.Post(conn.Op{Kind: conn.OpSend, Header: piece, Done: w.batchSentFunc})
	if err == nil {
		w.inBatch, w.unsent = 0, w.unsent+1
	}
	return err
}

// batchSent ignores a failure, which the next send reports.
func (c *Conn) batchSent(error) {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unsent--; w.unsent == batches-1 {
		w.signal()
		c.conn.Reactor().Yield()
	}
}

// CloseWrite ends our direction: the peer reads what was written and then io.EOF,
// and may go on writing for as long as it likes. It does not wait, and releases
// a blocked Write. The stream must still be closed.
func (c *Conn) CloseWrite() error {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return c.opError("close", net.ErrClosed)
	}
	return c.opError("close", c.finishWriting())
}

// finishWriting sends the end of the stream, once. c.out.mu is held.
func (c *Conn) finishWriting() error {
	w := &c.out
	w.signal()
	if w.failure == errWriteClosed || w.failure == errPeerClosed { //nolint:errorlint // They are never wrapped here.
		return nil
	}
	if w.failure == nil {
		w.failure = translate(c.conn.Send(nil))
	}
	err := w.failure
	if err == nil {
		w.failure = errWriteClosed
	}
	return err
}

func (w *writer) fail(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.failure == nil {
		w.failure = err
	}
	w.signal()
}
