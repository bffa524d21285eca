package faulttest

import "github.com/rdmareactor/rdmareactor/verbs"

type srq struct {
	verbs.SRQ
	self   verbs.SRQ
	stack  *Stack
	memory pinned
	closed bool
}

func (q *srq) wrapper() *srq { return q }

func (p *pd) CreateSRQ(cfg verbs.SRQConfig) (verbs.SRQ, error) {
	return now(p.device.stack, "CreateSRQ", p.createSRQ(cfg))
}

func (p *pd) createSRQ(cfg verbs.SRQConfig) body[verbs.SRQ] {
	return func(async bool, done func(verbs.SRQ, error)) {
		s := p.device.stack
		q := &srq{stack: s}
		finish := func(inner verbs.SRQ, err error) {
			if err != nil {
				p.provider.unpin(q.memory)
				done(nil, err)
				return
			}
			if q.SRQ, q.self = inner, q; offers[verbs.AsyncCloser](s, inner) {
				q.self = asyncSRQ{q}
			}
			p.provider.count(&p.provider.live.SRQs, 1)
			s.srqs[inner] = q
			done(q.self, nil)
		}
		if err := q.plan(p.device, &cfg); err != nil {
			done(nil, err)
		} else if inner, ok := p.PD.(verbs.AsyncPD); ok && async {
			inner.CreateSRQAsync(cfg, finish)
		} else {
			finish(p.PD.CreateSRQ(cfg))
		}
	}
}

// plan turns what was asked for into what to ask of the wrapped device, and pins it.
func (q *srq) plan(d *device, cfg *verbs.SRQConfig) error {
	if err := d.offer("CreateSRQ", d.claims.Capabilities.SRQ); err != nil {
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
	if err := q.stack.post("PostReceive", nil); err != nil {
		return 0, err
	}
	if posted := q.stack.script().PostedShared; posted != nil && !posted(requests) {
		return len(requests), nil
	}
	return q.stack.provider.checkPosted(q.SRQ.PostReceive(requests))
}

func (q *srq) WithdrawReceives(n int, take func(id uint64) bool) { q.stack.withdraw(q.SRQ, n, take) }

func (q *srq) Close() error { return procedure(q.close).now(q.stack, "SRQ.Close") }

func (q *srq) close(async bool, done func(error)) {
	p := q.stack.provider
	closeInner(q.SRQ, async, func(err error) {
		if q.closed = err == nil; q.closed {
			delete(q.stack.srqs, q.SRQ)
			p.unpin(q.memory)
		}
		done(p.countClose(&p.live.SRQs, err))
	})
}
