//go:build ibverbs && cgo && linux

package ibv

// #cgo noescape rr_poll
// #cgo nocallback rr_poll
// #cgo noescape rr_arm
// #cgo nocallback rr_arm
// #include "work.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type cq struct {
	device *device
	c      *C.struct_ibv_cq
	notify func()
	depth  int
	// qps counts the queues that complete here, with those being destroyed.
	qps int
	// datagramNumbers numbers the QPs whose receives have a sender to tell of.
	datagramNumbers []uint32
	solicited       bool        // the last Arm was for solicited completions
	siw             *sendOrders // nil on other devices
}

func (d *device) CreateCQ(cfg verbs.CQConfig, done func(verbs.CQ, error)) {
	d.createCQ(cfg).later(d.stack, verbs.LaneMemory, done)
}

func (d *device) createCQ(cfg verbs.CQConfig) creation[verbs.CQ] {
	err := d.usable()
	if err != nil {
		return refused[verbs.CQ](err)
	}
	name, limits := d.info.Name, d.info.Limits
	if cfg.Vector < 0 || cfg.Vector >= limits.CompletionVectors {
		return refused[verbs.CQ](fmt.Errorf("completion vector %d: %s has %d: %w", cfg.Vector, name, limits.CompletionVectors, syscall.EINVAL))
	}
	q := &cq{device: d, notify: cfg.Notify}
	if d.siw {
		q.siw = &sendOrders{byTag: map[uint32]*sendOrder{}}
	}
	d.users++
	return creation[verbs.CQ]{object: q, slowCall: slowCall{
		work: func() (errno error) {
			d.numa.prefer(func() {
				q.c, errno = C.ibv_create_cq(d.context, C.int(clamp(cfg.Depth, 1, limits.CQDepth)), nil, d.completions, C.int(cfg.Vector))
			})
			if q.c == nil {
				return pinFailed("create a completion queue on "+name, errno)
			}
			return nil
		},
		finish: func(err error) {
			if err != nil {
				d.release()
				return
			}
			q.depth, d.cqs[key(q.c)] = int(q.c.cqe), q
		},
	}}
}

func (q *cq) Depth() int { return q.depth }

func (q *cq) Poll(batch []verbs.Completion) (int, error) {
	if q.c == nil {
		return 0, errClosed
	}
	if len(batch) == 0 {
		return 0, nil
	}
	if q.siw != nil {
		return q.pollInOrder(batch)
	}
	return q.pollDevice(batch)
}

func (q *cq) pollDevice(batch []verbs.Completion) (int, error) {
	polled := q.device.stack.scratch.completions.atLeast(len(batch))
	// As a number, the CQ is spared a pointer check that costs as much as an empty poll.
	n := int(C.rr_poll(C.uintptr_t(uintptr(unsafe.Pointer(q.c))), C.int(len(batch)), &polled[0]))
	if n < 0 {
		return 0, fmt.Errorf("poll a completion queue on %s: code %d: %w", q.device.info.Name, n, syscall.EIO)
	}
	for i := range n {
		q.decode(&batch[i], &polled[i])
	}
	return n, nil
}

