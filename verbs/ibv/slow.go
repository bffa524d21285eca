//go:build ibverbs && cgo && linux

package ibv

import "github.com/rdmareactor/rdmareactor/verbs"

// slowCall is a call that can sleep in a driver or in firmware.
type slowCall struct {
	// refusal, if not nil, is the result, and nothing else runs.
	refusal error
	// work may run on a worker, so it touches nothing that the loop uses.
	work func() error
	// finish takes work's result on the loop.
	finish func(error)
}

func (c slowCall) later(s *stack, lane verbs.Lane, done func(error)) {
	if c.refusal != nil {
		s.host.Defer(func() { done(c.refusal) })
		return
	}
	var err error
	s.offload(lane, func() { err = c.work() }, func() {
		c.finish(err)
		done(err)
	})
}

// creation is a slowCall that fills in an object.
type creation[T any] struct {
	slowCall
	object T
}

func refused[T any](err error) creation[T] { return creation[T]{slowCall: slowCall{refusal: err}} }

func (c creation[T]) result(err error) (object T, _ error) {
	if err == nil {
		object = c.object
	}
	return object, err
}

func (c creation[T]) later(s *stack, lane verbs.Lane, done func(T, error)) {
	c.slowCall.later(s, lane, func(err error) { done(c.result(err)) })
}

// idCall is work for a worker, and what follows it on the loop.
type idCall struct {
	lane       verbs.Lane
	work, done func()
}

// offload runs a call after the id's earlier ones. Meanwhile the id's events
// wait, so that none overtakes the call that caused it.
func (id *cmID) offload(lane verbs.Lane, work, done func()) {
	id.calls = append(id.calls, idCall{lane, work, done})
	id.startCall()
}

// later makes a call that Close may overtake, and which then fails.
func (id *cmID) later(call slowCall, done func(error)) {
	if call.refusal != nil {
		call.later(id.stack, verbs.LaneTeardown, done)
		return
	}
	err := errClosed
	id.offload(verbs.LaneTeardown, func() {
		if !id.closed.Load() {
			err = call.work()
		}
	}, func() {
		call.finish(err)
		if id.closed.Load() {
			err = errClosed
		}
		done(err)
	})
}

func (id *cmID) startCall() {
	if id.calling || len(id.calls) == 0 {
		return
	}
	next := id.calls[0]
	id.calls[0] = idCall{}
	id.calls, id.calling = id.calls[1:], true
	// Any call on an iWARP id waits for its connect, and so for the peer.
	if id.stage == connecting && id.device.iwarp() {
		next.lane = verbs.LaneDial
	}
	id.stack.offload(next.lane, next.work, func() {
		id.calling = false
		next.done()
		id.startCall()
		id.handleEvents()
	})
}

func (id *cmID) busy() bool { return id.calling || len(id.calls) > 0 }

// step offloads a step of the id's life, and reports its failure as an event.
func (id *cmID) step(lane verbs.Lane, work func() error, report func(error) verbs.Event) {
	var err error
	id.offload(lane, func() { err = work() }, func() {
		if err != nil {
			id.deliver(report(err))
		}
	})
}

func as(kind verbs.EventKind) func(error) verbs.Event {
	return func(err error) verbs.Event { return failure(kind, err) }
}

func nothing() {}
