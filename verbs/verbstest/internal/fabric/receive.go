package fabric

import (
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// receiveQueue is that of a QP, or the inside of an SRQ.
type receiveQueue struct {
	owner           *pd
	depth, segments int
	posted          fifo.Queue[verbs.ReceiveRequest]
}

func (r *receiveQueue) post(requests []verbs.ReceiveRequest) (int, error) {
	for i, request := range requests {
		if r.posted.Len() == r.depth {
			return i, r.owner.fabric.misuse("a receive queue of depth %d overflowed: %w", r.depth, verbs.ErrQueueFull)
		}
		if len(request.Segments) > r.segments {
			return i, r.owner.fabric.misuse("a receive has %d segments of at most %d: %w", len(request.Segments), r.segments, syscall.EINVAL)
		}
		request.Segments = slices.Clone(request.Segments)
		r.owner.pin(request.Segments, 1)
		r.posted.Push(request)
	}
	return len(requests), nil
}

func (r *receiveQueue) take() verbs.ReceiveRequest {
	request := r.posted.Pop()
	r.owner.pin(request.Segments, -1)
	return request
}

func (r *receiveQueue) discard() {
	for r.posted.Len() > 0 {
		r.take()
	}
}

type srq struct {
	object
	receiveQueue
	limit  int
	broken bool
}

func (p *pd) CreateSRQ(cfg verbs.SRQConfig, result func(verbs.SRQ, error)) {
	result(p.createSRQ(cfg))
}

func (p *pd) createSRQ(cfg verbs.SRQConfig) (verbs.SRQ, error) {
	err := p.usable("CreateSRQ")
	if err != nil {
		return nil, err
	}
	s := &srq{
		object:       object{handle: p.handle, kind: "SRQ"},
		receiveQueue: receiveQueue{owner: p, depth: clamp(cfg.Depth, p.limits.SRQDepth), segments: clamp(cfg.Segments, p.limits.Segments)},
	}
	s.open(&p.fabric.Live.SRQs)
	p.srqs = append(p.srqs, s)
	p.users++
	return s, nil
}

func clamp(size, limit int) int { return min(max(1, size), limit) }

func (s *srq) Depth() int { return s.depth }

func (s *srq) PostReceive(requests []verbs.ReceiveRequest) (int, error) {
	err := s.usable("PostReceive")
	if err != nil {
		return 0, err
	}
	return s.post(requests)
}

func (s *srq) SetLimit(n int) error {
	s.limit = n
	return s.usable("SetLimit")
}

func (s *srq) checkLimit() {
	if s.posted.Len() < s.limit {
		s.limit = 0
		s.raise(verbs.DeviceEvent{Kind: verbs.SRQLimit, SRQ: s}, &s.object)
	}
}

// fail ends the SRQ, and with it every QP that uses it.
func (s *srq) fail() {
	if s.broken {
		return
	}
	s.broken = true
	s.raise(verbs.DeviceEvent{Kind: verbs.SRQError, SRQ: s}, &s.object)
	for _, q := range s.qps {
		if q.srq == s {
			q.failWith(verbs.QPFatal)
		}
	}
}

func (s *srq) Close(result func(error)) { result(s.destroy()) }

func (s *srq) destroy() error {
	err := s.close(&s.fabric.Live.SRQs)
	if err == nil {
		s.discard()
		s.srqs = without(s.srqs, s)
		s.owner.users--
	}
	return err
}

// WithdrawReceives implements device.Withdrawer, as the embedded provider does.
func (r *receiveQueue) WithdrawReceives(n int, take func(id uint64) bool) {
	for range min(n, r.posted.Len()) {
		request := r.posted.Pop()
		if take(request.ID) {
			r.owner.pin(request.Segments, -1)
		} else {
			r.posted.Push(request)
		}
	}
}

// WithdrawReceives is for a QP that has a receive queue of its own.
func (q *qp) WithdrawReceives(n int, take func(id uint64) bool) { q.receives.WithdrawReceives(n, take) }
