//go:build ibverbs && cgo && linux

package ibv

// #cgo noescape rr_post_send
// #cgo nocallback rr_post_send
// #cgo noescape rr_post_receive
// #cgo nocallback rr_post_receive
// #include "work.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

var (
	errQPFailed     = fmt.Errorf("the queue pair has failed: %w", syscall.ENOTCONN)
	errNotConnected = fmt.Errorf("the queue pair is not connected yet: %w", syscall.ENOTCONN)
)

// scratch holds one batch at a time, and grows to the largest.
type scratch struct {
	segments     cArray[C.struct_ibv_sge]
	sends        cArray[C.struct_rr_send]
	sendChain    cArray[C.struct_ibv_send_wr]
	receives     cArray[C.struct_rr_receive]
	receiveChain cArray[C.struct_ibv_recv_wr]
	completions  cArray[C.struct_rr_wc]
}

func (s *scratch) free() {
	s.segments.free()
	s.sends.free()
	s.sendChain.free()
	s.receives.free()
	s.receiveChain.free()
	s.completions.free()
}

// encodeSegments leaves out empty segments, whose length of zero means 2 GiB to
// some adapters.
func encodeSegments(to []C.struct_ibv_sge, segments []verbs.Segment) (count, bytes int) {
	for _, s := range segments {
		if len(s.Bytes) > 0 {
			to[count] = C.struct_ibv_sge{addr: C.uint64_t(key(&s.Bytes[0])), length: C.uint32_t(len(s.Bytes)), lkey: C.uint32_t(s.Key)}
			count++
			bytes += len(s.Bytes)
		}
	}
	return count, bytes
}

func tooMany(what string, n, limit int) error {
	return fmt.Errorf("a request has %d %s, and the limit is %d: %w", n, what, limit, syscall.EINVAL)
}

// outcome prefers the device's error, which concerns an earlier request than
// the one that we refused.
func outcome(posted C.struct_rr_posted, refusal error) (int, error) {
	errno := syscall.Errno(posted.error)
	switch errno {
	case 0:
		return int(posted.taken), refusal
	case syscall.ENOMEM, syscall.ENOSPC:
		return int(posted.taken), verbs.ErrQueueFull
	default:
		return int(posted.taken), failed("post a work request", errno)
	}
}

func (d *device) postReceive(q *C.struct_ibv_qp, shared *C.struct_ibv_srq, maxSegments int, batch []verbs.ReceiveRequest) (int, error) {
	var refusal error
	s, total := &d.stack.scratch, 0
	for i := range batch {
		n := len(batch[i].Segments)
		if n > maxSegments {
			batch, refusal = batch[:i], tooMany("segments", n, maxSegments)
			break
		}
		total += max(n, 1)
	}
	if len(batch) == 0 {
		return 0, refusal
	}
	receives, segments, used := s.receives.atLeast(len(batch)), s.segments.atLeast(total), 0
	for i := range batch {
		n, _ := encodeSegments(segments[used:], batch[i].Segments)
		if n == 0 && d.siw {
			// siw wants a segment even for no bytes.
			segments[used], n = C.struct_ibv_sge{}, 1
		}
		receives[i] = C.struct_rr_receive{id: C.uint64_t(batch[i].ID), segments: C.uint32_t(n)}
		used += n
	}
	chain := s.receiveChain.atLeast(len(batch))
	return outcome(C.rr_post_receive(q, shared, &receives[0], C.int(len(batch)), &segments[0], &chain[0]), refusal)
}

func (q *qp) PostReceive(batch []verbs.ReceiveRequest) (int, error) {
	switch {
	case q.closed:
		return 0, errClosed
	case q.srq != nil:
		return 0, fmt.Errorf("the queue pair receives through its SRQ: %w", syscall.EINVAL)
	case q.failed:
		// Software devices would never flush it.
		return 0, errQPFailed
	}
	return q.pd.device.postReceive(q.c, nil, q.sizes.ReceiveSegments, batch)
}