func (q *cq) decode(c *verbs.Completion, wc *C.struct_rr_wc) {
	*c = verbs.Completion{ID: uint64(wc.id), Status: verbs.Status(wc.status), QP: uint32(wc.qp)}
	switch wc.opcode {
	case C.IBV_WC_RECV:
		c.Op = verbs.OpReceive
	case C.IBV_WC_RECV_RDMA_WITH_IMM:
		c.Op = verbs.OpReceiveWrite
	case C.IBV_WC_RDMA_WRITE:
		c.Op = verbs.OpWrite
	case C.IBV_WC_RDMA_READ:
		c.Op = verbs.OpRead
	case C.IBV_WC_FETCH_ADD:
		c.Op = verbs.OpFetchAdd
	case C.IBV_WC_COMP_SWAP:
		c.Op = verbs.OpCompareSwap
	case C.IBV_WC_BIND_MW:
		c.Op = verbs.OpBind
	case C.IBV_WC_LOCAL_INV:
		c.Op = verbs.OpInvalidate
	}
	if c.Status != verbs.StatusOK {
		c.Vendor = uint32(wc.vendor)
		return
	}
	if wc.opcode&C.IBV_WC_RECV == 0 {
		return
	}
	c.Bytes = uint32(wc.bytes)
	if slices.Contains(q.datagramNumbers, c.QP) {
		c.Source = source{uint32(wc.source_qp), uint16(wc.slid), uint8(wc.sl), uint8(wc.path_bits)}.pack()
		if wc.flags&C.IBV_WC_GRH != 0 {
			c.Flags = verbs.HasRouting
		}
	}
	if wc.flags&C.IBV_WC_WITH_IMM != 0 {
		var wire [4]byte
		binary.NativeEndian.PutUint32(wire[:], uint32(wc.value))
		c.Flags, c.Value = c.Flags|verbs.HasImmediate, binary.BigEndian.Uint32(wire[:])
	} else if wc.flags&q.device.invalidated != 0 {
		c.Flags, c.Value = c.Flags|verbs.HasInvalidated, uint32(wc.value)
	}
}

func (q *cq) Arm(mode verbs.ArmMode) error {
	var solicited C.int
	if mode == verbs.ArmSolicited {
		err := q.offers(q.device.info.Capabilities.SolicitedArming, "solicited arming")
		if err != nil {
			return err
		}
		solicited = 1
	}
	if q.c == nil {
		return errClosed
	}
	q.solicited = solicited != 0
	if q.siw != nil {
		q.siw.armed = true
	}
	return failed("arm a completion queue", check(C.rr_arm(q.c, solicited), nil))
}

func (q *cq) wake() {
	q.solicited = false
	if q.siw != nil {
		// A sendOrder may have used up the Arm.
		if !q.siw.armed {
			return
		}
		q.siw.armed = false
	}
	if q.notify != nil && q.c != nil {
		q.notify()
	}
}

// expectFailure widens a solicited Arm, which Soft-RoCE ignores for a flush.
func (q *cq) expectFailure() {
	if q.solicited {
		_ = q.Arm(verbs.ArmAny)
	}
}

func (q *cq) offers(capable bool, what string) error {
	switch {
	case !capable:
		return q.device.lacks(what)
	case q.c == nil:
		return errClosed
	}
	return nil
}

func (q *cq) Moderate(count int, period time.Duration) error {
	err := q.offers(q.device.info.Capabilities.CQModeration, "CQ moderation")
	if err != nil {
		return err
	}
	if count < 0 || count > math.MaxUint16 || period < 0 || period.Microseconds() > math.MaxUint16 {
		return fmt.Errorf("moderation takes at most 65535 completions and 65 ms, not %d and %v: %w", count, period, syscall.EINVAL)
	}
	attr := C.struct_ibv_modify_cq_attr{attr_mask: C.IBV_CQ_ATTR_MODERATE}
	attr.moderate.cq_count, attr.moderate.cq_period = C.uint16_t(count), C.uint16_t(period.Microseconds())
	return failed("moderate a completion queue", check(C.ibv_modify_cq(q.c, &attr), nil))
}

func (q *cq) Close(done func(error)) {
	q.destroy().later(q.device.stack, verbs.LaneTeardown, done)
}

func (q *cq) destroy() slowCall {
	if q.qps > 0 {
		return slowCall{refusal: fmt.Errorf("a queue pair still uses the completion queue: %w", syscall.EBUSY)}
	}
	at := key(q.c)
	return destruction(&q.c, "completion queue", func(c *C.struct_ibv_cq) C.int { return C.ibv_destroy_cq(c) }, func() {
		forget(q.device.cqs, at, q)
		q.device.release()
	})
}
