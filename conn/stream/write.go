package stream

import (
	"net"

	"github.com/rdmareactor/rdmareactor/conn"
)

// The write buffer is counted in batches. Only the last message of a batch reports
// that it has gone, so the others are packed together and wake nobody.
const (
	batches = 4
	// messageCost is what a message counts for beside its bytes.
	messageCost = 16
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
}

// Write implements [net.Conn]. As with TCP, success means that the bytes are
// queued, not that the peer has them. Concurrent Writes do not interleave.
func (c *Conn) Write(p []byte) (int, error) {
	w := &c.out
	w.callMu.Lock()
	defer w.callMu.Unlock()
	for written := 0; ; {
		piece := p[written:min(len(p), written+w.pieceSize)]
		if err := c.writePiece(piece); err != nil {
			return written, c.opError("write", err)
		}
		if written += len(piece); written == len(p) {
			return written, nil
		}
	}
}

func (c *Conn) writePiece(piece []byte) error {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	for {
		switch err := w.interruption(); {
		case err != nil:
			return err
		case w.failure != nil || len(piece) == 0:
			return w.failure
		case w.unsent < batches:
			return translate(c.send(piece))
		}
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
		w.changed.Signal()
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
	w.changed.Signal()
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
	w.changed.Signal()
}
