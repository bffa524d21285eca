// Package fifo is a queue that allocates nothing once it has grown, and nothing
// until it is used: the message path and idle connections depend on both.
package fifo

// Queue is a first-in, first-out queue. Its zero value is empty.
type Queue[T any] struct {
	ring        []T
	head, count uint32
}

// Len returns the number of elements.
func (q *Queue[T]) Len() int { return int(q.count) }

// Push adds v at the back.
func (q *Queue[T]) Push(v T) { *q.Extend() = v }

// Extend adds a zero element at the back, to be filled in place.
func (q *Queue[T]) Extend() *T {
	if int(q.count) == len(q.ring) {
		q.grow()
	}
	q.count++
	return &q.ring[(q.head+q.count-1)&uint32(len(q.ring)-1)]
}

// Pop removes the front element, which must exist.
func (q *Queue[T]) Pop() T {
	var zero T
	front := &q.ring[q.head&uint32(len(q.ring)-1)]
	v := *front
	*front = zero
	q.head++
	q.count--
	return v
}

// Drop is Pop without the copy.
func (q *Queue[T]) Drop() {
	var zero T
	q.ring[q.head&uint32(len(q.ring)-1)] = zero
	q.head++
	q.count--
}

// At points to the i-th element from the front, until the next Push or Pop.
func (q *Queue[T]) At(i int) *T { return &q.ring[(q.head+uint32(i))&uint32(len(q.ring)-1)] }

// Front points to the oldest element.
func (q *Queue[T]) Front() *T { return &q.ring[q.head&uint32(len(q.ring)-1)] }

// Back points to the newest element.
func (q *Queue[T]) Back() *T { return q.At(int(q.count) - 1) }

// Trim gives up the memory of an empty queue.
func (q *Queue[T]) Trim() { q.Shrink(0) }

// Shrink is Trim for a queue that has grown past keep elements.
func (q *Queue[T]) Shrink(keep int) {
	if q.count == 0 && len(q.ring) > keep {
		q.ring = nil
	}
}

func (q *Queue[T]) grow() {
	ring := make([]T, max(2, 2*len(q.ring)))
	for i := range q.Len() {
		ring[i] = *q.At(i)
	}
	q.ring, q.head = ring, 0
}
