// Package slots counts the slots of a send queue, apart from credits: a reply can
// be polled before the completion of the send that it answers. A device frees a
// slot only when that request's completion, or a later one, has been polled.
package slots

import "github.com/rdmareactor/rdmareactor/internal/fifo"

// reserved slots are for control frames and for what unblocks the peer.
const reserved = 2

// Queue tracks the requests of one send queue, with a T for those that hold
// something until they complete. Tags count from 1, and wrap.
type Queue[T any] struct {
	depth                        uint32
	posted, signalled, completed uint32
	holding                      fifo.Queue[entry[T]]
}

type entry[T any] struct {
	tag  uint32
	held T
}

// New returns an empty queue.
func New[T any](depth int) Queue[T] { return Queue[T]{depth: uint32(depth)} }

// Free counts all vacant slots.
func (q *Queue[T]) Free() int { return int(q.depth - (q.posted - q.completed)) }

// FreeForData counts the vacant slots that are not reserved.
func (q *Queue[T]) FreeForData() int { return q.Free() - min(reserved, int(q.depth)/4) }

// Empty reports whether every request is known to have completed.
func (q *Queue[T]) Empty() bool { return q.posted == q.completed }

// Settled reports whether no further completion is due.
func (q *Queue[T]) Settled() bool { return q.signalled == q.completed }

// Take claims a free slot. The request must be signalled if it says so, which
// keeps the queue from filling with requests that will never be reported.
func (q *Queue[T]) Take() (tag uint32, signal bool) {
	q.posted++
	if signal = q.posted-q.signalled >= max(1, q.depth/4); signal {
		q.signalled = q.posted
	}
	return q.posted, signal
}

// Hold keeps held until the request last taken has completed.
func (q *Queue[T]) Hold(held T) { q.holding.Push(entry[T]{q.posted, held}) }

// HoldWithNewest keeps held for as long as the value last held, which must exist.
func (q *Queue[T]) HoldWithNewest(held T) { q.holding.Push(entry[T]{q.holding.Back().tag, held}) }

// Signal records that the request last taken is signalled.
func (q *Queue[T]) Signal() { q.signalled = q.posted }

// NeedsSignal reports whether something is held that no completion would free.
func (q *Queue[T]) NeedsSignal() bool {
	return q.holding.Len() > 0 && int32(q.holding.Back().tag-q.signalled) > 0
}

// Complete records the success of a request and so of all before it. It ignores
// a tag that is not outstanding.
func (q *Queue[T]) Complete(tag uint32) {
	if tag-q.completed <= q.signalled-q.completed {
		q.completed = tag
	}
}

// PopCompleted returns the oldest held value whose request has completed.
func (q *Queue[T]) PopCompleted() (held T, ok bool) {
	if q.holding.Len() == 0 || int32(q.holding.Front().tag-q.completed) > 0 {
		return held, false
	}
	return q.holding.Pop().held, true
}

// Oldest returns the first held value that has not completed, or nil.
func (q *Queue[T]) Oldest() *T {
	if q.holding.Len() == 0 {
		return nil
	}
	return &q.holding.Front().held
}

// Newest returns the value last held, which must exist.
func (q *Queue[T]) Newest() *T { return &q.holding.Back().held }

// Find returns what the request with the tag holds, or nil.
func (q *Queue[T]) Find(tag uint32) *T {
	for i := range q.holding.Len() {
		if e := q.holding.At(i); e.tag == tag {
			return &e.held
		}
	}
	return nil
}

// PopAny returns the oldest held value, for a queue whose QP is gone.
func (q *Queue[T]) PopAny() (held T, ok bool) {
	if q.holding.Len() == 0 {
		return held, false
	}
	return q.holding.Pop().held, true
}

// Posted is the tag of the latest request.
func (q *Queue[T]) Posted() uint32 { return q.posted }

// Completed is the tag of the latest request known to have completed.
func (q *Queue[T]) Completed() uint32 { return q.completed }

// Trim gives up the memory of an idle queue.
func (q *Queue[T]) Trim() { q.holding.Trim() }
