//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// eventsPerTurn keeps a storm of requests from starving established connections.
const eventsPerTurn = 32

// The statuses of a refused datagram request.
const (
	sidrUnsupported = 1
	sidrRejected    = 2
)

// The kernel serves a channel only to the very credentials that opened it. After
// setuid each thread has its own, so a new channel is of no use either.
var errCredentials = fmt.Errorf("the kernel refuses RDMA to a process that has changed its user or group "+
	"(start it as the user that it is to run as): %w", syscall.EACCES)

func (s *stack) fetchEvents() {
	for range eventsPerTurn {
		raw := new(C.struct_rr_event)
		result, errno := C.rr_next_event(s.channel, raw)
		err := check(result, errno)
		if err != nil {
			if !transient(err) {
				s.fetchFailed(err)
			}
			return
		}
		s.dispatch(raw)
	}
}

func (s *stack) fetchFailed(err error) {
	// The next scan tries again, so that a lasting failure cannot spin the loop.
	_ = s.watch.Want(0)
	if !errors.Is(err, syscall.EACCES) {
		s.host.Logger().Error("cannot read connection-manager events", "error", err)
		return
	}
	for _, id := range s.ids {
		if !id.refusedByKernel {
			id.refusedByKernel = true
			id.deliver(failure(verbs.EventUnreachable, errCredentials))
		}
	}
}

func decodeEvent(raw *C.struct_rr_event) verbs.Event {
	e := verbs.Event{Kind: verbs.EventKind(raw.kind), Status: int(raw.status)}
	if e.Status == -1 && raw.error != 0 && raw.error != C.EAGAIN {
		// The library itself failed.
		e.Status = -int(raw.error)
	}
	if raw.data_length > 0 {
		e.PrivateData = bytes.Clone(unsafe.Slice((*byte)(&raw.data[0]), raw.data_length))
	}
	return e
}

func (s *stack) dispatch(raw *C.struct_rr_event) {
	if raw.kind == C.RDMA_CM_EVENT_CONNECT_REQUEST {
		e, listener := decodeEvent(raw), s.ids[raw.listener]
		id := s.admit(raw.id, listener)
		if id != nil {
			id.initiatorDepth, id.responderResources = int(raw.initiator_depth), int(raw.responder_resources)
			e.Listener, e.InitiatorDepth, e.ResponderResources = listener, id.initiatorDepth, id.responderResources
			id.deliver(e)
		}
		return
	}
	id := s.ids[raw.id]
	if id == nil {
		return
	}
	id.events = append(id.events, raw)
	id.handleEvents()
	if raw.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL && id.device != nil {
		id.device.remove()
	}
}

func (id *cmID) handleEvents() {
	for len(id.events) > 0 && !id.busy() {
		raw := id.events[0]
		id.events = id.events[1:]
		if len(id.events) == 0 {
			id.events = nil
		}
		e, ok := id.interpret(decodeEvent(raw), raw)
		if ok {
			id.deliver(e)
		}
	}
}

// interpret does what the event asks of the provider, and reports whether the
// sink is to get it now.
func (id *cmID) interpret(e verbs.Event, raw *C.struct_rr_event) (verbs.Event, bool) {
	switch e.Kind {
	case verbs.EventAddrResolved:
		err := id.locate()
		if err != nil {
			return failure(verbs.EventAddrError, err), true
		}
		if id.device == nil {
			return failure(verbs.EventAddrError, syscall.ENODEV), true
		}
	case verbs.EventRouteResolved:
		err := cmp.Or(id.locate(), id.checkPartition())
		if err != nil {
			return failure(verbs.EventRouteError, err), true
		}
		id.stage = routed
	case verbs.EventConnectResponse:
		id.confirm(e, raw)
		return e, false
	case verbs.EventEstablished:
		if id.service == verbs.Datagram {
			e.Peer = id.device.peerOf(raw, id.path.Remote.Addr())
		} else if id.stage == connecting {
			id.settleDepths(&e, raw)
		}
	case verbs.EventRejected:
		err := parseMTURefusal(e.PrivateData, id.path.MTU)
		if err != nil {
			return failure(verbs.EventConnectError, err), true
		}
	case verbs.EventUnreachable:
		if id.service == verbs.Datagram && e.Status == sidrUnsupported {
			e.Kind, e.Status = verbs.EventRejected, verbs.RejectNoListener
		} else if id.service == verbs.Datagram && e.Status == sidrRejected {
			e.Kind, e.Status = verbs.EventRejected, verbs.RejectByPeer
		}
	case verbs.EventDeviceRemoval:
		// The sink will close a listener, which must then let go of the device.
		id.forgetSockets(id.device)
	case verbs.EventMulticastJoin, verbs.EventMulticastError:
		id.groupEvent(e, raw)
		return e, false
	default:
	}
	return e, true
}

// settleDepths takes the Read depths from the answer to our dial.
func (id *cmID) settleDepths(e *verbs.Event, raw *C.struct_rr_event) {
	initiator, responder := int(raw.initiator_depth), int(raw.responder_resources)
	switch id.device.vendor {
	case vendorSIW:
		// siw gives them from our view on a request, but from the peer's here.
		initiator, responder = responder, initiator
	case vendorERDMA:
		// It does not negotiate them, and leaves both at zero.
		initiator, responder = id.initiatorDepth, id.responderResources
	}
	e.InitiatorDepth = min(initiator, id.initiatorDepth)
	e.ResponderResources = min(responder, id.device.info.Limits.ResponderResources)
	id.qp.readDepth = e.InitiatorDepth
}

// confirm ends the dialler's handshake on InfiniBand and RoCE.
func (id *cmID) confirm(e verbs.Event, raw *C.struct_rr_event) {
	id.settleDepths(&e, raw)
	e.Kind = verbs.EventEstablished
	id.offload(verbs.LaneDial, func() {
		err := errClosed
		if !id.closed.Load() {
			err = id.qp.connect(e.InitiatorDepth, e.ResponderResources)
		}
		if err == nil {
			result, errno := C.rdma_establish(id.c)
			err = failed("confirm the connection", check(result, errno))
		}
		if err != nil {
			C.rdma_reject(id.c, nil, 0)
			e = failure(verbs.EventConnectError, err)
		}
	}, func() { id.deliver(e) })
}

// deliver notes what the event says of the connection, and hands it on.
func (id *cmID) deliver(e verbs.Event) {
	if id.closed.Load() {
		return
	}
	q := id.qp
	if q != nil && id.service == verbs.Reliable {
		switch e.Kind {
		case verbs.EventEstablished:
			id.stage, q.ready = established, true
		case verbs.EventRejected, verbs.EventConnectError:
			id.stage = ended
			q.failSoon()
		case verbs.EventUnreachable:
			if id.stage != established {
				id.stage = ended
			}
		case verbs.EventDisconnected:
			id.stage = ended
			// Elsewhere the QP works on until Disconnect answers.
			if id.device.iwarp() {
				q.noteFailure()
			}
		default:
		}
	}
	e.ID = id
	id.stack.sink.CMEvent(e)
}
