//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"sync"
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
	err := id.available()
	if err != nil {
		return err
	}
	src = src.Unmap()
	if src.IsUnspecified() || src.IsLoopback() {
		src = netip.Addr{}
	}
	to := dst.Addr().Unmap()
	switch {
	case !to.IsLoopback() && !to.IsUnspecified():
		return failed("resolve "+dst.String(), id.resolveAddr(src, dst))
	case src.IsValid():
		return failed("resolve "+dst.String(), id.resolveAddr(src, netip.AddrPortFrom(src, dst.Port())))
	}
	id.stack.Devices(func(infos []verbs.DeviceInfo, _ error) {
		src, err := thisMachine(dst.Addr().Unmap(), infos)
		err = cmp.Or(err, id.available())
		if err == nil {
			err = id.resolveAddr(src, netip.AddrPortFrom(src, dst.Port()))
		}
		if err != nil {
			id.deliver(failure(verbs.EventAddrError, err))
		}
	})
	return nil
}

func (id *cmID) resolveAddr(src netip.Addr, dst netip.AddrPort) error {
	to, err := encodeSockaddr(dst)
	if err != nil {
		return err
	}
	// An id that is bound, if only by an earlier attempt, keeps its address.
	resolveFrom := func(local netip.AddrPort) (err error) {
		var from *C.struct_sockaddr
		if local.IsValid() {
			from, err = encodeSockaddr(local)
			if err != nil {
				return err
			}
		}
		result, errno := C.rdma_resolve_addr(id.c, from, to, resolveMillis)
		return check(result, errno)
	}
	// The kernel takes the interface from the zone only if it is given no source.
	sourceMayBeSet := src.IsValid() || dst.Addr().Zone() == ""
	if sourceMayBeSet && id.withPortForSIW(cmp.Or(src, wildcardOf(dst.Addr())), resolveFrom) {
		return nil
	}
	err = resolveFrom(netip.AddrPortFrom(src, 0))
	if err != nil && src.IsValid() {
		return failed("from "+src.String()+" (is that an RDMA device's address, of the same family?)", err)
	}
	return err
}

func (id *cmID) ResolveRoute() error {
	err := cmp.Or(id.available(), id.onDevice())
	if err != nil {
		return err
	}
	// The library waits for ibacm, if that runs.
	id.step(verbs.LaneDial, func() error {
		if id.closed.Load() {
			return errClosed
		}
		result, errno := C.rdma_resolve_route(id.c, resolveMillis)
		return check(result, errno)
	}, as(verbs.EventRouteError))
	return nil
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
	err := checkPrivateData(p.PrivateData, dataLimit)
	if err != nil {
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
	q := id.qp
	if q != nil && id.service == verbs.Reliable {
		terms.param.qp_num, q.readDepth = C.uint32_t(q.number), id.initiatorDepth
		if q.srq != nil {
			terms.param.srq = 1
		}
	}
	return terms, nil
}

func (id *cmID) Connect(p verbs.ConnParams) error {
	err := id.onDevice()
	if err != nil {
		return err
	}
	if id.stage != routed {
		return fmt.Errorf("connect: the id has no resolved route, or has been used: %w", syscall.EINVAL)
	}
	terms, err := id.terms(p, id.dataLimit(id.device.info.Limits.ConnectData, datagramRequestData), maxReadDepth, maxReadDepth)
	if err != nil {
		return err
	}
	id.stage = connecting
	q := id.qp
	id.step(verbs.LaneDial, func() error {
		if id.closed.Load() || q != nil && q.abandoned.Load() {
			return syscall.ECANCELED
		}
		result, errno := C.rr_connect_undisturbed(id.c, terms)
		return check(result, errno)
	}, dialFailure)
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
	if id.closed.Load() {
		return errClosed
	}
	if id.stage != requested {
		return fmt.Errorf("the id is not an unanswered request: %w", syscall.EINVAL)
	}
	return nil
}

func (id *cmID) Accept(p verbs.ConnParams) error {
	stateErr := cmp.Or(id.unanswered(), id.available(), id.onDevice())
	if stateErr != nil {
		return stateErr
	}
	terms, err := id.terms(p, id.dataLimit(id.device.info.Limits.AcceptData, datagramAnswerData), id.initiatorDepth, id.responderResources)
	if err != nil {
		return err
	}
	answer := func() error {
		result, errno := C.rr_handshake(id.c, terms, 1)
		return failed("accept (has the peer given up?)", check(result, errno))
	}
	if id.service == verbs.Datagram {
		id.stage = ended
		// That fails only if the peer has given up, and the id gets no more events.
		id.offload(verbs.LaneTeardown, func() { _ = answer() }, nothing)
	} else {
		id.acceptReliable(answer)
	}
	return nil
}

func (id *cmID) acceptReliable(answer func() error) {
	q, path, iwarp, lane := id.qp, id.path, id.device.iwarp(), verbs.LaneTeardown
	if !iwarp {
		// Connecting the QP can wait for the peer's address.
		lane = verbs.LaneDial
	}
	accept := sync.OnceValue(func() error {
		if id.closed.Load() {
			return errClosed
		}
		if !iwarp {
			err := id.checkMTU(path)
			if err != nil {
				return err
			}
			err = q.connect(id.initiatorDepth, id.responderResources)
			if err != nil {
				return failed("accept", err)
			}
		}
		return answer()
	})
	id.stage, q.accept = accepting, accept
	var err error
	id.offload(lane, func() { err = accept() }, func() {
		q.accept, q.ready = nil, err == nil
		if err != nil {
			id.deliver(failure(verbs.EventConnectError, err))
		}
	})
}

func (id *cmID) Reject(data []byte) error {
	err := id.unanswered()
	if err != nil {
		return err
	}
	err = checkPrivateData(data, id.dataLimit(id.device.info.Limits.RejectData, datagramAnswerData))
	if err != nil {
		return err
	}
	id.reject(bytes.Clone(data))
	return nil
}

func (id *cmID) reject(data []byte) {
	id.stage = ended
	id.offload(verbs.LaneTeardown, func() { sendReject(id.c, data) }, nothing)
}

// sendReject fails only if the peer has given up.
func sendReject(c *C.struct_rdma_cm_id, data []byte) {
	C.rdma_reject(c, unsafe.Pointer(unsafe.SliceData(data)), C.uint8_t(len(data)))
}

// NoteEarlyReceive implements [verbs.EarlyReceiver].
func (id *cmID) NoteEarlyReceive() {
	if id.stage == accepting && !id.notified && !id.closed.Load() && !id.device.iwarp() {
		id.notified = true
		// It fails only if the handshake has ended meanwhile.
		id.offload(verbs.LaneDial, func() { C.rdma_notify(id.c, C.IBV_EVENT_COMM_EST) }, nothing)
	}
}

func (id *cmID) Disconnect() error {
	if id.closed.Load() {
		return errClosed
	}
	q := id.qp
	if id.service != verbs.Reliable || q == nil || id.stage < connecting {
		return fmt.Errorf("disconnect: %w", syscall.ENOTCONN)
	}
	q.beginFailure()
	// An iWARP adapter closes in good order by itself. siw closes its socket in the
	// same way from the error state, and flushes Reads only there.
	flush := !id.device.iwarp() || id.device.siw
	id.offload(verbs.LaneTeardown, func() {
		// These fail only if the connection or the device is gone already.
		if flush {
			_ = q.fail()
		}
		C.rdma_disconnect(id.c)
	}, q.order.end)
	return nil
}
