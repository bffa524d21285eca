//go:build ibverbs && cgo && linux

package ibv

// #include "work.h"
import "C"

import (
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// sendFlags is indexed by verbs.SendFlags.
var sendFlags = func() (table [16]C.uint32_t) {
	for flag, code := range map[verbs.SendFlags]C.uint32_t{
		verbs.Signalled: C.IBV_SEND_SIGNALED, verbs.Inline: C.IBV_SEND_INLINE,
		verbs.Fence: C.IBV_SEND_FENCE, verbs.Solicited: C.IBV_SEND_SOLICITED,
	} {
		for i := range table {
			if verbs.SendFlags(i)&flag != 0 {
				table[i] |= code
			}
		}
	}
	return table
}()

// encode checks a request, since drivers answer a bad one with a bare EINVAL, a
// broken connection or silence.
func (q *qp) encode(to *C.struct_rr_send, segments []C.struct_ibv_sge, r *verbs.SendRequest) error {
	if q.opcodes>>r.Op&1 == 0 {
		return q.unsupported(r.Op)
	}
	count, bytes := encodeSegments(segments, r.Segments)
	limit := q.pd.device.info.Limits.MessageSize
	switch {
	case q.mtu > 0 && bytes > q.mtu:
		return fmt.Errorf("a datagram of %d bytes is over the MTU of %d: %w", bytes, q.mtu, syscall.EMSGSIZE)
	case bytes > limit:
		return fmt.Errorf("a request of %d bytes is over the device's limit of %d: %w", bytes, limit, syscall.EMSGSIZE)
	case count > q.sizes.SendSegments:
		return tooMany("segments", count, q.sizes.SendSegments)
	case r.Flags&verbs.Inline != 0 && bytes > q.sizes.Inline:
		return tooMany("inline bytes", bytes, q.sizes.Inline)
	}
	*to = C.struct_rr_send{
		id: C.uint64_t(r.ID), opcode: operations[r.Op].code, flags: sendFlags[r.Flags&15], segments: C.uint32_t(count),
		key: C.uint32_t(r.Key), remote_addr: C.uint64_t(r.RemoteAddr), immediate: C.uint32_t(r.Immediate),
	}
	if q.order != nil && r.Flags&verbs.Inline == 0 {
		// For a silent request siw lends our pages to TCP, which reads them after a
		// later completion has told us that they are free. The sendOrder hides this one.
		to.flags |= C.IBV_SEND_SIGNALED
	}
	switch r.Op {
	case verbs.OpRead, verbs.OpFetchAdd, verbs.OpCompareSwap:
		return q.encodeFetch(to, r, bytes)
	case verbs.OpBind:
		return q.encodeBind(to, r.Bind)
	default:
		if q.mtu > 0 {
			return q.encodeDestination(to, r.To)
		}
		return nil
	}
}

func (q *qp) encodeFetch(to *C.struct_rr_send, r *verbs.SendRequest, bytes int) error {
	limit := q.pd.device.info.Limits.ReadSegments
	switch {
	case r.Flags&verbs.Fence != 0 && q.pd.device.siw:
		return q.pd.device.lacks("fence on a Read")
	case q.readDepth == 0:
		return fmt.Errorf("the connection was made with a Read depth of 0: %w", syscall.EINVAL)
	case r.Flags&verbs.Inline != 0:
		return fmt.Errorf("a Read or atomic cannot be inline: %w", syscall.EINVAL)
	case int(to.segments) > limit:
		return tooMany("segments to read into", int(to.segments), limit)
	case r.Op != verbs.OpRead && (to.segments != 1 || bytes != 8):
		return fmt.Errorf("an atomic needs one segment of 8 bytes: %w", syscall.EINVAL)
	case r.Op == verbs.OpCompareSwap:
		to.compare_add, to.swap = C.uint64_t(r.Compare), C.uint64_t(r.Operand)
	default:
		to.compare_add = C.uint64_t(r.Operand)
	}
	return nil
}

func (q *qp) encodeBind(to *C.struct_rr_send, b *verbs.Binding) error {
	if b == nil {
		b = &verbs.Binding{}
	}
	w, _ := b.Window.(*window)
	m, _ := b.Region.(*mr)
	limit := q.pd.device.info.Limits.WindowSize
	switch {
	case w == nil || m == nil || w.pd != q.pd || m.pd != q.pd:
		return fmt.Errorf("a bind needs a window and a region of the queue pair's PD: %w", syscall.EINVAL)
	case w.c == nil || m.c == nil:
		return errClosed
	case b.Offset < 0 || b.Length < 0 || b.Length > m.length-b.Offset:
		return fmt.Errorf("cannot bind %d bytes at %d of a region of %d: %w", b.Length, b.Offset, m.length, verbs.ErrAccess)
	case limit > 0 && b.Length > limit:
		return fmt.Errorf("a window of %d bytes is over the device's limit of %d: %w", b.Length, limit, syscall.EMSGSIZE)
	}
	to.window, to.region = C.uintptr_t(key(w.c)), C.uintptr_t(key(m.c))
	to.remote_addr, to.bind_length = C.uint64_t(m.addr+uint64(b.Offset)), C.uint64_t(b.Length)
	to.bind_access = encodeAccess(b.Access & (verbs.RemoteRead | verbs.RemoteWrite | verbs.RemoteAtomic))
	return nil
}

func (q *qp) encodeDestination(to *C.struct_rr_send, destination verbs.Address) error {
	a, _ := destination.(*address)
	if a == nil || a.pd != q.pd || a.c == nil {
		return fmt.Errorf("a datagram needs an open address of the queue pair's PD: %w", syscall.EDESTADDRREQ)
	}
	to.address, to.remote_qp, to.key = C.uintptr_t(key(a.c)), C.uint32_t(a.qp), C.uint32_t(a.qkey)
	return nil
}
