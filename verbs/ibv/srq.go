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

func (p *pd) CreateSRQ(cfg verbs.SRQConfig) (verbs.SRQ, error) {
	d := p.device
	if !d.info.Capabilities.SRQ {
		return nil, d.lacks("shared receive queues")
	}
	if err := p.usable(); err != nil {
		return nil, err
	}
	var limits C.struct_ibv_device_attr
	if err := check(C.ibv_query_device(d.context, &limits), nil); err != nil {
		return nil, failed("query "+d.info.Name, err)
	}
	init := new(C.struct_ibv_srq_init_attr)
	depth, segments := clamp(cfg.Depth, 1, d.info.Limits.SRQDepth), clamp(cfg.Segments, 1, int(limits.max_srq_sge))
	init.attr.max_wr, init.attr.max_sge = C.uint32_t(depth), C.uint32_t(segments)
	c, errno := C.ibv_create_srq(p.c, init)
	if c == nil {
		return nil, pinFailed("create a shared receive queue on "+d.info.Name, errno)
	}
	q := &srq{pd: p, c: c, depth: int(init.attr.max_wr), segments: segments}
	d.srqs[key(c)] = q
	p.children++
	return q, nil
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

func (q *srq) Close() error {
	if q.c == nil {
		return errClosed
	}
	if q.qps > 0 {
		return fmt.Errorf("a queue pair still uses the shared receive queue: %w", syscall.EBUSY)
	}
	if err := destroyed("shared receive queue", C.ibv_destroy_srq(q.c)); err != nil {
		return err
	}
	delete(q.pd.device.srqs, key(q.c))
	q.c = nil
	q.pd.children--
	return nil
}
