package faulttest

import "github.com/rdmareactor/rdmareactor/verbs"

type srq struct {
	verbs.SRQ
	stack  *Stack
	memory pinned
	closed bool
}

func (p *pd) CreateSRQ(cfg verbs.SRQConfig, result func(verbs.SRQ, error)) {
	slowly(p.device.stack, func(result func(verbs.SRQ, error)) { p.createSRQ(cfg, result) }, result)
}

func (p *pd) createSRQ(cfg verbs.SRQConfig, result func(verbs.SRQ, error)) {
	q := &srq{stack: p.device.stack}
	err := q.plan(p.device, &cfg)
	if err != nil {
		result(nil, err)
		return
	}
	p.PD.CreateSRQ(cfg, func(inner verbs.SRQ, err error) {
		if err != nil {
			p.provider.unpin(q.memory)
			result(nil, err)
			return
		}
		q.SRQ, q.stack.srqs[inner] = inner, q
		p.provider.count(&p.provider.live.SRQs, 1)
		result(q, nil)
	})
}

// plan turns what was asked for into what to ask of the wrapped device, and pins it.
func (q *srq) plan(d *device, cfg *verbs.SRQConfig) error {
	err := d.offer("CreateSRQ", d.claims.Capabilities.SRQ)
	if err != nil {
		return err
	}
	limits, p := d.claims.Limits, q.stack.provider
	cfg.Depth, cfg.Segments = min(cfg.Depth, limits.SRQDepth), min(cfg.Segments, limits.Segments)
	if p.profile != nil {
		granted, bytes := p.profile.srq(cfg.Depth, cfg.Segments)
		cfg.Depth, q.memory = granted, pinnedQueue(bytes)
	}
	return p.pin(q.memory)
}

func (q *srq) PostReceive(requests []verbs.ReceiveRequest) (int, error) {
	err := q.stack.post("PostReceive", nil)
	if err != nil {
		return 0, err
	}
	posted := q.stack.script().PostedShared
	if posted != nil && !posted(requests) {
		return len(requests), nil
	}
	return q.stack.provider.checkPosted(q.SRQ.PostReceive(requests))
}

func (q *srq) WithdrawReceives(n int, take func(id uint64) bool) { q.stack.withdraw(q.SRQ, n, take) }

func (q *srq) Close(result func(error)) { q.stack.slowly(q.close, result) }

func (q *srq) close(done func(error)) {
	p := q.stack.provider
	q.SRQ.Close(func(err error) {
		q.closed = err == nil
		if q.closed {
			delete(q.stack.srqs, q.SRQ)
			p.unpin(q.memory)
		}
		done(p.countClose(&p.live.SRQs, err))
	})
}
