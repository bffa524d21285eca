package endpoint

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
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
	n     int
	// borrows means that a request has more than an inline Send sets, such as memory that
	// the batch must not keep alive.
	borrows  bool
	requests [maxBatch]verbs.SendRequest
	segments [maxBatch][sendSegments]verbs.Segment
	bindings [maxBatch]verbs.Binding
	// inline holds the bytes of inline Sends, of which inlined places are taken.
	inline  [maxBatch][maxInline]byte
	inlined int
}

// sendQueue is the state of the requests that have been posted.
type sendQueue struct {
	slots flow.Slots[held]
	// inline is the most bytes that an inline Send takes.
	inline int
	// buffer, if it has bytes, is from the pool and has been staged.
	buffer      verbs.Segment
	unsignalled int
	// signalNext asks for a completion at the end of the batch.
	signalNext, sendFailed bool
}

// held is what a request keeps until it has completed.
type held struct {
	// buffer, if it has bytes, is from the pool.
	buffer verbs.Segment
	op     *Op
	// window is being invalidated.
	window *window
	// fetcher waits for the request's bytes, which belong in bounce if that is set.
	fetcher *largeMessage
	bounce  []byte
	pacer   *flow.Pacer
	size    int
	key     uint32
	// reads means that it counts against the Read depth, and opRead that it is a slice
	// of the application's Read.
	reads, opRead bool
}

// batch returns the loop's batch, with no other queue pair's requests in it. A turn that
// was cut short, as by a logger's panic, may have left some, and those go to their own peer.
func (q *QP) batch() *batch {
	b := &q.shared.batch
	if b.owner != q {
		q.takeBatch()
	}
	return b
}

func (q *QP) takeBatch() {
	b := &q.shared.batch
	if b.n > 0 {
		b.owner.submit(true)
	}
	b.owner = q
}

// hasRoom reports whether n more requests fit the queue and the batch. One place in
// the batch is left for a control frame.
func (q *QP) hasRoom(n int) bool {
	b := &q.shared.batch
	if !q.sending || q.slots.FreeForData() < n {
		return false
	}
	if b.owner != q {
		q.takeBatch()
	}
	if b.n+n >= maxBatch {
		q.events.Writable()
		return false
	}
	return true
}

// add starts the batch's next request, of size bytes, with room for its segments. It
// follows hasRoom.
func (q *QP) add(op verbs.Opcode, flags verbs.SendFlags, size int) *verbs.SendRequest {
	b := &q.shared.batch
	tag, signal := q.slots.Take()
	request := &b.requests[b.n]
	request.ID, request.Op, request.Flags, request.Segments = q.dev.SendID(tag), op, flags, b.segments[b.n][:0]
	b.n, b.borrows = b.n+1, true
	q.unsignalled += size
	if signal || q.unsignalled >= signalBytes {
		q.signalLast()
	}
	return request
}

func (q *QP) signalLast() {
	b := &q.shared.batch
	b.requests[b.n-1].Flags |= verbs.Signalled
	q.slots.Signal()
	q.unsignalled = 0
}

// stage returns memory for a Send of size bytes: the batch's own if the Send can be inline,
// and otherwise a buffer of the pool. If it returns nil, Writable follows. If not, addSend or
// unstage does.
func (q *QP) stage(size int) []byte {
	b := q.batch()
	if size <= q.inline {
		return b.inline[b.inlined][:]
	}
	return q.stageInPool()
}

func (q *QP) stageInPool() []byte {
	buffer, ok := q.dev.SendBuffer()
	if !ok {
		return nil
	}
	q.buffer = buffer
	return q.staged()
}

// staged returns what stage has.
func (q *QP) staged() []byte {
	if q.buffer.Bytes != nil {
		return q.buffer.Bytes[:cap(q.buffer.Bytes)]
	}
	b := &q.shared.batch
	return b.inline[b.inlined][:]
}

// unstage gives back staged memory that was not used after all.
func (q *QP) unstage() {
	if q.buffer.Bytes != nil {
		q.dev.PutSendBuffer(q.buffer)
		q.buffer = verbs.Segment{}
	}
}

// addSend adds a Send of size staged bytes, which more may follow. If op is not nil, it
// stays unfinished until the Send has completed.
func (q *QP) addSend(size, more int, op *Op) *verbs.SendRequest {
	b := &q.shared.batch
	if q.buffer.Bytes != nil || op != nil || more > 0 {
		return q.addHeldSend(size, more, op)
	}
	return q.addInline(b, b.inline[b.inlined][:size])
}

// addInline adds a Send of a frame that lies in the batch's next place for one.
func (q *QP) addInline(b *batch, frame []byte) *verbs.SendRequest {
	tag, signal := q.slots.Take()
	request, segments := &b.requests[b.n], &b.segments[b.n]
	segments[0].Bytes = frame
	request.ID, request.Op, request.Flags, request.Segments = q.dev.SendID(tag), verbs.OpSend, verbs.Inline, segments[:1]
	if signal {
		request.Flags |= verbs.Signalled
	}
	b.n++
	b.inlined++
	return request
}

func (q *QP) addHeldSend(size, more int, op *Op) *verbs.SendRequest {
	b := &q.shared.batch
	request := q.add(verbs.OpSend, 0, size+more)
	staged := verbs.Segment{Bytes: q.staged()[:size], Key: q.buffer.Key}
	if size > 0 {
		request.Segments = append(request.Segments, staged)
	}
	if q.buffer.Bytes == nil {
		b.inlined++
		if more == 0 {
			request.Flags |= verbs.Inline
		}
	}
	if q.buffer.Bytes != nil || op != nil {
		q.slots.Hold(held{buffer: q.buffer, op: ref(op), size: size + more})
	}
	q.buffer = verbs.Segment{}
	return request
}

func ref(op *Op) *Op {
	if op == nil {
		return nil
	}
	return op.Ref()
}

// submit posts the batch, signalling its end only if something waits for that.
func (q *QP) submit(signal bool) {
	b := &q.shared.batch
	if q.signalNext {
		signal, q.signalNext = true, false
	}
	if b.n == 0 || b.owner != q {
		return
	}
	if q.raw == nil {
		// The receives must be posted before the frames that grant them.
		q.dev.Promise(q.credits.Promised())
	}
	if !q.sending {
		q.dropBatch()
		return
	}
	if signal || q.slots.NeedsSignal() {
		q.signalLast()
	}
	_, err := q.dev.PostSend(b.requests[:b.n])
	b.reset()
	if err != nil {
		q.sendFailed = true
		q.broke(fmt.Errorf("post a send: %w", err))
	}
}

func (b *batch) reset() {
	if b.borrows {
		clear(b.requests[:b.n])
		clear(b.segments[:b.n])
	}
	b.n, b.inlined, b.borrows = 0, 0, false
}

// dropBatch forgets the requests of a queue pair that has stopped.
func (q *QP) dropBatch() {
	b := &q.shared.batch
	if b.owner == q {
		b.reset()
		b.owner = nil
	}
}

// Sent implements device.QPOwner.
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
		h.fetcher.fetched(h.size)
	}
	if h.buffer.Bytes != nil {
		q.dev.PutSendBuffer(h.buffer)
	}
}
