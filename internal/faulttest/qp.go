package faulttest

import (
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type qp struct {
	verbs.QP
	// self is what the user holds: the qp, with the inner one's optional methods.
	self                verbs.QP
	id                  *id
	cqs                 []*cq
	number, innerNumber uint32
	renumbered          bool
	// failed means that a completion was made to fail, so all later ones must.
	failed bool
}

type wrappedQP interface{ wrapper() *qp }

func (q *qp) wrapper() *qp { return q }

func (i *id) CreateQP(domain verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	s := i.stack
	if err := s.setUp("CreateQP", i.self); err != nil {
		return nil, err
	}
	q := &qp{id: i}
	for _, field := range []*verbs.CQ{&cfg.SendCQ, &cfg.ReceiveCQ} {
		if c, ok := (*field).(*cq); ok {
			*field, q.cqs = c.CQ, append(q.cqs, c)
		}
	}
	if shared, ok := cfg.SRQ.(*srq); ok {
		cfg.SRQ = shared.SRQ
	}
	if p, ok := domain.(*pd); ok {
		limits := p.device.claims.Limits
		if len(s.qps) >= limits.QPs {
			return nil, fmt.Errorf("the device has all its %d queue pairs: %w", limits.QPs, syscall.ENOMEM)
		}
		domain = p.PD
		cfg.Sizes.SendDepth = min(cfg.Sizes.SendDepth, limits.QueueDepth)
		cfg.Sizes.ReceiveDepth = min(cfg.Sizes.ReceiveDepth, limits.QueueDepth)
	}
	var err error
	if q.QP, err = i.ID.CreateQP(domain, cfg); err != nil {
		return nil, err
	}
	q.self, i.qp, s.qps[q.QP] = q.withOptionalMethods(), q, q
	q.takeNumber()
	s.provider.count(&s.provider.live.QPs, 1)
	return q.self, nil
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
	if q.renumbered = s.script().ReuseNumbers && q.id.service == verbs.Reliable; q.renumbered {
		for q.number = 1; s.numbers[q.number]; {
			q.number++
		}
		s.numbers[q.number] = true
	}
	for _, c := range q.cqs {
		if last := c.qps[q.innerNumber]; last != nil && last != q {
			// What the CQ holds under this number belongs to its last owner.
			c.pullAll()
		}
		c.qps[q.innerNumber] = q
	}
}

// retire puts the QP's waiting completions into its CQs, where a device that is
// destroying a QP would have them.
func (q *qp) retire() {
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
	s.provider.count(&s.provider.live.QPs, -1)
}

func (q *qp) Number() uint32 { return q.number }

func (q *qp) Fail() error {
	q.id.announce("Fail")
	return q.QP.Fail()
}

func (q *qp) PostReceive(requests []verbs.ReceiveRequest) (int, error) {
	if err := q.id.stack.post("PostReceive", q.id.self); err != nil {
		return 0, err
	}
	return q.QP.PostReceive(requests)
}

func (q *qp) PostSend(requests []verbs.SendRequest) (int, error) {
	s := q.id.stack
	if err := s.post("PostSend", q.id.self); err != nil {
		return 0, err
	}
	if posted := s.script().Posted; posted != nil {
		posted(q.self, requests)
	}
	inner := make([]verbs.SendRequest, len(requests))
	for n, request := range requests {
		inner[n] = unwrapRequest(request)
	}
	return q.QP.PostSend(inner)
}

func unwrapRequest(request verbs.SendRequest) verbs.SendRequest {
	if to, ok := request.To.(*address); ok {
		request.To = to.Address
	}
	if request.Bind != nil {
		binding := *request.Bind
		if w, ok := binding.Window.(*window); ok {
			binding.Window = w.Window
		}
		if r, ok := binding.Region.(*region); ok {
			binding.Region = r.MR
		}
		request.Bind = &binding
	}
	return request
}
