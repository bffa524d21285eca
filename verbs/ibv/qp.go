//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// maxInline is above what any adapter grants; no attribute gives the limit.
	maxInline = 1024
	// rnrTimer is the code for 0.64 ms. The connection manager's own is 655 ms.
	rnrTimer = 12
	// modestSegments is worth asking for whatever the device reports, which is the
	// smaller of its limits for sends and receives. On eRDMA those are 6 and 1.
	modestSegments = 4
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
	// closed means that c is being destroyed.
	closed bool
	// accept and fail each change the state once, on whichever goroutine needs it
	// first. accept is nil unless an Accept is under way.
	accept, fail func() error
	// abandoned is the workers' copy of failed.
	abandoned atomic.Bool
	order     *sendOrder // nil except on siw
}

func (id *cmID) CreateQP(domain verbs.PD, cfg verbs.QPConfig, done func(verbs.QP, error)) {
	call := id.createQP(domain, cfg)
	id.later(call.slowCall, func(err error) { done(call.result(err)) })
}

func (id *cmID) createQP(domain verbs.PD, cfg verbs.QPConfig) creation[verbs.QP] {
	stateErr := cmp.Or(id.available(), id.onDevice())
	if stateErr != nil {
		return refused[verbs.QP](stateErr)
	}
	q, err := id.planQP(domain, cfg)
	if err != nil {
		return refused[verbs.QP](err)
	}
	q.countUses(+1)
	info, path := id.device.info, id.path
	return creation[verbs.QP]{object: q, slowCall: slowCall{
		work: func() error {
			err := q.create(cfg.Sizes, info)
			if err != nil {
				return err
			}
			err = q.start(path)
			if err != nil {
				C.ibv_destroy_qp(q.c)
			}
			return err
		},
		finish: func(err error) {
			if err != nil {
				q.countUses(-1)
				return
			}
			id.attach(q)
		},
	}}
}

func (id *cmID) attach(q *qp) {
	id.qp, q.closed = q, id.closed.Load()
	if !q.closed {
		id.device.qps[key(q.c)] = q
	}
	if id.device.siw {
		q.order = q.sendCQ.newSendOrder(q.number)
	}
	if id.service == verbs.Datagram {
		id.path.MTU = q.mtu
		q.receiveCQ.datagramNumbers = append(q.receiveCQ.datagramNumbers, q.number)
	}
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
	q.fail = sync.OnceValue(func() error {
		return q.modify(&C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, C.IBV_QP_STATE)
	})
	return q, nil
}

func (q *qp) create(want verbs.QPSizes, info verbs.DeviceInfo) error {
	init := &C.struct_ibv_qp_init_attr{send_cq: q.sendCQ.c, recv_cq: q.receiveCQ.c, qp_type: q.id.c.qp_type}
	ask := C.struct_ibv_qp_cap{
		max_send_wr:     C.uint32_t(clamp(want.SendDepth, 1, info.Limits.QueueDepth)),
		max_send_sge:    C.uint32_t(clamp(want.SendSegments, 1, max(info.Limits.Segments, modestSegments))),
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
		var errno error
		q.pd.device.numa.prefer(func() { q.c, errno = C.ibv_create_qp(q.pd.c, init) })
		if q.c != nil {
			q.number = uint32(q.c.qp_num)
			break
		}
		reported := C.uint32_t(max(info.Limits.Segments, 1))
		if ask.max_send_sge > reported {
			ask.max_send_sge--
		} else if !errors.Is(cause(errno), syscall.EINVAL) || !shrink(&ask) {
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
	const modestInline, modestDepth = 64, 1024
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
	q.order.close()
	i := slices.Index(q.receiveCQ.datagramNumbers, q.number)
	if i >= 0 && q.id.service == verbs.Datagram {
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
