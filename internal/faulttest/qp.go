package faulttest

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type qp struct {
	verbs.QP
	// self is what the user holds: the qp, with the inner one's optional methods.
	self   verbs.QP
	id     *id
	pd     *pd
	memory pinned
	// failing counts the unfinished calls of Fail.
	failing             int
	cqs                 []*cq
	number, innerNumber uint32
	renumbered          bool
	// failed means that a completion was made to fail, so all later ones must.
	failed bool
}

func (q *qp) wrapper() *qp { return q }

func (i *id) CreateQP(domain verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	slowlyOn(i, func(result func(verbs.QP, error)) { i.createQP(domain, cfg, result) }, result)
}

func (i *id) createQP(domain verbs.PD, cfg verbs.QPConfig, result func(verbs.QP, error)) {
	s, q := i.stack, &qp{id: i}
	q.pd, _ = domain.(*pd)
	err := q.plan(&cfg)
	if err != nil {
		result(nil, err)
		return
	}
	i.ID.CreateQP(q.pd.PD, cfg, func(inner verbs.QP, err error) {
		if err != nil {
			s.provider.unpin(q.memory)
			result(nil, err)
			return
		}
		q.QP = inner
		q.self, i.qp, s.qps[inner] = q.withOptionalMethods(), q, q
		q.takeNumber()
		s.provider.count(&s.provider.live.QPs, 1)
		result(q.self, nil)
	})
}

// plan turns what was asked for into what to ask of the wrapped device, and pins it.
func (q *qp) plan(cfg *verbs.QPConfig) error {
	s := q.id.stack
	if q.id.closed {
		return errClosedMeanwhile
	}
	err := s.setUp("CreateQP", q.id.self)
	if err != nil {
		return err
	}
	if q.pd == nil {
		return fmt.Errorf("a queue pair needs a PD of its own provider: %w", syscall.EINVAL)
	}
	for _, field := range []*verbs.CQ{&cfg.SendCQ, &cfg.ReceiveCQ} {
		c, ours := (*field).(*cq)
		if ours {
			*field, q.cqs = c.CQ, append(q.cqs, c)
		}
	}
	info, sizes := &q.pd.device.claims, &cfg.Sizes
	if len(s.qps) >= info.Limits.QPs {
		return fmt.Errorf("the device has all its %d queue pairs: %w", info.Limits.QPs, syscall.ENOMEM)
	}
	sizes.SendDepth = min(sizes.SendDepth, info.Limits.QueueDepth)
	sizes.ReceiveDepth = min(sizes.ReceiveDepth, info.Limits.QueueDepth)
	sizes.SendSegments = min(sizes.SendSegments, info.Limits.Segments)
	sizes.ReceiveSegments = min(sizes.ReceiveSegments, info.Limits.Segments)
	shared, ours := cfg.SRQ.(*srq)
	if ours {
		cfg.SRQ, sizes.ReceiveDepth = shared.SRQ, 0
	}
	p := s.provider
	if p.profile != nil {
		if info.Unusable != "" {
			return p.breach("a queue pair was created although %s: %w", info.Unusable, errors.ErrUnsupported)
		}
		sizes.Inline = min(sizes.Inline, p.profile.inline)
		granted, bytes := p.profile.qp(*sizes)
		*sizes, q.memory = granted, pinnedQueue(bytes)
	}
	return s.provider.pin(q.memory)
}

func (q *qp) withOptionalMethods() verbs.QP {
	limiter, limits := q.QP.(verbs.ReceiveLimiter)
	counter, counts := q.QP.(verbs.DropCounter)
	switch {
	case limits && counts:
		return &struct {
			*qp
			verbs.ReceiveLimiter
			verbs.DropCounter
		}{q, limiter, counter}
	case limits:
		return &struct {
			*qp
			verbs.ReceiveLimiter
		}{q, limiter}
	case counts:
		return &struct {
			*qp
			verbs.DropCounter
		}{q, counter}
	}
	return q
}

