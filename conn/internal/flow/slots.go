package flow

import "github.com/rdmareactor/rdmareactor/internal/fifo"

// reservedSlots slots are for control frames and for what unblocks the peer.
const reservedSlots = 2

// Slots tracks the requests of one send queue, with a T for those that hold
// something until they complete. Tags count from 1, and wrap.
//
// Slots are apart from credits, because a reply can be polled before the completion of
// the send that it answers. A device frees a slot only when that request's completion,
// or a later one, has been polled.
type Slots[T any] struct {
	depth, forData               uint32
	posted, signalled, completed uint32
	holding                      fifo.Queue[holder[T]]
}

type holder[T any] struct {
	tag  uint32
	held T
}

// NewSlots returns an empty queue.
func NewSlots[T any](depth int) Slots[T] {
	return Slots[T]{depth: uint32(depth), forData: uint32(depth - min(reservedSlots, depth/4))}
}

// Free counts all vacant slots.
func (q *Slots[T]) Free() int { return int(q.depth - (q.posted - q.completed)) }

// FreeForData counts the vacant slots that are not reserved.
func (q *Slots[T]) FreeForData() int { return int(q.forData) - int(q.posted-q.completed) }

// Empty reports whether every request is known to have completed.
func (q *Slots[T]) Empty() bool { return q.posted == q.completed }

// Settled reports whether no further completion is due.
func (q *Slots[T]) Settled() bool { return q.signalled == q.completed }

// Take claims a free slot. The request must be signalled if it says so, which
// keeps the queue from filling with requests that will never be reported.
func (q *Slots[T]) Take() (tag uint32, signal bool) {
	q.posted++
	signal = q.posted-q.signalled >= q.depth/4
	if signal {
		q.signalled = q.posted
	}
	return q.posted, signal
}

// Hold keeps held until the request last taken has completed.
func (q *Slots[T]) Hold(held T) { q.holding.Push(holder[T]{q.posted, held}) }

// HoldWithNewest keeps held for as long as the value last held, which must exist.
func (q *Slots[T]) HoldWithNewest(held T) { q.holding.Push(holder[T]{q.holding.Back().tag, held}) }

// Signal records that the request last taken is signalled.
func (q *Slots[T]) Signal() { q.signalled = q.posted }

// NeedsSignal reports whether something is held that no completion would free.
func (q *Slots[T]) NeedsSignal() bool {
	return q.holding.Len() > 0 && int32(q.holding.Back().tag-q.signalled) > 0
}

// Complete records the success of a request and so of all before it. It ignores
// a tag that is not outstanding.
func (q *Slots[T]) Complete(tag uint32) {
	if tag-q.completed <= q.signalled-q.completed {
		q.completed = tag
	}
}

// PopCompleted returns the oldest held value whose request has completed.
func (q *Slots[T]) PopCompleted() (held T, ok bool) {
	if q.holding.Len() == 0 || int32(q.holding.Front().tag-q.completed) > 0 {
		return held, false
	}
	return q.holding.Pop().held, true
}

// Oldest returns the first held value that has not completed, or nil.
func (q *Slots[T]) Oldest() *T {
	if q.holding.Len() == 0 {
		return nil
	}
	return &q.holding.Front().held
}

// Find returns what the request with the tag holds, or nil.
func (q *Slots[T]) Find(tag uint32) *T {
	for i := range q.holding.Len() {
		e := q.holding.At(i)
		if e.tag == tag {
			return &e.held
		}
	}
	return nil
}

// PopAny returns the oldest held value, for a queue whose QP is gone.
func (q *Slots[T]) PopAny() (held T, ok bool) {
	if q.holding.Len() == 0 {
		return held, false
	}
	return q.holding.Pop().held, true
}

// Posted is the tag of the latest request.
func (q *Slots[T]) Posted() uint32 { return q.posted }

// Completed is the tag of the latest request known to have completed.
func (q *Slots[T]) Completed() uint32 { return q.completed }

// Trim gives up the memory of an idle queue.
func (q *Slots[T]) Trim() { q.holding.Trim() }
