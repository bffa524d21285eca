package fabric

import (
	"bytes"
	"slices"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// request is a send-queue request on its way.
type request struct {
	verbs.SendRequest
	serial, size int
	binding      verbs.Binding
	// data, if copied, stands in for the segments.
	data   []byte
	copied bool
	misses int
	done   bool
	status verbs.Status
}

func (r *request) fetches() bool {
	return r.Op == verbs.OpRead || r.Op == verbs.OpFetchAdd || r.Op == verbs.OpCompareSwap
}

// outgoing is the size of the payload that travels with the request.
func (r *request) outgoing() int {
	if r.fetches() {
		return 0
	}
	return r.size
}

func (q *qp) PostSend(requests []verbs.SendRequest) (int, error) {
	err := q.takesWork("PostSend")
	if err != nil {
		return 0, err
	}
	defer q.ring()
	for i := range requests {
		r := &request{SendRequest: requests[i], serial: q.posted + 1, size: sizeOf(requests[i].Segments)}
		err := q.check(r)
		if err != nil {
			return i, err
		}
		if r.Flags&verbs.Inline != 0 {
			r.data, r.copied, r.Segments = bytes.Clone(gather(r.Segments)), true, nil
		}
		r.Segments = slices.Clone(r.Segments)
		if r.Op == verbs.OpBind {
			r.binding = *r.Bind
		}
		q.posted++
		q.pd.pin(r.Segments, 1)
		q.unfinished.Push(r)
	}
	return len(requests), nil
}

func (q *qp) check(r *request) error {
	var fault string
	atomic := r.fetches() && r.Op != verbs.OpRead
	switch {
	case (r.Op == verbs.OpSendImmediate || r.Op == verbs.OpWriteImmediate) && !q.can.Immediate:
		return unsupported("immediate data")
	case (r.Op == verbs.OpSendInvalidate || r.Op == verbs.OpBind || r.Op == verbs.OpInvalidate) && !q.can.Windows:
		return unsupported("memory windows")
	case atomic && !q.can.Atomics:
		return unsupported("atomics")
	case q.posted-q.freed == q.sizes.SendDepth:
		return q.fabric.misuse("a send queue of depth %d overflowed: %w", q.sizes.SendDepth, verbs.ErrQueueFull)
	case q.state == verbs.QPInit:
		fault = "comes before the handshake"
	case r.Op >= verbs.OpReceive, r.Op == verbs.OpBind && r.Bind == nil, atomic && r.size != 8, r.size > q.limits.MessageSize:
		fault = "is malformed"
	case len(r.Segments) > q.sizes.SendSegments, r.fetches() && len(r.Segments) > q.limits.ReadSegments:
		fault = "has too many segments"
	case r.Flags&verbs.Inline != 0 && (r.fetches() || r.size > q.sizes.Inline):
		fault = "cannot be inline"
	case r.fetches() && q.status().InitiatorDepth == 0:
		fault = "reads although no Reads were negotiated"
	default:
		return nil
	}
	return q.fabric.misuse("a request with opcode %d %s: %w", r.Op, fault, syscall.EINVAL)
}

// ring has the device look at the send queue.
func (q *qp) ring() {
	q.flushIfFailed()
	if !q.rung {
		q.rung = true
		q.fabric.soon(q.transmit)
	}
}

func (q *qp) working() bool { return q.state == verbs.QPReady && !q.gone }

func (q *qp) transmit() {
	q.rung = false
	for q.working() && q.started < q.unfinished.Len() {
		r := *q.unfinished.At(q.started)
		if q.started > 0 && (*q.unfinished.At(q.started - 1)).status != verbs.StatusOK ||
			r.fetches() && q.reads == q.status().InitiatorDepth || r.Flags&verbs.Fence != 0 && q.reads > 0 {
			return
		}
		q.started++
		if q.started == 1 {
			q.lastAnswer = q.fabric.now
		}
		q.start(r)
	}
}

func (q *qp) start(r *request) {
	switch {
	case r.Op == verbs.OpBind:
		q.finish(r, statusUnless(q.bind(r.Key, r.binding), verbs.StatusBind))
	case r.Op == verbs.OpInvalidate:
		// It is no fault if the peer has invalidated the key first.
		w := q.windows[r.Key>>8]
		q.finish(r, statusUnless(q.invalidate(r.Key) || w != nil && w.region == nil && w.key == r.Key, verbs.StatusBind))
	case !q.pd.allows(r.Segments, 0):
		q.finish(r, verbs.StatusLocalProtection)
	case q.node.isIWARP() && !r.fetches():
		// A completion means only that TCP has taken the bytes.
		if !r.copied {
			r.data, r.copied = bytes.Clone(gather(r.Segments)), true
		}
		q.out.carry(r.size, func() bool { return q.id.peer.qp.serve(q, r) })
		q.finish(r, verbs.StatusOK)
	default:
		if r.fetches() {
			q.reads++
		}
		// The source is read as late as can be, which shows up its early reuse.
		q.out.carry(r.outgoing(), func() bool { return !q.working() || q.deliver(r) })
		q.watch()
	}
}

func statusUnless(ok bool, failure verbs.Status) verbs.Status {
	if ok {
		return verbs.StatusOK
	}
	return failure
}

// watch fails the QP if its peer stays silent through every retry.
func (q *qp) watch() {
	if q.watching || q.started == 0 || !q.working() || q.node.isIWARP() {
		return
	}
	s := q.status()
	patience := max(4096*time.Nanosecond<<s.ACKTimeout*time.Duration(s.RetryCount+1), 2*maxPause)
	left := patience - q.fabric.now.Sub(q.lastAnswer)
	if left <= 0 {
		q.finish(*q.unfinished.Front(), verbs.StatusRetryExceeded)
		return
	}
	q.watching = true
	q.fabric.after(left, func() {
		q.watching = false
		q.watch()
	})
}

// answered takes the peer's verdict on a request, and what that fetched.
func (q *qp) answered(r *request, status verbs.Status, data []byte) {
	if !q.working() || r.done {
		return
	}
	q.lastAnswer = q.fabric.now
	if r.fetches() && status == verbs.StatusOK {
		status = statusUnless(q.pd.allows(r.Segments, verbs.LocalWrite), verbs.StatusLocalProtection)
		if status == verbs.StatusOK {
			scatter(r.Segments, data)
		}
		q.reads--
		q.ring()
	}
	q.finish(r, status)
}

// finish settles a request, and completes all that no longer wait for another.
func (q *qp) finish(r *request, status verbs.Status) {
	r.done, r.status = true, status
	for q.working() && q.started > 0 && (*q.unfinished.Front()).done {
		oldest := q.takeOldest()
		q.started--
		q.report(oldest, oldest.status)
		if oldest.status != verbs.StatusOK {
			q.fail()
		}
	}
}

func (q *qp) takeOldest() *request {
	r := q.unfinished.Pop()
	q.pd.pin(r.Segments, -1)
	return r
}

func (q *qp) report(r *request, status verbs.Status) {
	if status == verbs.StatusOK && r.Flags&verbs.Signalled == 0 {
		return
	}
	c := verbs.Completion{ID: r.ID, Status: status, Op: r.Op}
	switch r.Op {
	case verbs.OpSendImmediate, verbs.OpSendInvalidate:
		c.Op = verbs.OpSend
	case verbs.OpWriteImmediate:
		c.Op = verbs.OpWrite
	default:
	}
	q.sendCQ.add(completion{c, q, r.serial}, false)
}
