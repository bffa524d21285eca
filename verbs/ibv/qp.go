//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// maxInline is above what any adapter grants; no attribute gives the limit.
	maxInline = 1024
	// rnrTimer is the code for 0.64 ms. The connection manager's own is 655 ms.
	rnrTimer = 12
)

// qp is a queue pair that librdmacm does not know of, because it lives on the
// stack's own context. So we move it through its states, and fetching an id's
// events never touches it.
type qp struct {
	id                *cmID
	pd                *pd
	sendCQ, receiveCQ *cq
	srq               *srq
	c                 *C.struct_ibv_qp
	number            uint32
	sizes             verbs.QPSizes
	// opcodes has a bit for each operation that may be posted.
	opcodes uint16
	// mtu limits datagrams, and is zero on a reliable QP.
	mtu int
	// readDepth is zero if a Read could never start.
	readDepth int
	// ready and failed are what we know; the device may be ahead.
	ready, failed bool
	ledger        *ledger // nil except on siw
}

func (id *cmID) CreateQP(domain verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	if err := id.onDevice(); err != nil {
		return nil, err
	}
	q, err := id.planQP(domain, cfg)
	if err != nil {
		return nil, err
	}
	if err := q.create(cfg.Sizes); err != nil {
		return nil, err
	}
	if err := q.start(); err != nil {
		C.ibv_destroy_qp(q.c)
		return nil, err
	}
	id.qp = q
	id.device.qps[key(q.c)] = q
	q.countUses(+1)
	if id.device.siw {
		q.ledger = q.sendCQ.newLedger(q.number)
	}
	if id.service == verbs.Datagram {
		q.receiveCQ.datagramNumbers = append(q.receiveCQ.datagramNumbers, q.number)
	}
	return q, nil
}

func (id *cmID) planQP(domain verbs.PD, cfg verbs.QPConfig) (*qp, error) {
	d, q := id.device, &qp{id: id}
	q.pd, _ = domain.(*pd)
	q.sendCQ, _ = cfg.SendCQ.(*cq)
	q.receiveCQ, _ = cfg.ReceiveCQ.(*cq)
	q.srq, _ = cfg.SRQ.(*srq)
	switch {
	case id.qp != nil:
		return nil, fmt.Errorf("the id already has a queue pair: %w", syscall.EINVAL)
	case q.pd == nil || q.sendCQ == nil || q.receiveCQ == nil || q.pd.device != d || q.sendCQ.device != d ||
		q.receiveCQ.device != d || cfg.SRQ != nil && (q.srq == nil || q.srq.pd.device != d):
		return nil, fmt.Errorf("a queue pair needs a PD and queues of its own stack and device, %s: %w", d.info.Name, syscall.EINVAL)
	case q.pd.c == nil || q.sendCQ.c == nil || q.receiveCQ.c == nil || q.srq != nil && q.srq.c == nil:
		return nil, errClosed
	}
	q.opcodes = opcodesOf(d.info.Capabilities, id.service)
	return q, nil
}

func (q *qp) create(want verbs.QPSizes) error {
	info := q.pd.device.info
	init := &C.struct_ibv_qp_init_attr{send_cq: q.sendCQ.c, recv_cq: q.receiveCQ.c, qp_type: q.id.c.qp_type}
	ask := C.struct_ibv_qp_cap{
		max_send_wr:     C.uint32_t(clamp(want.SendDepth, 1, info.Limits.QueueDepth)),
		max_send_sge:    C.uint32_t(clamp(want.SendSegments, 1, info.Limits.Segments)),
		max_inline_data: C.uint32_t(clamp(want.Inline, 0, maxInline)),
	}
	if q.srq != nil {
		init.srq = q.srq.c
	} else {
		ask.max_recv_wr = C.uint32_t(clamp(want.ReceiveDepth, 1, info.Limits.QueueDepth))
		ask.max_recv_sge = C.uint32_t(clamp(want.ReceiveSegments, 1, info.Limits.Segments))
	}
	for {
		init.cap = ask
		c, errno := C.ibv_create_qp(q.pd.c, init)
		if c != nil {
			q.c, q.number = c, uint32(c.qp_num)
			break
		}
		if !errors.Is(cause(errno), syscall.EINVAL) || !shrink(&ask) {
			return pinFailed("create a queue pair on "+info.Name, errno)
		}
	}
	q.sizes = verbs.QPSizes{
		SendDepth: int(init.cap.max_send_wr), SendSegments: int(init.cap.max_send_sge), Inline: int(init.cap.max_inline_data),
	}
	if q.srq == nil {
		q.sizes.ReceiveDepth, q.sizes.ReceiveSegments = int(init.cap.max_recv_wr), int(init.cap.max_recv_sge)
	}
	return nil
}

// shrink asks for less. The limits that a device reports hold one at a time,
// and mlx5 refuses a queue that reaches several.
func shrink(ask *C.struct_ibv_qp_cap) bool {
	const modestInline, modestDepth, modestSegments = 64, 1024, 4
	switch {
	case ask.max_inline_data > modestInline:
		ask.max_inline_data = max(ask.max_inline_data/2, modestInline)
	case ask.max_send_wr > modestDepth:
		ask.max_send_wr /= 2
	case ask.max_send_sge > modestSegments:
		ask.max_send_sge /= 2
	case ask.max_inline_data > 0:
		ask.max_inline_data /= 2
	default:
		return false
	}
	return true
}

func (q *qp) release() {
	q.countUses(-1)
	q.ledger.close()
	if i := slices.Index(q.receiveCQ.datagramNumbers, q.number); i >= 0 && q.id.service == verbs.Datagram {
		q.receiveCQ.datagramNumbers = slices.Delete(q.receiveCQ.datagramNumbers, i, i+1)
	}
}

func (q *qp) countUses(change int) {
	q.pd.children += change
	q.sendCQ.qps += change
	q.receiveCQ.qps += change
	if q.srq != nil {
		q.srq.qps += change
	}
}
