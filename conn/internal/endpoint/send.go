package endpoint

import (
	"context"

	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// sender is the state of our direction.
type sender struct {
	// lendFrom is the size from which a message is lent, and zero for never.
	lendFrom int
	// lent counts the messages that the peer has yet to fetch, and fetched copies
	// its own count.
	lent    int
	fetched uint8
	// starved means that there was no room for a frame in the last turn.
	starved           bool
	finSent, finAcked bool
}

// send ends a turn. It posts what it can, and reports whether both directions have ended
// and the connection may disconnect.
func (e *Endpoint) send() (drained bool) {
	if e.raw {
		return e.sendRaw()
	}
	e.starved = false
	if e.layer == nil {
		// Fetches go before the backlog, which may itself be waiting for the peer.
		if len(e.unfinished) > 0 {
			e.fetch()
		}
		e.qp.postInvalidations()
	} else if e.resume != nil && e.EndedCleanly() {
		e.resume.End()
	}
	if e.owesProgress {
		e.owesProgress = false
		e.status.Flags ^= wire.Progress
		e.setStatus()
	}
	empty := e.sendBacklog()
	// The peer may disconnect after Fin, so the request for a proof goes first.
	if e.closing && empty && !e.finSent && (e.layer != nil || !e.qp.wantsUpdate) {
		e.finSent = e.sendFrame(wire.Fin, nil)
	}
	idle := e.flush(path.Hints{
		Waiting: e.lent > 0 || e.finSent != e.finAcked || e.status.Flags&wire.WantsProgress != 0,
		Behind:  e.backlog.Any() || e.arrived.Len() > 0,
		Closing: e.closing,
	})
	return e.closing && idle && e.EndedCleanly()
}

// sendEarly posts the answers to the frames before, in the middle of a delivery, once they
// fill half a frame. The peer can then work on them meanwhile.
func (e *Endpoint) sendEarly() {
	b := e.backlog
	b.mu.Lock()
	worthwhile := b.items.Len() > 0 || 2*len(b.open.body) > e.limits.FrameBody
	b.mu.Unlock()
	if worthwhile && e.running() && !e.starved {
		e.sendBacklog()
		e.flush(path.Hints{Behind: true})
		b.turn.Store(delivering)
	}
}

// sendBacklog sends what it can, in order, and reports whether that was everything. If
// not, another turn follows when there is room.
func (e *Endpoint) sendBacklog() (empty bool) {
	b := e.backlog
	if b.head != nil && !e.sendHead() {
		return e.awaitRoom()
	}
	b.mu.Lock()
	if b.items.Len() > 0 && !e.sendItems() {
		b.mu.Unlock()
		return e.awaitRoom()
	}
	if b.open.messages > 0 {
		if !e.sendPacked(&b.open) {
			b.mu.Unlock()
			return e.awaitRoom()
		}
		b.open.body, b.open.messages = b.open.body[:0], 0
	}
	if b.openAt > 0 && b.chunk != nil {
		b.openFrame(0)
	}
	b.settleLocked()
	b.turn.Store(asleep)
	b.mu.Unlock()
	return true
}

func (e *Endpoint) awaitRoom() (empty bool) {
	e.backlog.turn.Store(due)
	if e.backlog.freed > 0 {
		e.backlog.settle()
	}
	return false
}

// sendItems is called with the backlog's lock, and lets go of it around each op.
func (e *Endpoint) sendItems() (all bool) {
	b := e.backlog
	for n := 0; b.items.Len() > 0; n++ {
		if n == perTurn {
			e.job.Schedule()
			return false
		}
		next := b.items.Front()
		if next.messages > 0 && !e.sendPacked(&next.packed) {
			return false
		}
		b.head = next.op
		b.dropItem()
		if b.head != nil && !e.sendHeadUnlocked() {
			return false
		}
	}
	return true
}

func (e *Endpoint) sendHeadUnlocked() bool {
	e.backlog.mu.Unlock()
	sent := e.sendHead()
	e.backlog.mu.Lock()
	return sent
}

func (e *Endpoint) sendHead() bool {
	b := e.backlog
	op := b.head
	b.active = true
	switch {
	case op.Cancelled():
		b.head = nil
		op.Unref(context.Canceled)
	case e.sendOp(op):
		b.head = nil
		op.Unref(nil)
	default:
		return false
	}
	return true
}

func (e *Endpoint) sendPacked(frame *packed) bool {
	if !e.sendFrame(wire.Packed, frame.body) {
		return false
	}
	b, size := e.backlog, len(frame.body)
	e.countSent(frame.messages, size-frame.messages*wire.RecordOverhead)
	b.freed, b.active = b.freed+size, true
	return true
}

// sendFrame sends a data frame, if it can.
func (e *Endpoint) sendFrame(kind wire.Kind, body []byte) (sent bool) {
	switch {
	case e.status.Flags&wire.Blocked != 0 && !e.mayUnblock(len(body)):
	case e.layer != nil:
		sent = e.layer.Send(kind, body)
	case e.qp.opReads > 0:
		// The frame may tell the peer to reuse what they read.
		return false
	default:
		sent = e.qp.Send(kind, body)
	}
	e.starved = !sent
	if sent {
		e.noteData()
	}
	return sent
}

// mayUnblock reports whether a frame has room, and then no longer says Blocked.
func (e *Endpoint) mayUnblock(size int) bool {
	if e.reserve(size) == nil {
		return false
	}
	e.carrier().Cancel()
	return true
}

func (e *Endpoint) countSent(messages, bytes int) {
	totals := e.shared.totals
	totals.MessagesSent += int64(messages)
	totals.BytesSent += int64(bytes)
}

// reserve gets memory for a data frame, whose header must no longer say Blocked.
func (e *Endpoint) reserve(size int) (body []byte) {
	if e.layer != nil {
		body = e.layer.Reserve(size)
	} else {
		body = e.qp.Reserve(size)
	}
	e.starved = body == nil
	if body != nil && e.status.Flags&wire.Blocked != 0 {
		e.status.Flags &^= wire.Blocked
		e.setStatus()
	}
	return body
}

func (e *Endpoint) noteData() {
	e.progress++
	e.sinceData = 0
	e.liveness.Sent()
}

func (e *Endpoint) flush(hints path.Hints) (idle bool) {
	if e.layer != nil {
		return e.layer.Flush(hints)
	}
	return e.qp.Flush(hints)
}

// carrier is what takes our frames, for the calls that are rare.
func (e *Endpoint) carrier() path.Path {
	if e.layer != nil {
		return e.layer
	}
	return e.qp
}

func (e *Endpoint) setStatus() { e.carrier().Announce(e.status) }

// announce sees to it that the peer hears of the status.
func (e *Endpoint) announce() {
	e.setStatus()
	e.job.Schedule()
}