func (q *qp) PostSend(batch []verbs.SendRequest) (int, error) {
	if q.closed || q.failed || !q.ready {
		err := q.checkState()
		if err != nil {
			return 0, err
		}
	}
	var refusal error
	l := q.order
	if l != nil && l.entries.Len()+len(batch) > q.sizes.SendDepth {
		batch, refusal = batch[:q.sizes.SendDepth-l.entries.Len()], verbs.ErrQueueFull
	}
	s, total := &q.id.stack.scratch, 0
	for i := range batch {
		total += len(batch[i].Segments)
	}
	sends, segments, used := s.sends.atLeast(len(batch)), s.segments.atLeast(total), 0
	for i := range batch {
		err := q.encode(&sends[i], segments[used:], &batch[i])
		if err != nil {
			batch, refusal = batch[:i], err
			break
		}
		if q.order != nil {
			sends[i].id = C.uint64_t(q.order.number(i))
		}
		used += int(sends[i].segments)
	}
	if len(batch) == 0 {
		return 0, refusal
	}
	chain := s.sendChain.atLeast(len(batch))
	posted := C.rr_post_send(q.c, &sends[0], C.int(len(batch)), &segments[0], &chain[0])
	// The device saw inline bytes only as numbers.
	runtime.KeepAlive(&batch[0])
	if posted.stuck != 0 {
		// The sendOrder knows nothing of these, and drops any that siw flushes.
		q.failSoon()
		return int(posted.taken), errQPFailed
	}
	if q.order != nil {
		q.order.record(batch[:posted.taken])
	}
	return outcome(posted, refusal)
}

// checkState refuses what siw would take and then never complete.
func (q *qp) checkState() error {
	switch {
	case q.closed:
		return errClosed
	case q.failed && (!q.ready || q.pd.device.iwarp()):
		return errQPFailed
	case q.ready:
		return nil
	case q.accept != nil:
		// The caller posts right behind its Accept, and so has to wait for it.
		q.ready = q.accept() == nil
		if q.ready {
			return nil
		}
		return errQPFailed
	}
	// On iWARP a first message can be polled before EventEstablished is fetched.
	status, err := q.Query()
	if err != nil || status.State != verbs.QPReady {
		return errNotConnected
	}
	q.ready = true
	return nil
}

var operations = [...]struct {
	code C.uint32_t
	name string
}{
	verbs.OpSend:           {C.IBV_WR_SEND, "Send"},
	verbs.OpSendImmediate:  {C.IBV_WR_SEND_WITH_IMM, "Send with immediate data"},
	verbs.OpSendInvalidate: {C.IBV_WR_SEND_WITH_INV, "Send with invalidate"},
	verbs.OpWrite:          {C.IBV_WR_RDMA_WRITE, "Write"},
	verbs.OpWriteImmediate: {C.IBV_WR_RDMA_WRITE_WITH_IMM, "Write with immediate data"},
	verbs.OpRead:           {C.IBV_WR_RDMA_READ, "Read"},
	verbs.OpFetchAdd:       {C.IBV_WR_ATOMIC_FETCH_AND_ADD, "fetch-and-add"},
	verbs.OpCompareSwap:    {C.IBV_WR_ATOMIC_CMP_AND_SWP, "compare-and-swap"},
	verbs.OpBind:           {C.IBV_WR_BIND_MW, "window binding"},
	verbs.OpInvalidate:     {C.IBV_WR_LOCAL_INV, "window invalidation"},
}

func opcodesOf(can verbs.Capabilities, service verbs.Service) uint16 {
	if service == verbs.Datagram {
		return 1<<verbs.OpSend | 1<<verbs.OpSendImmediate
	}
	var set uint16 = 1<<verbs.OpSend | 1<<verbs.OpWrite | 1<<verbs.OpRead
	if can.Immediate {
		set |= 1<<verbs.OpSendImmediate | 1<<verbs.OpWriteImmediate
	}
	if can.SendInvalidate {
		set |= 1 << verbs.OpSendInvalidate
	}
	if can.Atomics {
		set |= 1<<verbs.OpFetchAdd | 1<<verbs.OpCompareSwap
	}
	if can.Windows {
		set |= 1<<verbs.OpBind | 1<<verbs.OpInvalidate
	}
	return set
}

func (q *qp) unsupported(op verbs.Opcode) error {
	if int(op) >= len(operations) {
		return fmt.Errorf("opcode %d is not for a send queue: %w", op, errors.ErrUnsupported)
	}
	if q.mtu > 0 {
		return q.pd.device.lacks(operations[op].name + " for datagrams")
	}
	return q.pd.device.lacks(operations[op].name)
}
