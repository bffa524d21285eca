package backlog

import (
	"context"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

const (
	// perTurn is how many items or callbacks one connection gets through before
	// others have their turn.
	perTurn = 256
	// framesPerLimit keeps the open frame, which the limit does not count, small
	// beside it.
	framesPerLimit = 16
)

// Sink takes what leaves the backlog. A method that returns false has to wait, and
// the sink sees to it that the connection gets another turn.
type Sink interface {
	// SendOp posts what it can of an op, and reports whether the next may start.
	SendOp(*path.Op) bool
}

// Packer is a sink that takes small messages in frames. All its own methods but
// SendPacked run under the queue's lock.
type Packer interface {
	Sink
	// OpenFrame may return path memory for Send to fill. It is wanted for this turn
	// alone, or with keep until a later one.
	OpenFrame(keep bool) []byte
	// SealFrame takes that memory back. It may be empty.
	SealFrame(Packed)
	// ReservePacked reports whether small messages can go now. If so, SendPacked follows.
	ReservePacked(size int) bool
	SendPacked(Packed)
}

// loopState is the part of a queue that the loop alone uses, as it does the
// methods in this file.
type loopState struct {
	sink   Sink
	packer Packer
	// head has left items and is not yet all posted.
	head *path.Op
	// freed has left the backlog but is not yet taken off its total.
	freed int
	// reading is the chunk of the last item taken.
	reading   *bulk.Buffer
	callbacks fifo.Queue[callback]
	// barrier is the step that a callback without done stands for.
	barrier func() (finished bool)
	// hasFrame copies whether frame has a body.
	hasFrame bool
	// active means that messages have moved since the last Tick, and wasActive
	// that there may still be memory to give back.
	active, wasActive bool
	// writable means that a full queue has had room since Writable last said so.
	writable bool
}

type callback struct {
	done func(error)
	err  error
}

// Attach names the sink. It must be a Packer if the limits have a FrameBody.
func (q *Queue) Attach(sink Sink) {
	q.sink = sink
	q.packer, _ = sink.(Packer)
}

// BeginDelivery says that OnMessage is about to run. Its answers go straight into
// a frame if the sink has one, and need not wake the loop, because Drain follows.
func (q *Queue) BeginDelivery() {
	q.turn.Store(delivering)
	if q.active = true; q.hasFrame || q.head != nil || q.packer == nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.openFrame(false)
}

func (q *Queue) openFrame(keep bool) {
	if q.items.Len() == 0 && q.refusal == nil && !q.full && q.limit >= framesPerLimit*q.limits.FrameBody {
		q.frame.Body = q.packer.OpenFrame(keep)
		q.hasFrame = q.frame.Body != nil
	}
}

func (q *Queue) sealFrame() {
	if q.hasFrame {
		q.active = q.active || q.frame.Messages > 0
		q.packer.SealFrame(q.frame)
		q.frame, q.hasFrame = Packed{}, false
	}
}

// NextFrame starts a new frame in the middle of a delivery if the open one is more
// than half full, and reports whether it did.
func (q *Queue) NextFrame() bool {
	if !q.hasFrame {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if 2*len(q.frame.Body) <= q.limits.FrameBody {
		return false
	}
	q.sealFrame()
	q.openFrame(false)
	return true
}

// Drain gives the sink what it will take, in order, and reports whether that was
// everything.
func (q *Queue) Drain() (empty bool) {
	for range perTurn {
		if q.head != nil && !q.sendHead() {
			q.turn.Store(due)
			q.Settle()
			return false
		}
		var next item
		switch empty := q.take(&next); {
		case next.op != nil:
			q.head, q.active = next.op, true
		case next.chunk != nil:
			q.packer.SendPacked(next.Packed)
			q.freed, q.active = q.freed+len(next.Body), true
		default:
			return empty
		}
	}
	q.owner.Schedule()
	return false
}

func (q *Queue) sendHead() bool {
	switch op := q.head; {
	case op.Cancelled():
		q.head = nil
		op.Unref(context.Canceled)
	case q.sink.SendOp(op):
		q.head = nil
		op.Unref(nil)
	default:
		return false
	}
	return true
}

// take sends the open frame and fills in the next item that can go. Messages that
// cannot stay in the queue, so that more can join them.
func (q *Queue) take(next *item) (empty bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sealFrame()
	q.settle()
	if q.items.Len() == 0 {
		if q.tail != nil {
			q.tail.Bytes = q.tail.Bytes[:0]
		}
		if q.active && q.packer != nil {
			q.openFrame(true)
		}
		q.turn.Store(asleep)
		return true
	}
	if front := q.items.Front(); front.op == nil && !q.packer.ReservePacked(len(front.Body)) {
		q.turn.Store(due)
		return false
	}
	*next = q.pop()
	return false
}

// pop also frees the chunk that the queue has moved past.
func (q *Queue) pop() item {
	next := q.items.Pop()
	if next.op != nil || next.chunk == q.reading {
		return next
	}
	if q.reading != nil {
		q.put(q.spare)
		q.spare = q.reading
	}
	q.reading = next.chunk
	return next
}

func (q *Queue) put(chunk *bulk.Buffer) {
	if chunk != nil {
		q.buffers.Put(chunk)
	}
}

// Settle takes what has been sent off the total.
func (q *Queue) Settle() {
	if q.freed > 0 {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.settle()
	}
}

func (q *Queue) settle() {
	q.totals.Backlog, q.freed = q.totals.Backlog-q.freed, 0
	if q.full && q.totals.Backlog < q.limit {
		q.full, q.answerOwed, q.writable = false, false, true
		q.Clear(Full)
		q.wakeSenders()
		q.owner.Schedule()
	}
}

// HadRoom reports whether a full queue has had room since Writable was called.
func (q *Queue) HadRoom() bool { return q.writable }

// Writable reports whether the queue takes work now.
func (q *Queue) Writable() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.writable = false
	return q.refusal == nil && !q.full
}

// Empty reports whether everything has been given to the sink.
func (q *Queue) Empty() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.head == nil && q.items.Len() == 0 && q.frame.Messages == 0
}

