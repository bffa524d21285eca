package stream

import (
	"cmp"
	"net"
	"sync/atomic"
	"time"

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

// The peer confirms whole messages, and Close gives up after closePatience without that. So
// messages are large only while the last batch has left quickly. A small one takes 1.3 s
// at 100 kbit/s.
const (
	slowPiece  = 16 << 10
	quickBatch = 200 * time.Millisecond
)

// writer is the direction to the peer.
type writer struct {
	direction
	pieceSize, largestPiece, batchSize int
	// batchBegan is when the oldest unsent batch got its first piece, or the one before it left.
	batchBegan time.Time
	// inBatch counts the bytes of the current batch, and unsent the full batches.
	inBatch, unsent int
	// batchSentFunc is batchSent, bound once so that Write allocates nothing.
	batchSentFunc func(error)
	// direct counts the direct Writes that are left. It needs no lock.
	direct atomic.Int32

	// room is how many more bytes the peer will hold, and saidBlocked means that it has
	// been asked for more.
	room, firstRoom int
	saidBlocked     bool
	// sent counts the bytes that Write has taken, and confirmed those that the peer has.
	sent, confirmed uint64
	// acknowledged counts the peer's bytes that it has been told of, and wroteLately means
	// that a Write has sent something since the last tick.
	acknowledged uint64
	wroteLately  bool
	// idleTicks counts the ticks since sent was sentAtTick.
	sentAtTick uint64
	idleTicks  int

	// midWrite means that a Write has begun and has bytes left. ending, if not zero, is
	// how a drain wants the direction ended after that.
	midWrite bool
	ending   controlKind
	// failure is why nothing more can be written, and ended means that the peer has been told.
	failure error
	ended   bool
	// connClosed means that not even a control message can be sent.
	connClosed bool
	scratch    [controlSize]byte
}

// Write implements [net.Conn]. It takes only what the peer has room for. As with TCP,
// success means that the bytes are queued, and Close tells that the peer has them.
// Concurrent Writes do not interleave.
func (c *Conn) Write(p []byte) (written int, err error) {
	c.noteUse()
	w := &c.out
	w.callMu.Lock()
	defer w.callMu.Unlock()
	for {
		n, entered, err := c.writePiece(p[written:], len(p) <= smallMessage)
		if entered {
			c.assist.Leave()
		}
		written += n
		if err == errDraining && c.listener != nil { //nolint:errorlint // It is never wrapped here.
			c.noteLoss(errLateWrite)
		}
		if err != nil || written == len(p) {
			return written, c.opError("write", err)
		}
	}
}

// writePiece sends the start of rest, and reports whether it has entered the loop as an assist.
func (c *Conn) writePiece(rest []byte, small bool) (n int, entered bool, err error) {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	c.endIfAsked()
	w.midWrite = true
	err = c.awaitRoom(len(rest))
	if err == nil && len(rest) > 0 {
		if small && w.direct.Load() > 0 {
			w.direct.Add(-1)
			entered = c.assist.Enter()
		} else {
			c.assist.Recall()
		}
		n, err = c.send(rest[:min(len(rest), w.pieceSize, w.room)])
	}
	w.midWrite = err == nil && n < len(rest)
	return n, entered, err
}

// awaitRoom waits until some of the bytes that are left can be sent.
func (c *Conn) awaitRoom(left int) error {
	w := &c.out
	for {
		err := cmp.Or(w.interruption(), w.failure)
		if err != nil || left == 0 || (w.room > 0 && w.unsent < batches) {
			return err
		}
		if w.room == 0 && !w.saidBlocked {
			w.saidBlocked = true
			_ = c.controlLocked(controlBlocked, uint64(left))
			continue
		}
		c.assist.Recall()
		w.wait()
	}
}

func (c *Conn) send(piece []byte) (n int, err error) {
	w := &c.out
	c.confirm(c.in.due.Load())
	w.wroteLately = true
	if w.inBatch == 0 && w.unsent == 0 {
		w.batchBegan = time.Now()
	}
	w.inBatch += len(piece) + messageCost
	if w.inBatch < w.batchSize {
		err = c.conn.Send(piece)
	} else {
		err = c.conn.Post(conn.Op{Kind: conn.OpSend, Header: piece, Done: w.batchSentFunc})
		w.inBatch, w.unsent = 0, w.unsent+1
	}
	if err != nil {
		w.failLocked(translate(err))
		return 0, w.failure
	}
	w.room -= len(piece)
	w.sent += uint64(len(piece))
	c.noteLast(false)
	return len(piece), nil
}

// batchSent ignores a failure, which the next send reports.
func (c *Conn) batchSent(error) {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	w.pieceSize = w.largestPiece
	if now.Sub(w.batchBegan) > quickBatch {
		w.pieceSize = min(w.largestPiece, slowPiece)
	}
	w.batchBegan = now
	w.unsent--
	if w.unsent == batches-1 {
		w.signal()
		c.conn.Reactor().Yield()
	}
}

func (c *Conn) receiveAck(total uint64) error {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if total <= w.confirmed || total > w.sent {
		return errControl
	}
	w.confirmed = total
	c.progress.Add(1)
	return nil
}

// unconfirmed returns the number of bytes that the peer is not known to have.
func (w *writer) unconfirmed() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.sent - w.confirmed
}

func (c *Conn) tickWriter() {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	c.releaseUnusedRoom()
	c.endIfAsked()
	if w.ending != 0 && w.failure == nil {
		c.needTick()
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
	return c.opError("close", c.finishWriting(controlEnd, errWriteClosed))
}

// finishWriting sends the end of the stream, once, and has later Writes return refusal.
// c.out.mu is held.
func (c *Conn) finishWriting(end controlKind, refusal error) error {
	w := &c.out
	w.signal()
	if w.ended || w.failure == errPeerClosed { //nolint:errorlint // It is never wrapped here.
		return nil
	}
	if w.failure != nil {
		return w.failure
	}
	err := c.controlLocked(end, 0)
	w.ended = err == nil
	w.failLocked(cmp.Or(err, refusal))
	return err
}

func (w *writer) fail(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.failLocked(err)
}

func (w *writer) failLocked(err error) {
	if w.failure == nil {
		w.failure = err
	}
	w.signal()
}
