package iwarp

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// receiveQueue is a QP's own receive queue, or the inside of a shared one.
type receiveQueue struct {
	posted          workList
	depth, segments int
	// used counts the receives whose completion has not been polled.
	used int
	// newestFirst keeps a few buffers warm and the rest untouched, where taking
	// turns would fault in and then miss the cache for every one.
	newestFirst bool
}

func (r *receiveQueue) post(spare *spares, requests []verbs.ReceiveRequest) (int, error) {
	for i := range requests {
		segments := requests[i].Segments
		if len(segments) > r.segments {
			return i, invalid("a receive has %d segments, and the queue takes %d", len(segments), r.segments)
		}
		if r.used == r.depth {
			return i, errReceiveQueueFull
		}
		w := spare.work()
		w.id, w.size = requests[i].ID, min(sizeOf(segments), maxMessage)
		w.setSegments(segments)
		if r.newestFirst {
			r.posted.pushFront(w)
		} else {
			r.posted.push(w)
		}
		r.used++
	}
	return len(requests), nil
}

var errReceiveQueueFull = fmt.Errorf("iwarp: receive queue: %w", verbs.ErrQueueFull)

type sharedQueue struct {
	receiveQueue
	domain       *domain
	users, limit int
	closed       bool
	// starved holds the QPs that read nothing until more receives are posted. None does so
	// without onStarved.
	onStarved func()
	starved   []*streamQP
}

func (d *domain) CreateSRQ(cfg verbs.SRQConfig, result func(verbs.SRQ, error)) {
	result(d.createSRQ(cfg))
}

func (d *domain) createSRQ(cfg verbs.SRQConfig) (verbs.SRQ, error) {
	d.users++
	return &sharedQueue{
		domain: d,
		receiveQueue: receiveQueue{
			depth: clamp(cfg.Depth, 1, maxSRQDepth), segments: clamp(cfg.Segments, 1, maxSegments), newestFirst: true,
		},
	}, nil
}

func (r *sharedQueue) PostReceive(requests []verbs.ReceiveRequest) (int, error) {
	if r.closed {
		return 0, invalid("the SRQ is closed")
	}
	n, err := r.post(&r.domain.stack.spare, requests)
	starved := r.starved
	r.starved = nil
	for _, q := range starved {
		if q.in.starved {
			q.in.starved = false
			q.updateWatch()
		}
	}
	return n, err
}

// WaitForReceives lets a reactor post fewer receives than it has promised, so that an idle
// connection holds none. Package device states the contract.
func (r *sharedQueue) WaitForReceives(starved func()) { r.onStarved = starved }

// mustWait suspends reading if the peer may have sent more than the SRQ can take.
func (q *streamQP) mustWait() bool {
	r := q.srq
	if r == nil || r.onStarved == nil || r.posted.len >= q.in.allowance {
		return false
	}
	if !q.in.starved {
		q.in.starved, r.starved = true, append(r.starved, q)
		r.onStarved()
		q.updateWatch()
	}
	return true
}

func (r *sharedQueue) Depth() int { return r.depth }

func (r *sharedQueue) SetLimit(n int) error {
	if n < 0 || n > r.depth {
		return invalid("limit %d on an SRQ of depth %d", n, r.depth)
	}
	r.limit = n
	return nil
}

func (r *sharedQueue) checkLimit() {
	if r.posted.len < r.limit {
		r.limit = 0
		r.domain.stack.host.Defer(r.reportLimit)
	}
}

func (r *sharedQueue) reportLimit() {
	s := r.domain.stack
	if !r.closed {
		s.sink.DeviceEvent(verbs.DeviceEvent{Kind: verbs.SRQLimit, Device: &s.device, SRQ: r})
	}
}

func (r *sharedQueue) Close(result func(error)) { result(r.destroy()) }

func (r *sharedQueue) destroy() error {
	if r.users > 0 {
		return busy("SRQ", r.users)
	}
	if !r.closed {
		r.closed = true
		r.domain.users--
		r.domain.stack.spare.recycleAll(&r.posted)
	}
	return nil
}
