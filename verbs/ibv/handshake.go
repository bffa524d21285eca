//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// resolveMillis is how long the kernel tries each step of resolution.
	resolveMillis = 2000
	maxRetries    = 7
)

func (id *cmID) ResolveAddr(src netip.Addr, dst netip.AddrPort) error {
	if err := id.available(); err != nil {
		return err
	}
	return failed("resolve "+dst.String(), id.resolveAddr(src.Unmap(), dst))
}

func (id *cmID) resolveAddr(src netip.Addr, dst netip.AddrPort) (err error) {
	if src.IsUnspecified() || src.IsLoopback() {
		src = netip.Addr{}
	}
	if to := dst.Addr().Unmap(); to.IsLoopback() || to.IsUnspecified() {
		if !src.IsValid() {
			if src, err = thisMachine(to); err != nil {
				return err
			}
		}
		dst = netip.AddrPortFrom(src, dst.Port())
	}
	to, err := encodeSockaddr(dst)
	if err != nil {
		return err
	}
	// An id that is bound, if only by an earlier attempt, keeps its address.
	var from *C.struct_sockaddr
	if src.IsValid() {
		if from, err = encodeSockaddr(netip.AddrPortFrom(src, 0)); err != nil {
			return err
		}
	}
	result, errno := C.rdma_resolve_addr(id.c, from, to, resolveMillis)
	if err = check(result, errno); err != nil && from != nil {
		return failed("from "+src.String()+" (is that an RDMA device's address, of the same family?)", err)
	}
	return err
}

func (id *cmID) ResolveRoute() error {
	if err := id.onDevice(); err != nil {
		return err
	}
	result, errno := C.rdma_resolve_route(id.c, resolveMillis)
	return failed("resolve the route", check(result, errno))
}

func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%w: %d bytes, and the handshake carries %d", verbs.ErrPrivateDataSize, len(data), limit)
	}
	return nil
}

// dataLimit picks the room for private data by the id's service.
func (id *cmID) dataLimit(reliable, datagram int) int {
	if id.service == verbs.Datagram {
		return datagram
	}
	return reliable
}

// terms encodes p, and settles the id's Read depths within the given bounds.
func (id *cmID) terms(p verbs.ConnParams, dataLimit, maxInitiator, maxResponder int) (C.struct_rr_terms, error) {
	var terms C.struct_rr_terms
	if err := checkPrivateData(p.PrivateData, dataLimit); err != nil {
		return terms, err
	}
	if id.service == verbs.Reliable && id.qp == nil {
		return terms, fmt.Errorf("the id needs a queue pair first: %w", syscall.EINVAL)
	}
	limits := id.device.info.Limits
	id.initiatorDepth = clamp(p.InitiatorDepth, 0, min(maxInitiator, limits.InitiatorDepth))
	id.responderResources = clamp(p.ResponderResources, 0, min(maxResponder, limits.ResponderResources))
	terms.param = C.struct_rdma_conn_param{
		private_data_len: C.uint8_t(copy(unsafe.Slice((*byte)(&terms.data[0]), len(terms.data)), p.PrivateData)),
		initiator_depth:  C.uint8_t(id.initiatorDepth), responder_resources: C.uint8_t(id.responderResources),
		retry_count: C.uint8_t(min(p.RetryCount, maxRetries)), rnr_retry_count: C.uint8_t(min(p.RNRRetryCount, maxRetries)),
		flow_control: 1, qp_num: C.uint32_t(p.DatagramQP),
	}
	if q := id.qp; q != nil && id.service == verbs.Reliable {
		terms.param.qp_num, q.readDepth = C.uint32_t(q.number), id.initiatorDepth
		if q.srq != nil {
			terms.param.srq = 1
		}
	}
	return terms, nil
}

func (id *cmID) Connect(p verbs.ConnParams) error {
	if err := id.onDevice(); err != nil {
		return err
	}
	if id.stage != routed {
		return fmt.Errorf("connect: the id has no resolved route, or has been used: %w", syscall.EINVAL)
	}
	terms, err := id.terms(p, id.dataLimit(id.device.info.Limits.ConnectData, datagramRequestData), maxReadDepth, maxReadDepth)
	if err != nil {
		return err
	}
	if !id.device.iwarp() {
		result, errno := C.rr_handshake(id.c, terms, 0)
		if err := check(result, errno); err != nil {
			return failed("connect", err)
		}
		id.stage = connecting
		return nil
	}
	id.stage = connecting
	var failure error
	id.offload(func() {
		if !id.closed.Load() {
			result, errno := C.rr_connect_undisturbed(id.c, terms)
			failure = check(result, errno)
		}
	}, func() {
		if failure != nil && !id.closed.Load() {
			id.deliver(dialFailure(failure))
		}
	})
	return nil
}

