// Package qp is the path over a reliable queue pair. [Path] carries a managed
// connection's frames under credits, [Raw] adds nothing to the wire, and [QP] is
// what they share: the send queue, one-sided operations and memory windows.
// Everything here is for the loop alone, unless a comment says otherwise.
package qp

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/qp/slots"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// What a connection asks of its queue pair. The inline size covers a small call
// and its headers; more would cost locked memory in every slot.
const (
	sendDepth    = 128
	sendSegments = 4
	inlineSize   = 188
)

// explanationWait is how long a queue pair that has stopped working may go
// unexplained. The CM event that names the cause can follow the flushed completions.
const explanationWait = time.Second

// Shared is what the queue pairs of one loop have in common.
type Shared struct {
	Loop   *loop.Loop
	Hub    *device.Hub
	Totals *tracing.Counters
	// BufferSize is that of the pool.
	BufferSize int

	// scratch is reached through QP.batch.
	scratch batch
	// frame is scratch space for the frame that has just arrived, and control for as
	// much of a control frame's body as any has a use for.
	frame    path.Frame
	control  [64]byte
	shortage shortage
}

// Counters outlast a queue pair, and any goroutine may read them.
type Counters struct {
	Reads, Writes, Atomics  atomic.Uint64
	BytesRead, BytesWritten atomic.Uint64
	CreditStalls            atomic.Uint64
}

// variant is the part of a queue pair in which Path and Raw differ.
type variant interface {
	device.Endpoint
	spec() device.Spec
	// prepare posts the receives.
	prepare(done func(error))
	// postBatch posts the requests that have been added, and no more.
	postBatch()
	// destroyed returns what the device was using, and finish what delivery was.
	destroyed()
	finish()
}

// QP is a queue pair's send side, and its life.
type QP struct {
	shared   *Shared
	counters *Counters
	events   path.Events
	variant  variant
	dev      *device.QP
	limits   *path.Limits
	// progress is nil unless the provider sees bytes move inside a request.
	progress verbs.ProgressReporter

	// cancel ends the wait for a queue pair, for receives or for an explanation.
	cancel          func()
	opened, sending bool

	sendQueue
	oneSided
	windows
	stall stall
}

// Create gives a resolved or requested ID its queue pair, with its receives posted.
// Done runs on a later turn, unless Stop comes first.
func (q *QP) Create(id verbs.ID, done func(error)) {
	spec := q.variant.spec()
	spec.Sizes.SendDepth, spec.Sizes.SendSegments, spec.Sizes.Inline = sendDepth, sendSegments, inlineSize
	stopped := false
	admission := q.shared.Hub.Admit(id, spec, q.variant, func(dev *device.QP, err error) {
		if err != nil {
			done(err)
			return
		}
		q.dev, q.slots, q.inline = dev, slots.New[held](dev.Sizes().SendDepth), min(maxInline, dev.Sizes().Inline)
		q.progress, _ = dev.QP.(verbs.ProgressReporter)
		q.variant.prepare(func(err error) {
			if !stopped {
				q.cancel = nil
				done(err)
			}
		})
	})
	q.cancel = func() {
		stopped = true
		admission.Cancel()
	}
}

// Created reports whether the ID has its queue pair.
func (q *QP) Created() bool { return q.dev != nil }

// Segments returns the length of the longest list that one request takes.
func (q *QP) Segments() int { return min(sendSegments, q.dev.Sizes().SendSegments) }

// Unanswered reports whether the peer's transport has taken a handshake that has had
// no reply.
func (q *QP) Unanswered() bool {
	return q.progress != nil && q.progress.BytesAcknowledged() > 0
}

// Undelivered reports whether the peer's transport is known to have taken nothing.
func (q *QP) Undelivered() bool {
	return q.progress != nil && q.progress.BytesAcknowledged() == 0
}

// Open starts sending on an established connection, whose events now go to a new
// owner. Sends may stay unfinished for stallTimeout.
func (q *QP) Open(events path.Events, limits *path.Limits, stallTimeout time.Duration) {
	q.events, q.limits, q.stall.timeout = events, limits, stallTimeout
	q.opened, q.sending = true, true
}

// Sending reports whether the queue pair is open and works.
func (q *QP) Sending() bool { return q.sending }

// Stop ends sending, and any wait, for good.
func (q *QP) Stop() {
	q.sending = false
	q.dropBatch()
	if cancel := q.cancel; cancel != nil {
		q.cancel = nil
		cancel()
	}
}

// Poll takes the completions that have arrived.
func (q *QP) Poll() { q.dev.Drain() }

// Wake implements device.Endpoint.
func (q *QP) Wake() { q.events.Writable() }

// Failed implements device.Endpoint.
func (q *QP) Failed(cause error) { q.events.Failed(cause) }

func (q *QP) completionFailed(c *verbs.Completion) {
	if c.Status == verbs.StatusFlushed {
		q.broke(c.Err())
	} else {
		q.events.Failed(c.Err())
	}
}

// broke stops sending on a queue pair that shows only the symptom of a failure.
func (q *QP) broke(symptom error) {
	if !q.sending {
		return
	}
	q.Stop()
	timer := q.shared.Loop.NewTimer(func() {
		q.events.Failed(fmt.Errorf("the queue pair stopped working: %w", symptom))
	})
	timer.Reset(explanationWait)
	q.cancel = timer.Stop
}

// Destroy closes a queue pair that has been stopped, and its ID. When the device has
// let go, the ops that are left fail with the result of destroyed. The frames that
// have arrived stay valid until Finish.
func (q *QP) Destroy(destroyed func() error) {
	q.dev.Quiesce(func() {
		// Soft-RoCE cannot destroy a queue pair that a window is bound through.
		q.closeWindows(func() {
			q.dev.Close(func() {
				failure := destroyed()
				for h, ok := q.slots.PopAny(); ok; h, ok = q.slots.PopAny() {
					q.complete(&h, failure)
				}
				q.endWindows(failure)
				q.variant.destroyed()
			})
		})
	})
}

// Finish lets go of the receives' memory, after Destroy and the last delivery.
func (q *QP) Finish() { q.variant.finish() }

// stall watches for sends that the peer does not take, whose buffers it would keep.
type stall struct {
	timeout, stuck time.Duration
	// The queue as it stood at the last tick.
	completed    uint32
	busy         bool
	transportSum uint64
}

// checkSends reports whether a queue that was waiting at the last tick has moved.
func (q *QP) checkSends(elapsed time.Duration) (moved bool, err error) {
	s := &q.stall
	advanced, wasBusy := q.slots.Completed() != s.completed, s.busy
	if s.completed, s.busy = q.slots.Completed(), !q.slots.Settled(); advanced || !s.busy || q.bytesMoved() {
		s.stuck = 0
		return advanced && wasBusy, nil
	}
	limit := s.timeout
	if oldest := q.slots.Oldest(); oldest != nil && q.progress == nil {
		// Nothing shows how far a long request has come.
		limit = max(limit, time.Duration(oldest.size/path.MinRate)*time.Second)
	}
	if s.stuck += elapsed; s.stuck >= limit {
		return false, fmt.Errorf("%w: the peer has taken nothing that was posted for %v", cause.ErrStalled, limit)
	}
	return false, nil
}

// bytesMoved reports whether the transport has carried more of our requests.
func (q *QP) bytesMoved() bool {
	if q.progress == nil {
		return false
	}
	sum, before := q.progress.BytesAcknowledged(), q.stall.transportSum
	if q.reads > 0 {
		sum += q.progress.BytesReceived()
	}
	q.stall.transportSum = sum
	return sum != before
}
