package engine

import (
	"container/list"
	"context"
	"iter"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// Member is something that keeps an engine from ending.
type Member interface {
	// Evict makes the member end promptly, and then Leave.
	Evict()
}

// Drainer is a Member that can end gracefully. Others are evicted by a drain.
type Drainer interface {
	// Drain makes the member take no new work, deliver what it was given, and then
	// Leave. It is called once, on the loop, and Evict may follow.
	Drain()
}

// Stage orders a drain: the members of one stage are drained when those of the
// stage before it, which may still need them, have all left.
type Stage uint8

// The stages, in order.
const (
	// Servers finish the calls that they have begun.
	Servers Stage = iota
	// Clients are the rpc clients and streams, which are built on connections.
	Clients
	// Transports are the connections, listeners and datagram endpoints.
	Transports
	stages
)

// How many members are told to end, or visited, before other work runs.
const (
	membersPerStep = 64
	visitsPerStep  = 1024
)

// membership is an engine's members and the progress of its end. It is for the
// loop alone.
type membership struct {
	members [stages]list.List
	// told counts the stages that take no new members. next is the first member
	// of the last of them that has not been told to end.
	told Stage
	next *list.Element
	step loop.Job
	// cursors point to the next member of each Walk under way.
	cursors map[**list.Element]struct{}

	draining, evicting, finished bool
	// drainCalled and losses may be used anywhere.
	drainCalled atomic.Bool
	losses      Losses
	// drained means that a drain reached its end before any Close.
	drained bool
}

// Join is JoinAt for the stage Transports.
func (e *Engine) Join(m Member) *list.Element { return e.JoinAt(Transports, m) }

// JoinAt adds a member, on the loop. It returns nil once the engine is closing,
// or a drain has reached the stage.
func (e *Engine) JoinAt(stage Stage, m Member) *list.Element {
	if e.evicting || stage < e.told {
		return nil
	}
	return e.members[stage].PushBack(m)
}

// Leave removes a member that holds nothing any more, on the loop. It does nothing for one
// that has left, or that JoinAt has refused.
func (e *Engine) Leave(element *list.Element) {
	if element == nil {
		return
	}
	if e.next == element {
		e.next = element.Next()
	}
	for cursor := range e.cursors {
		if *cursor == element {
			*cursor = element.Next()
		}
	}
	for stage := range e.members {
		// A list ignores the elements of another.
		e.members[stage].Remove(element)
	}
	if e.draining || e.evicting {
		e.step.Schedule()
	}
}

// NoteFailure records that a member ended with an error and so may have lost data.
// Drain reports it; outside a drain it does nothing. It may be called anywhere.
func (e *Engine) NoteFailure(err error) {
	if e.drainCalled.Load() {
		e.losses.Add(err)
	}
}

// NoteLoss is NoteFailure for data that the application has handed over and closed
// behind. A drain reports that even if it begins later.
func (e *Engine) NoteLoss(err error) { e.losses.Add(err) }

// Members yields the Transports from the oldest on. None may leave meanwhile.
func (e *Engine) Members() iter.Seq[Member] {
	return func(yield func(Member) bool) {
		for at := e.members[Transports].Front(); at != nil && yield(at.Value.(Member)); {
			at = at.Next()
		}
	}
}

// Walk visits the Transports from the oldest on, a few in each round of the loop,
// and then calls done. Members may come and go meanwhile.
func (e *Engine) Walk(visit func(Member), done func()) {
	cursor := e.members[Transports].Front()
	e.cursors[&cursor] = struct{}{}
	var step func()
	step = func() {
		for range visitsPerStep {
			if cursor == nil {
				delete(e.cursors, &cursor)
				done()
				return
			}
			m := cursor.Value.(Member)
			cursor = cursor.Next()
			visit(m)
		}
		e.loop.Post(step)
	}
	step()
}

// Close evicts every member and ends the loop. It may be called anywhere.
func (e *Engine) Close() {
	if e.closed.Swap(true) {
		return
	}
	e.end()
	e.loop.Post(func() {
		e.evicting, e.told, e.next = true, 0, nil
		e.step.Schedule()
	})
}

// Drain ends every member gracefully, and waits for the end of the loop. If ctx
// ends first, it calls Close. It must not be called on the loop.
func (e *Engine) Drain(ctx context.Context) error {
	e.drainCalled.Store(true)
	e.loop.Post(func() {
		e.draining = true
		e.step.Schedule()
	})
	err := e.loop.Await(ctx, e.loop.Done())
	if err != nil {
		e.Close()
		return err
	}
	if !e.drained {
		return loop.ErrClosed
	}
	return e.losses.Err()
}

// advance takes the engine's end one step further.
func (e *Engine) advance() {
	for range membersPerStep {
		switch {
		case e.next != nil:
			m := e.next.Value.(Member)
			e.next = e.next.Next()
			d, ok := m.(Drainer)
			if ok && !e.evicting {
				d.Drain()
			} else {
				m.Evict()
			}
		case e.told < stages && (e.evicting || e.empty(e.told)):
			e.next = e.members[e.told].Front()
			e.told++
		default:
			if e.empty(stages) && !e.finished {
				e.finish()
			}
			return
		}
	}
	e.step.Schedule()
}

// empty reports whether the stages before the given one have no members.
func (e *Engine) empty(before Stage) bool {
	for stage := range before {
		if e.members[stage].Len() > 0 {
			return false
		}
	}
	return true
}

func (e *Engine) finish() {
	e.finished, e.drained = true, !e.closed.Swap(true)
	e.end()
	e.hub.Close(func() {
		e.publish.Stop()
		e.hub.UpdateCounters()
		e.metrics.Publish()
		e.metrics.Close()
		e.loop.Stop()
	})
}
