package qp

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/qp/slots"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// maxBatch is how many requests one connection posts before others get a turn.
	maxBatch  = 64
	maxInline = 256
	// signalBytes is the most that is posted without asking for a completion, so
	// that a slow link still shows progress.
	signalBytes = 128 << 10
)

// batch is the loop's scratch space for the requests of one post.
type batch struct {
	owner *QP
	// plain counts those of the n requests that refer to no memory of the application's.
	n, plain int
	requests [maxBatch]verbs.SendRequest
	segments [maxBatch][sendSegments]verbs.Segment
	bindings [maxBatch]verbs.Binding
	// inline holds the bytes of inline Sends, of which staged places are taken.
	inline [maxBatch + 1][maxInline]byte
	staged int
	// copied holds the pool buffers of inline Sends, which the post is done with.
	copied []verbs.Segment
}

// sendQueue is the state of the requests that have been posted.
type sendQueue struct {
	slots slots.Queue[held]
	// inline is the most bytes that an inline Send takes.
	inline int
	// reserved is 1 while a frame has been promised a slot.
	reserved int
	// nextBuffer, if it has bytes, is from the pool, for the frame after the reserved one.
	nextBuffer  verbs.Segment
	unsignalled int
	// signalNext asks for a completion at the end of the batch.
	signalNext, sendFailed bool
}

// held is what a request keeps until it has completed.
type held struct {
	// buffer, if it has bytes, is from the pool.
	buffer verbs.Segment
	op     *path.Op
	// window is being invalidated.
	window *window
	// fetcher waits for the request's bytes, which belong in bounce if that is set.
	fetcher path.Fetcher
	bounce  []byte
	pacer   *pacer
	size    int
	key     uint32
	// reads means that it counts against the Read depth, and opRead that it is a slice
	// of the application's Read.
	reads, opRead bool
}

// batch returns the loop's batch, with no other queue pair's requests in it. A turn that
// a callback has cut short may have left some, and those go to their own peer first.
func (q *QP) batch() *batch {
	b := &q.shared.scratch
	if b.owner != q {
		q.takeBatch()
	}
	return b
}

func (q *QP) takeBatch() {
	b := &q.shared.scratch
	if b.owner != nil {
		b.owner.variant.postBatch()
	}
	b.owner = q
}

// hasRoom reports whether n more requests fit the queue and the batch. One place in
// the batch is left for a control frame.
func (q *QP) hasRoom(n int) bool {
	if !q.sending || q.slots.FreeForData() < n+q.reserved {
		return false
	}
	if q.batch().n+n+q.reserved >= maxBatch {
		q.events.Writable()
		return false
	}
	return true
}

// add starts the batch's next request, of size bytes, with room for its segments.
func (q *QP) add(op verbs.Opcode, flags verbs.SendFlags, size int) *verbs.SendRequest {
	b := q.batch()
	tag, signal := q.slots.Take()
	request := &b.requests[b.n]
	*request = verbs.SendRequest{}
	request.ID, request.Op, request.Flags, request.Segments = q.dev.SendID(tag), op, flags, b.segments[b.n][:0]
	b.n++
	if q.unsignalled += size; signal || q.unsignalled >= signalBytes {
		q.signalLast()
	}
	return request
}

func (q *QP) signalLast() {
	b := q.batch()
	b.requests[b.n-1].Flags |= verbs.Signalled
	q.slots.Signal()
	q.unsignalled = 0
}

// stage returns empty memory for a Send of size bytes: the batch's own if the Send
// can be inline, and otherwise a buffer of the pool.
func (q *QP) stage(size int) (verbs.Segment, bool) {
	if size <= q.inline {
		b := q.batch()
		return verbs.Segment{Bytes: b.inline[b.staged][:0]}, true
	}
	buffer, ok := q.nextBuffer, true
	if q.nextBuffer.Bytes = nil; buffer.Bytes == nil {
		buffer, ok = q.dev.SendBuffer()
	}
	buffer.Bytes = buffer.Bytes[:0]
	return buffer, ok
}

