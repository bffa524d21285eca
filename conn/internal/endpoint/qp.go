package endpoint

import (
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/resume"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// What a connection asks of its queue pair. The inline size covers a small call
// and its headers; more would cost locked memory in every slot.
const (
	sendDepth    = 128
	sendSegments = 4
	inlineSize   = 188
	// maxPrivateWindow bounds a receive queue that is not shared, which takes its memory at once.
	maxPrivateWindow = 2048
)

// explanationWait is how long a queue pair that has stopped working may go
// unexplained. The CM event that names the cause can follow the flushed completions.
const explanationWait = time.Second

// QPConfig describes the receives of a queue pair.
type QPConfig struct {
	// MaxWindow is the most receives that the peer is granted.
	MaxWindow int
	// Private asks for a receive queue that is not shared.
	Private bool
	// Raw, if not nil, takes the place of those two.
	Raw *RawConfig
}

// QPEvents is whoever a queue pair works for.
type QPEvents interface {
	// Writable says that something has arrived, or that what had to wait may go on.
	Writable()
	// Failed says that the queue pair is lost. It may be said more than once.
	Failed(cause error)
}

// QP is a reliable queue pair, with the rings beside it if it has any. A managed one
// carries frames under credits and implements path.Path. A raw one adds nothing to the wire.
type QP struct {
	shared   *Shared
	cfg      QPConfig
	counters *Counters
	limits   *Limits
	dev      *device.QP
	// progress is nil unless the provider sees bytes move inside a request.
	progress verbs.ProgressReporter

	// endpoint is nil during the handshake. It gets the frames unless there is a layer.
	endpoint *Endpoint
	events   QPEvents
	layer    path.Events
	// resumeLink is that layer on a resumable connection.
	resumeLink *resume.Link
	// cancel ends the wait for a queue pair, for receives or for an explanation.
	cancel  func()
	sending bool

	raw *rawReceives
	frames
	usage
	rings rings
	sendQueue
	oneSided
	windows
	stall stall
}

// NewQP returns one whose events go to the handshake until an endpoint takes it over. Its
// limits must be filled in by then.
func NewQP(shared *Shared, cfg QPConfig, limits *Limits, counters *Counters, handshake QPEvents) *QP {
	q := &QP{shared: shared, cfg: cfg, limits: limits, counters: counters, events: handshake}
	if cfg.Raw != nil {
		q.raw = &rawReceives{RawConfig: *cfg.Raw}
	}
	return q
}

// Create gives a resolved or requested ID its queue pair, with its receives posted.
// Done runs on a later turn, unless Stop comes first.
func (q *QP) Create(id verbs.ID, done func(error)) {
	spec, postReceives := q.managedSpec(), q.promiseReceives
	if q.raw != nil {
		spec, postReceives = q.raw.spec(), q.postRawReceives
	}
	spec.Sizes.SendDepth, spec.Sizes.SendSegments, spec.Sizes.Inline = sendDepth, sendSegments, inlineSize
	stopped := false
	admission := q.shared.hub.Admit(id, spec, q, func(dev *device.QP, err error) {
		if err != nil {
			done(err)
			return
		}
		q.dev, q.slots, q.inline = dev, flow.NewSlots[held](dev.Sizes().SendDepth), min(maxInline, dev.Sizes().Inline)
		q.progress, _ = dev.QP.(verbs.ProgressReporter)
		postReceives(func(err error) {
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

// Arrived reports whether a frame has overtaken the end of the handshake.
func (q *QP) Arrived() bool { return len(q.early) > 0 }

// open starts sending, and passes on the frames that came early.
func (q *QP) open(terms Terms) {
	e := q.endpoint
	q.sending, q.stall.timeout = true, e.cfg.StallTimeout
	q.rings.allowed, q.rings.offers = terms.SharesMemory, terms.SharesMemory && terms.Dialled
	if q.raw == nil {
		pacer := flow.NewPacer(e.liveness.MaxDelay())
		q.readPacer, q.writePacer, q.fetchPacer = pacer, pacer, pacer
	}
	early := q.early
	q.early = nil
	for i := range early {
		q.pass(&early[i])
	}
}

// Sending reports whether the queue pair is open and works.
func (q *QP) Sending() bool { return q.sending }

// Stop ends sending, and any wait, for good.
func (q *QP) Stop() {
	q.sending = false
	q.dropBatch()
	cancel := q.cancel
	if cancel != nil {
		q.cancel = nil
		cancel()
	}
}

// Poll takes the completions that have arrived.
func (q *QP) Poll() { q.dev.Drain() }

// Wake implements device.QPOwner.
func (q *QP) Wake() { q.events.Writable() }

// Failed implements device.QPOwner.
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
	timer := q.shared.loop.NewTimer(func() {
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
				q.stopRings()
				failure := destroyed()
				for h, ok := q.slots.PopAny(); ok; h, ok = q.slots.PopAny() {
					q.complete(&h, failure)
				}
				q.finishWrites(q.writes.Len(), failure)
				q.endWindows(failure)
				if q.raw == nil {
					q.returnReceives()
				}
			})
		})
	})
}

// Finish lets go of the receives' memory, after Destroy and the last delivery.
func (q *QP) Finish() {
	if q.raw != nil {
		q.raw.release()
		return
	}
	for _, f := range q.early {
		if f.Kind.IsData() {
			q.Release(f.Buffer)
		}
	}
	q.early = nil
	q.dev.Device().Pool().Unpin()
}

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
	s.completed, s.busy = q.slots.Completed(), !q.slots.Settled()
	if advanced || !s.busy || q.bytesMoved() {
		s.stuck = 0
		return advanced && wasBusy, nil
	}
	limit := s.timeout
	oldest := q.slots.Oldest()
	if oldest != nil && q.progress == nil {
		// Nothing shows how far a long request has come.
		limit = max(limit, time.Duration(oldest.size/minRate)*time.Second)
	}
	s.stuck += elapsed
	if s.stuck >= limit {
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
