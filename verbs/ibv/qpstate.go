//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import "github.com/rdmareactor/rdmareactor/verbs"

// start makes a new QP take receives, and a datagram QP send as well.
func (q *qp) start(path verbs.Path) error {
	if q.id.paired != nil {
		return q.startPaired(q.id.paired)
	}
	err := q.advance(C.IBV_QPS_INIT, keep)
	if err != nil || q.id.service == verbs.Reliable {
		return err
	}
	// A change of MTU raises no event, and an oversized datagram no error.
	q.mtu, q.ready = q.pd.device.currentMTU(path), true
	err = q.modify(&C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTR}, C.IBV_QP_STATE)
	if err != nil {
		return err
	}
	return q.modify(&C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTS}, C.IBV_QP_STATE|C.IBV_QP_SQ_PSN)
}

// currentMTU asks the device, and so belongs on a worker.
func (d *device) currentMTU(path verbs.Path) int {
	port, err := queryPort(d.context, path.Port)
	if err == nil {
		return mtuBytes(int(port.active_mtu))
	}
	return path.MTU
}

func keep(*C.struct_ibv_qp_attr) {}

// connect makes a QP on InfiniBand or RoCE ready, with the given Read depths.
// On iWARP the kernel does that.
func (q *qp) connect(initiatorDepth, responderResources int) error {
	// The remote rights are known only now.
	err := q.advance(C.IBV_QPS_INIT, keep)
	if err != nil {
		return err
	}
	err = q.advance(C.IBV_QPS_RTR, func(attr *C.struct_ibv_qp_attr) {
		attr.max_dest_rd_atomic, attr.min_rnr_timer = C.uint8_t(responderResources), rnrTimer
		class := q.id.typeOfService
		if class != 0 && attr.ah_attr.is_global != 0 && C.uint8_t(class) != attr.ah_attr.grh.traffic_class {
			// An accepted connection would take the class of the dialler's request.
			q.setClass(&attr.ah_attr, decodeSockaddr(C.rdma_get_local_addr(q.id.c)).Addr(), class)
		}
		q.id.stack.options.setServiceLevel(&attr.ah_attr)
	})
	if err != nil {
		return err
	}
	return q.advance(C.IBV_QPS_RTS, func(attr *C.struct_ibv_qp_attr) { attr.max_rd_atomic = C.uint8_t(initiatorDepth) })
}

func (p Provider) setServiceLevel(attr *C.struct_ibv_ah_attr) {
	if p.ServiceLevel != nil {
		attr.sl = C.uint8_t(*p.ServiceLevel)
	}
}

// advance moves the QP on with the attributes that the connection manager gives.
func (q *qp) advance(state C.enum_ibv_qp_state, adjust func(*C.struct_ibv_qp_attr)) error {
	attr, mask := C.struct_ibv_qp_attr{qp_state: state}, C.int(0)
	result, errno := C.rdma_init_qp_attr(q.id.c, &attr, &mask)
	err := check(result, errno)
	if err != nil {
		return failed("get the queue pair's attributes (has the peer given up?)", err)
	}
	adjust(&attr)
	return q.modify(&attr, mask)
}

func (q *qp) modify(attr *C.struct_ibv_qp_attr, mask C.int) error {
	result, errno := C.ibv_modify_qp(q.c, attr, mask)
	return failed("change the queue pair's state", check(result, errno))
}

func (q *qp) Number() uint32       { return q.number }
func (q *qp) Sizes() verbs.QPSizes { return q.sizes }

func (q *qp) Query() (verbs.QPStatus, error) {
	if q.closed {
		return verbs.QPStatus{}, errClosed
	}
	attr, init := new(C.struct_ibv_qp_attr), new(C.struct_ibv_qp_init_attr)
	const mask = C.IBV_QP_STATE | C.IBV_QP_MAX_QP_RD_ATOMIC | C.IBV_QP_MAX_DEST_RD_ATOMIC |
		C.IBV_QP_TIMEOUT | C.IBV_QP_RETRY_CNT | C.IBV_QP_RNR_RETRY | C.IBV_QP_MIN_RNR_TIMER
	result, errno := C.ibv_query_qp(q.c, attr, mask, init)
	err := check(result, errno)
	if err != nil {
		return verbs.QPStatus{}, failed("query the queue pair", err)
	}
	status := verbs.QPStatus{InitiatorDepth: int(attr.max_rd_atomic), ResponderResources: int(attr.max_dest_rd_atomic)}
	if q.pd.device.siw {
		// siw reports each in the other's place.
		status.InitiatorDepth, status.ResponderResources = status.ResponderResources, status.InitiatorDepth
	}
	if !q.pd.device.iwarp() {
		status.ACKTimeout, status.RetryCount = uint8(attr.timeout), uint8(attr.retry_cnt)
		status.RNRRetryCount, status.RNRTimer = uint8(attr.rnr_retry), uint8(attr.min_rnr_timer)
	}
	switch {
	case q.failed || attr.qp_state > C.IBV_QPS_RTS && attr.qp_state <= C.IBV_QPS_ERR:
		status.State = verbs.QPFailed
	case q.ready || attr.qp_state == C.IBV_QPS_RTS:
		status.State = verbs.QPReady
	}
	return status, nil
}

func (q *qp) Fail(done func(error)) {
	if q.closed {
		q.id.stack.host.Defer(func() { done(errClosed) })
		return
	}
	q.beginFailure()
	var err error
	q.id.offload(verbs.LaneTeardown, func() { err = q.fail() }, func() {
		q.order.end()
		done(err)
	})
}

func (q *qp) beginFailure() {
	q.failed = true
	q.abandoned.Store(true)
	q.sendCQ.expectFailure()
	q.receiveCQ.expectFailure()
}

func (q *qp) failSoon() { q.Fail(func(error) {}) }

// noteFailure is called when the device has failed the QP by itself.
func (q *qp) noteFailure() {
	q.failed = true
	if q.order != nil && !q.abandoned.Load() {
		q.failSoon()
	}
}