func (q *qp) takeNumber() {
	s := q.id.stack
	q.innerNumber = q.QP.Number()
	q.number = q.innerNumber
	q.renumbered = s.script().ReuseNumbers && q.id.service == verbs.Reliable
	if q.renumbered {
		for q.number = 1; s.numbers[q.number]; {
			q.number++
		}
		s.numbers[q.number] = true
	}
	for _, c := range q.cqs {
		last := c.qps[q.innerNumber]
		if last != nil && last != q {
			// What the CQ holds under this number belongs to its last owner.
			c.pullAll()
		}
		c.qps[q.innerNumber] = q
	}
}

// retire puts the QP's waiting completions into its CQs, where a device that is
// destroying a QP would have them.
func (q *qp) retire() {
	p := q.id.stack.provider
	if p.profile != nil && q.failing > 0 {
		_ = p.breach("an ID was closed while its QP's Fail was unfinished")
	}
	delete(q.id.stack.qps, q.QP)
	for _, c := range q.cqs {
		c.queue.open(func(it *item[*qp, verbs.Completion]) bool { return it.owner == q })
	}
}

func (q *qp) destroyed() {
	s := q.id.stack
	for _, c := range q.cqs {
		if c.qps[q.innerNumber] == q {
			c.pullAll()
			delete(c.qps, q.innerNumber)
		}
	}
	if q.renumbered {
		delete(s.numbers, q.number)
	}
	s.provider.unpin(q.memory)
	s.provider.count(&s.provider.live.QPs, -1)
}

func (q *qp) Number() uint32 { return q.number }

func (q *qp) Fail(result func(error)) {
	q.failing++
	q.id.stack.slowly(q.fail, func(err error) {
		q.failing--
		result(err)
	})
}

func (q *qp) fail(result func(error)) {
	q.id.announce("Fail")
	q.QP.Fail(result)
}

// failInner fails the QP as its device would: without the delay of a profile underneath.
func (q *qp) failInner() {
	inner := unwrap[qp](q.QP)
	if inner != nil {
		inner.failInner()
		return
	}
	// If this fails, the QP has failed already.
	q.QP.Fail(func(error) {})
}

func (q *qp) WithdrawReceives(n int, take func(id uint64) bool) { q.id.stack.withdraw(q.QP, n, take) }

func (q *qp) PostReceive(requests []verbs.ReceiveRequest) (int, error) {
	err := q.id.stack.post("PostReceive", q.id.self)
	if err != nil {
		return 0, err
	}
	return q.id.stack.provider.checkPosted(q.QP.PostReceive(requests))
}

func (q *qp) PostSend(requests []verbs.SendRequest) (int, error) {
	s := q.id.stack
	err := s.post("PostSend", q.id.self)
	if err != nil {
		return 0, err
	}
	posted := s.script().Posted
	if posted != nil {
		posted(q.self, requests)
	}
	var refusal error
	s.requests, s.bindings = s.requests[:0], slices.Grow(s.bindings[:0], len(requests))
	for n := range requests {
		if s.provider.profile != nil {
			refusal = q.checkSend(&requests[n])
			if refusal != nil {
				break
			}
		}
		s.requests = append(s.requests, s.unwrapRequest(requests[n]))
	}
	n, err := s.provider.checkPosted(q.QP.PostSend(s.requests))
	clear(s.requests)
	clear(s.bindings)
	return n, cmp.Or(err, refusal)
}

func (s *Stack) unwrapRequest(request verbs.SendRequest) verbs.SendRequest {
	to, ok := request.To.(*address)
	if ok {
		request.To = to.Address
	}
	if request.Bind != nil {
		s.bindings = append(s.bindings, *request.Bind)
		request.Bind = &s.bindings[len(s.bindings)-1]
		w, ours := request.Bind.Window.(*window)
		if ours {
			request.Bind.Window = w.Window
		}
		r, ok := request.Bind.Region.(*region)
		if ok {
			request.Bind.Region = r.MR
		}
	}
	return request
}
