package conn

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// maxBatch is how many requests one connection posts before others get a turn.
	maxBatch  = 64
	maxInline = 256
)

// batch is the loop's scratch space for the requests of one post.
type batch struct {
	n        int
	requests [maxBatch]verbs.SendRequest
	segments [maxBatch][sendSegments]verbs.Segment
	bindings [maxBatch]verbs.Binding
	inline   [maxBatch][maxInline]byte
}

// held is what a request keeps until it has completed.
type held struct {
	// buffer, if it has bytes, is from the pool.
	buffer verbs.Segment
	waiter waiter
	// size is the length of a Read that fetches a message.
	size int
}

// waiter is told when a request has completed, or its QP is gone.
type waiter interface {
	completed(l *link, h held, failure error)
}

// hasRoom reports whether n requests of the backlog fit the queue and the batch.
// One place in the batch is left for a control frame.
func (l *link) hasRoom(n int) bool {
	if l.slots.FreeForData() < n {
		return false
	}
	if l.home.batch.n+n >= maxBatch {
		l.work.Schedule()
		return false
	}
	return true
}

// add starts the batch's next request, with room for its segments.
func (l *link) add(op verbs.Opcode, flags verbs.SendFlags, keep held) *verbs.SendRequest {
	request := l.addBare(op, flags)
	if keep.waiter != nil || keep.buffer.Bytes != nil {
		l.slots.Hold(keep)
	}
	return request
}

// addBare is add for a request that holds nothing.
func (l *link) addBare(op verbs.Opcode, flags verbs.SendFlags) *verbs.SendRequest {
	b := &l.home.batch
	tag, signal := l.slots.Take()
	if signal {
		flags |= verbs.Signalled
	}
	request := &b.requests[b.n]
	*request = verbs.SendRequest{}
	request.ID, request.Op, request.Flags, request.Segments = l.qp.SendID(tag), op, flags, b.segments[b.n][:0]
	b.n++
	return request
}

// staging is memory in which the bytes of a Send are put together: the
// batch's own for an inline Send, or else a buffer of the pool.
type staging verbs.Segment

func (s staging) pooled() bool { return cap(s.Bytes) > maxInline }

// stage returns empty memory for a Send of size bytes, which is to be the
// request that follows skip others. One that gathers cannot be inline.
func (l *link) stage(size, skip int, gathers bool) (staging, bool) {
	if b := &l.home.batch; !gathers && size <= min(maxInline, l.qp.Sizes().Inline) {
		return staging{Bytes: b.inline[b.n+skip][:0]}, true
	}
	buffer, ok := l.qp.SendBuffer()
	if ok {
		buffer.Bytes = buffer.Bytes[:0]
	}
	return staging(buffer), ok
}

// addSend adds a Send that starts with staged bytes.
func (l *link) addSend(op verbs.Opcode, flags verbs.SendFlags, s staging, w waiter) *verbs.SendRequest {
	var request *verbs.SendRequest
	switch {
	case s.pooled():
		request = l.add(op, flags, held{buffer: verbs.Segment(s), waiter: w})
	case w != nil:
		request = l.add(op, flags|verbs.Inline, held{waiter: w})
	default:
		request = l.addBare(op, flags|verbs.Inline)
	}
	if len(s.Bytes) > 0 {
		request.Segments = append(request.Segments, verbs.Segment(s))
	}
	return request
}

func (l *link) signalLast() {
	b := &l.home.batch
	b.requests[b.n-1].Flags |= verbs.Signalled
	l.slots.Signal()
}

// submit posts the batch, signalling its end only if something waits for that.
func (l *link) submit(signal bool) {
	b := &l.home.batch
	if b.n == 0 {
		return
	}
	if signal || l.slots.NeedsSignal() {
		l.signalLast()
	}
	_, err := l.qp.PostSend(b.requests[:b.n])
	// The scratch space must not keep the application's memory alive.
	clear(b.segments[:b.n])
	b.n = 0
	if err != nil {
		l.sendFailed = true
		l.broke(fmt.Errorf("post a send: %w", err))
	}
}

// Sent implements device.Endpoint.
func (l *link) Sent(tag uint32, c *verbs.Completion) {
	if c.Status != verbs.StatusOK {
		l.sendFailed = true
		l.completionFailed(c)
		return
	}
	if l.sendFailed {
		// A success no longer vouches for the requests before it.
		return
	}
	l.slots.Complete(tag)
	for h, ok := l.slots.PopCompleted(); ok; h, ok = l.slots.PopCompleted() {
		l.finishHeld(h, nil)
	}
	l.work.Schedule()
}

func (l *link) finishHeld(h held, failure error) {
	if h.waiter != nil {
		h.waiter.completed(l, h, failure)
	}
	if h.buffer.Bytes != nil {
		l.qp.PutSendBuffer(h.buffer)
	}
}

// unstage gives back staged memory that was not used after all.
func (l *link) unstage(s staging) {
	if s.pooled() {
		l.qp.PutSendBuffer(verbs.Segment(s))
	}
}