// dialFailure is the event that an adapter raises where siw returns an error.
func dialFailure(err error) verbs.Event {
	e := failure(verbs.EventConnectError, err)
	switch syscall.Errno(-e.Status) {
	case syscall.ECONNREFUSED, syscall.ECONNRESET:
		e.Kind = verbs.EventRejected
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH:
		e.Kind = verbs.EventUnreachable
	default:
	}
	return e
}

func failure(kind verbs.EventKind, err error) verbs.Event {
	errno, bare := err.(syscall.Errno) //nolint:errorlint // Only a wrapped errno needs a Cause.
	if bare {
		return verbs.Event{Kind: kind, Status: -int(errno)}
	}
	errno = syscall.EIO
	errors.As(err, &errno)
	return verbs.Event{Kind: kind, Status: -int(errno), Cause: err}
}

func (id *cmID) unanswered() error {
	if err := id.available(); err != nil {
		return err
	}
	if id.stage != requested {
		return fmt.Errorf("the id is not an unanswered request: %w", syscall.EINVAL)
	}
	return nil
}

func (id *cmID) Accept(p verbs.ConnParams) error {
	if err := errors.Join(id.unanswered(), id.onDevice()); err != nil {
		return err
	}
	terms, err := id.terms(p, id.dataLimit(id.device.info.Limits.AcceptData, datagramAnswerData), id.initiatorDepth, id.responderResources)
	if err != nil {
		return err
	}
	reliable := id.service == verbs.Reliable
	if reliable && !id.device.iwarp() {
		if err := id.qp.connect(id.initiatorDepth, id.responderResources); err != nil {
			return failed("accept", err)
		}
	}
	result, errno := C.rr_handshake(id.c, terms, 1)
	if err := check(result, errno); err != nil {
		id.stage = ended
		return failed("accept (has the peer given up?)", err)
	}
	if id.stage = ended; reliable {
		id.stage, id.qp.ready = accepting, true
	}
	return nil
}

func (id *cmID) Reject(data []byte) error {
	if err := id.unanswered(); err != nil {
		return err
	}
	if err := checkPrivateData(data, id.dataLimit(id.device.info.Limits.RejectData, datagramAnswerData)); err != nil {
		return err
	}
	id.stage = ended
	// The copy keeps cgo from inspecting whatever object holds the caller's bytes.
	own := append([]byte(nil), data...)
	result, errno := C.rdma_reject(id.c, unsafe.Pointer(unsafe.SliceData(own)), C.uint8_t(len(own)))
	return failed("reject", check(result, errno))
}

// NoteEarlyReceive implements [verbs.EarlyReceiver].
func (id *cmID) NoteEarlyReceive() {
	if id.stage == accepting && id.available() == nil && !id.device.iwarp() {
		// It fails only if the handshake has ended meanwhile.
		C.rdma_notify(id.c, C.IBV_EVENT_COMM_EST)
	}
}

func (id *cmID) Disconnect() error {
	if id.closed.Load() {
		return errClosed
	}
	if id.service != verbs.Reliable || id.qp == nil || id.stage < connecting {
		return fmt.Errorf("disconnect: %w", syscall.ENOTCONN)
	}
	if !id.device.iwarp() {
		flushErr := id.qp.Fail()
		result, errno := C.rdma_disconnect(id.c)
		return errors.Join(flushErr, failed("disconnect", check(result, errno)))
	}
	id.qp.failed = true
	queuePair, siw := id.qp.c, id.device.siw
	id.offload(func() {
		// siw closes its socket in the same way from both states, but flushes
		// Reads only in this one.
		if siw {
			C.ibv_modify_qp(queuePair, &C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, C.IBV_QP_STATE)
		}
		// This fails only if the connection has ended already.
		C.rdma_disconnect(id.c)
	}, id.qp.ledger.end)
	return nil
}
