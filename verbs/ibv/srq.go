//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type srq struct {
	pd              *pd
	c               *C.struct_ibv_srq
	depth, segments int
	qps             int
}

func (p *pd) CreateSRQ(cfg verbs.SRQConfig, done func(verbs.SRQ, error)) {
	p.createSRQ(cfg).later(p.device.stack, verbs.LaneMemory, done)
}

func (p *pd) createSRQ(cfg verbs.SRQConfig) creation[verbs.SRQ] {
	d, name := p.device, p.device.info.Name
	if !d.info.Capabilities.SRQ {
		return refused[verbs.SRQ](d.lacks("shared receive queues"))
	}
	q := &srq{pd: p, segments: clamp(cfg.Segments, 1, d.srqSegments)}
	init := new(C.struct_ibv_srq_init_attr)
	init.attr.max_wr, init.attr.max_sge = C.uint32_t(clamp(cfg.Depth, 1, d.info.Limits.SRQDepth)), C.uint32_t(q.segments)
	call := child[verbs.SRQ](p, q, func() (errno error) {
		d.numa.prefer(func() { q.c, errno = C.ibv_create_srq(p.c, init) })
		if q.c == nil {
			return pinFailed("create a shared receive queue on "+name, errno)
		}
		return nil
	})
	count := call.finish
	call.finish = func(err error) {
		count(err)
		if err == nil {
			q.depth, d.srqs[key(q.c)] = int(init.attr.max_wr), q
		}
	}
	return call
}

func (q *srq) Depth() int { return q.depth }

func (q *srq) PostReceive(batch []verbs.ReceiveRequest) (int, error) {
	if q.c == nil {
		return 0, errClosed
	}
	return q.pd.device.postReceive(nil, q.c, q.segments, batch)
}

func (q *srq) SetLimit(n int) error {
	if q.c == nil {
		return errClosed
	}
	if n < 0 || n > q.depth {
		return fmt.Errorf("limit %d on a shared receive queue of %d: %w", n, q.depth, syscall.EINVAL)
	}
	attr := C.struct_ibv_srq_attr{srq_limit: C.uint32_t(n)}
	result, errno := C.ibv_modify_srq(q.c, &attr, C.IBV_SRQ_LIMIT)
	return failed("set the shared receive queue's limit", check(result, errno))
}

func (q *srq) Close(done func(error)) {
	q.destroy().later(q.pd.device.stack, verbs.LaneTeardown, done)
}

func (q *srq) destroy() slowCall {
	if q.qps > 0 {
		return slowCall{refusal: fmt.Errorf("a queue pair still uses the shared receive queue: %w", syscall.EBUSY)}
	}
	at := key(q.c)
	return destruction(&q.c, "shared receive queue", func(c *C.struct_ibv_srq) C.int { return C.ibv_destroy_srq(c) }, func() {
		forget(q.pd.device.srqs, at, q)
		q.pd.releaseChild()
	})
}
