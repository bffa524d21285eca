package iwarp

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// outbound is the sending half of a connection.
type outbound struct {
	cursor
	responses workList
	// spill is a copy of the rest of the FPDU that the socket took part of. So
	// the stream can always be brought to an FPDU's end, whatever becomes of the
	// memory. Its request, spilled, cannot complete meanwhile.
	spill   []byte
	spilled *work
	// segmentSize, if not zero, bounds each write.
	segmentSize      int
	sendMSN, readMSN uint32

	// held keeps a responder silent until the initiator has sent.
	held bool
	// blocked waits for room in the socket.
	blocked bool
	unsent  unsentLimit
	// started is set by the first write.
	started bool
	// broken is why writing failed. The receiving half reports it at the stream's
	// end, so that what has arrived is still delivered.
	broken syscall.Errno
}

var errSourceFault = fmt.Errorf("registered memory became unreadable in the middle of a frame: %w", syscall.EFAULT)

func (q *streamQP) transmit() {
	out := &q.out
	if out.held || out.blocked || out.broken != 0 {
		if out.offset == 0 || out.responding {
			q.nextRequest(&out.cursor)
		}
		q.retire()
		return
	}
	if out.unsent.doublings > 0 && out.unsent.expire(q.stack.host.Now()) {
		q.id.fd.LimitUnsent(out.unsent.bytes())
	}
	more := true
	for budget := writeBudget; more && budget >= writeBudget/2; budget -= max(q.stack.batch.size, copyLimit) {
		more = q.writeBatch(false)
		q.retire()
		more = more && q.state == verbs.QPReady
	}
	if more {
		q.schedule()
	}
}

// writeBatch makes one write, and reports whether another could follow at once.
func (q *streamQP) writeBatch(copyAll bool) bool {
	out, b := &q.out, &q.stack.batch
	limit := writeBudget
	if out.segmentSize > 0 {
		limit = out.segmentSize
	}
	b.reset(limit, q.crc, copyAll)
	after := out.cursor
	full := q.plan(b, &after)
	if b.size == 0 {
		out.cursor = after
		return full
	}
	n, errno := q.stack.vector.Write(q.id.fd, b.finish(), q.crc)
	if n > 0 && !out.started {
		out.started = true
		q.id.onFirstWrite()
	}
	switch {
	case n == b.size:
		out.cursor = after
		return full
	case errno == syscall.EFAULT && !copyAll:
		// Copying finds out whose memory it is.
		return q.writeBatch(true)
	case errno != 0 && errno != syscall.EAGAIN:
		out.broken = errno
	case n == 0 || q.keepRest(b, n):
		out.unsent.filledAt = q.stack.host.Now()
		q.setBlocked(true)
	}
	return false
}

// keepRest moves the cursor past the FPDU in which a write of n bytes ended,
// and spills the rest of it. It reports false if that ended the connection.
func (q *streamQP) keepRest(b *batch, n int) bool {
	i, whole := slices.BinarySearchFunc(b.frames, n, func(f frame, n int) int { return f.end - n })
	f, out := &b.frames[i], &q.out
	if !whole {
		rest := q.stack.spare.buffer()[:f.end-n]
		if !b.extract(rest, n) {
			f.work.status = verbs.StatusLocalProtection
			q.id.end(errSourceFault)
			return false
		}
		out.spill = rest
		if !f.after.responding {
			out.spilled = f.work
		}
	}
	out.cursor = f.after
	return true
}

func (q *streamQP) setBlocked(blocked bool) {
	q.out.blocked = blocked
	q.updateWatch()
}

func (q *streamQP) updateWatch() {
	var want verbs.Readiness
	if !q.in.starved {
		want = verbs.Readable
	}
	if q.out.blocked {
		want |= verbs.Writable
	}
	err := q.id.watch.Want(want)
	if err != nil {
		q.id.end(err)
	}
}

// resume goes on when the socket has room again.
func (q *streamQP) resume() {
	out := &q.out
	if len(out.spill) > 0 {
		n, errno := q.id.fd.Write(out.spill)
		if errno != syscall.EAGAIN {
			out.broken = errno
		}
		out.spill = out.spill[:copy(out.spill, out.spill[n:])]
		if len(out.spill) == 0 {
			q.stack.spare.recycleBuffer(&out.spill)
			out.spilled = nil
		} else if out.broken == 0 {
			return
		}
	}
	if out.blocked && out.unsent.drained(q.stack.host.Now()) {
		q.id.fd.LimitUnsent(out.unsent.bytes())
	}
	out.blocked = false
	q.transmit()
	if q.state == verbs.QPReady && !out.blocked {
		q.setBlocked(false)
	}
}

// retire completes what the cursor has passed, and ends the connection if the
// cursor has come to something that failed.
func (q *streamQP) retire() {
	out := &q.out
	if q.state != verbs.QPReady {
		return
	}
	for out.responses.head != out.response {
		q.stack.spare.recycle(out.responses.pop())
	}
	for w := q.sends.head; w != out.request && w != out.spilled && (w.op != verbs.OpRead || w.done); w = q.sends.head {
		q.completeSend(verbs.StatusOK)
	}
	w := out.response
	if w != nil && w.fault != rdmap.None {
		q.withdraw(w)
		return
	}
	// Earlier requests finish first, unless a torn message would hold them up.
	w = out.request
	if w != nil && w.status != verbs.StatusOK && (w == q.sends.head || out.offset > 0 && !out.responding) {
		q.terminate(rdmap.Terminate{Fault: rdmap.LocalFailure})
	}
}