func (q *QP) putNextBuffer() {
	if q.nextBuffer.Bytes != nil {
		q.dev.PutSendBuffer(q.nextBuffer)
		q.nextBuffer.Bytes = nil
	}
}

func pooled(staged verbs.Segment) bool { return cap(staged.Bytes) > maxInline }

// unstage gives back staged memory that was not used after all.
func (q *QP) unstage(staged verbs.Segment) {
	if pooled(staged) {
		q.dev.PutSendBuffer(staged)
	}
}

// addSend adds a Send of staged bytes, which more may follow. If op is not nil, it
// stays unfinished until the Send has completed.
func (q *QP) addSend(staged verbs.Segment, more int, flags verbs.SendFlags, op *path.Op) *verbs.SendRequest {
	b, size := q.batch(), len(staged.Bytes)+more
	inline := more == 0 && size <= q.inline
	if inline {
		flags |= verbs.Inline
	}
	request := q.add(verbs.OpSend, flags, size)
	if len(staged.Bytes) > 0 {
		request.Segments = append(request.Segments, staged)
	}
	switch {
	case !pooled(staged):
		b.staged++
	case inline:
		b.copied = append(b.copied, staged)
	default:
		q.slots.Hold(held{buffer: staged, op: ref(op), size: size})
		return request
	}
	if op != nil {
		q.slots.Hold(held{op: op.Ref(), size: size})
	}
	return request
}

func ref(op *path.Op) *path.Op {
	if op == nil {
		return nil
	}
	return op.Ref()
}

// submit posts the batch, signalling its end only if something waits for that.
func (q *QP) submit(signal bool) {
	b := &q.shared.scratch
	signal, q.signalNext = signal || q.signalNext, false
	if !q.sending || b.owner != q || b.n == 0 {
		q.dropBatch()
		return
	}
	if signal || q.slots.NeedsSignal() {
		q.signalLast()
	}
	_, err := q.dev.PostSend(b.requests[:b.n])
	q.dropBatch()
	if err != nil {
		q.sendFailed = true
		q.broke(fmt.Errorf("post a send: %w", err))
	}
}

// dropBatch empties the scratch space, which must not keep memory alive.
func (q *QP) dropBatch() {
	b := &q.shared.scratch
	if b.owner != q {
		return
	}
	if b.plain < b.n {
		clear(b.segments[:b.n])
	}
	for _, buffer := range b.copied {
		q.putNextBuffer()
		q.nextBuffer = buffer
	}
	if q.reserved == 0 {
		q.putNextBuffer()
	}
	b.owner, b.n, b.plain, b.staged, b.copied = nil, 0, 0, 0, b.copied[:0]
}

// Sent implements device.Endpoint.
func (q *QP) Sent(tag uint32, c *verbs.Completion) {
	switch {
	case c.Status == verbs.StatusRemoteAccess:
		q.sendFailed = true
		q.events.Failed(q.explainRefusal(q.slots.Find(tag), c.Err()))
	case c.Status != verbs.StatusOK:
		q.sendFailed = true
		q.completionFailed(c)
	case q.sendFailed:
		// A success no longer vouches for the requests before it.
	default:
		q.slots.Complete(tag)
		for h, ok := q.slots.PopCompleted(); ok; h, ok = q.slots.PopCompleted() {
			q.complete(&h, nil)
		}
		q.events.Writable()
	}
}

// complete lets go of what a request held, when it has completed or its queue is gone.
func (q *QP) complete(h *held, failure error) {
	if h.reads {
		q.reads--
	}
	if h.opRead {
		q.opReads--
	}
	if h.pacer != nil && failure == nil {
		q.noteMoved(h)
	}
	switch {
	case h.op != nil:
		h.op.Unref(failure)
	case h.window != nil:
		q.unbound(h.window, failure)
	case h.fetcher != nil && failure == nil:
		copy(h.bounce, h.buffer.Bytes)
		h.fetcher.Fetched(h.size)
	}
	if h.buffer.Bytes != nil {
		q.dev.PutSendBuffer(h.buffer)
	}
}