// Finished takes back an op that nothing refers to any more.
func (q *Queue) Finished(op *path.Op) {
	q.freed += op.Charge
	if op.Claim != nil {
		op.Claim.Op = nil
		q.owner.Yield()
	}
	if op.Done != nil {
		q.Later(op.Done, op.Err)
	}
	q.recycle(op)
}

// Later queues one of the application's callbacks, behind those of finished ops.
func (q *Queue) Later(done func(error), err error) {
	q.callbacks.Push(callback{done, err})
	q.owner.Schedule()
}

// LaterUntil queues a step that runs in each turn until it has finished, and holds up
// the callbacks behind it. There is one at a time.
func (q *Queue) LaterUntil(step func() (finished bool)) {
	q.barrier = step
	q.Later(nil, nil)
}

// RunCallbacks runs a turn's worth of them, and reports whether that was all.
func (q *Queue) RunCallbacks() bool {
	for n := 0; q.callbacks.Len() > 0; n++ {
		if n == perTurn || (q.callbacks.Front().done == nil && !q.barrier()) {
			q.owner.Schedule()
			return false
		}
		next := q.callbacks.Pop()
		if next.done != nil {
			next.done(next.err)
		}
	}
	return true
}

// Withdraw lets go of a cancelled op's memory, however long the backlog waits.
func (q *Queue) Withdraw(claim *path.Claim) {
	if claim.Op != nil {
		claim.Op.DropSlices()
		q.owner.Schedule()
	}
}

// Tick gives back the memory of a queue that has rested since the last call.
func (q *Queue) Tick() {
	rested := q.wasActive && !q.active
	if q.wasActive, q.active = q.active, false; !rested {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	// A frame that has just been written to is about to be sent.
	if q.frame.Messages == 0 {
		q.sealFrame()
	}
	q.trim()
}

func (q *Queue) trim() {
	q.put(q.spare)
	if q.spare = nil; q.items.Len() == 0 {
		// The last item taken was in the tail.
		q.put(q.tail)
		q.tail, q.reading = nil, nil
	}
	q.items.Trim()
	q.callbacks.Trim()
}

// Detach gives up the open frame, with whatever it holds. It follows Refuse.
func (q *Queue) Detach() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.frame.Messages = 0
	q.sealFrame()
	q.sink, q.packer = nil, nil
}

// Discard fails a turn's worth of what was never sent, and reports whether the
// queue is as new. It follows Detach.
func (q *Queue) Discard(failure error) bool {
	if op := q.head; op != nil {
		q.head = nil
		op.Unref(failure)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for n := 0; q.items.Len() > 0; n++ {
		if n == perTurn {
			q.owner.Schedule()
			return false
		}
		if next := q.pop(); next.op != nil {
			next.op.Unref(failure)
		}
	}
	q.trim()
	q.totals.Backlog, q.freed, q.full, q.answerOwed, q.writable = 0, 0, false, false, false
	q.Clear(Full)
	return true
}
