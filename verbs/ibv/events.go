//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"bytes"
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

func (s *stack) fetchEvents() {
	raw := new(C.struct_rr_event)
	for range eventsPerTurn {
		result, errno := C.rr_next_event(s.channel, raw)
		if err := check(result, errno); err != nil {
			if !transient(err) {
				// The patrol tries again, so that a lasting failure cannot spin the loop.
				s.host.Logger().Error("cannot read connection-manager events "+
					"(a process must not change its credentials while it uses RDMA)", "error", err)
				_ = s.watch.Want(0)
			}
			return
		}
		s.dispatch(raw)
	}
}

func (s *stack) dispatch(raw *C.struct_rr_event) {
	e := verbs.Event{Kind: verbs.EventKind(raw.kind), Status: int(raw.status)}
	if e.Status == -1 && raw.error != 0 && raw.error != C.EAGAIN {
		// The library itself failed.
		e.Status = -int(raw.error)
	}
	if raw.data_length > 0 {
		e.PrivateData = bytes.Clone(unsafe.Slice((*byte)(&raw.data[0]), raw.data_length))
	}
	if e.Kind == verbs.EventConnectRequest {
		listener := s.ids[raw.listener]
		if id := s.admit(raw.id, listener); id != nil {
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
	if e, ok := id.interpret(e, raw); ok {
		id.deliver(e)
	}
	if e.Kind == verbs.EventDeviceRemoval && id.device != nil {
		id.device.remove()
	}
}

// interpret does what the event asks of the provider, and reports whether the
// sink is to hear of it.
func (id *cmID) interpret(e verbs.Event, raw *C.struct_rr_event) (verbs.Event, bool) {
	switch e.Kind {
	case verbs.EventAddrResolved:
		if err := id.locate(); err != nil {
			return failure(verbs.EventAddrError, err), true
		}
		if id.device == nil {
			return failure(verbs.EventAddrError, syscall.ENODEV), true
		}
	case verbs.EventRouteResolved:
		if err := id.locate(); err != nil {
			return failure(verbs.EventRouteError, err), true
		}
		id.stage = routed
	case verbs.EventConnectResponse:
		return id.confirm(e, raw), true
	case verbs.EventEstablished:
		if id.service == verbs.Datagram {
			e.Peer = id.device.peerOf(raw, id.path.Remote.Addr())
		} else if id.stage == connecting {
			id.settleDepths(&e, raw)
		}
	case verbs.EventUnreachable:
		if id.service == verbs.Datagram && e.Status == sidrUnsupported {
			e.Kind, e.Status = verbs.EventRejected, verbs.RejectNoListener
		} else if id.service == verbs.Datagram && e.Status == sidrRejected {
			e.Kind, e.Status = verbs.EventRejected, verbs.RejectByPeer
		}
	case verbs.EventMulticastJoin, verbs.EventMulticastError:
		return id.groupEvent(e, raw)
	default:
	}
	return e, true
}

// settleDepths takes the Read depths from the answer to our dial.
func (id *cmID) settleDepths(e *verbs.Event, raw *C.struct_rr_event) {
	initiator, responder := int(raw.initiator_depth), int(raw.responder_resources)
	if id.device.siw {
		// siw gives them from our view on a request, but from the peer's here.
		initiator, responder = responder, initiator
	}
	e.InitiatorDepth = min(initiator, id.initiatorDepth)
	e.ResponderResources = min(responder, id.device.info.Limits.ResponderResources)
	id.qp.readDepth = e.InitiatorDepth
}

// confirm ends the dialler's handshake on InfiniBand and RoCE.
func (id *cmID) confirm(e verbs.Event, raw *C.struct_rr_event) verbs.Event {
	id.settleDepths(&e, raw)
	err := id.qp.connect(e.InitiatorDepth, e.ResponderResources)
	if err == nil {
		result, errno := C.rdma_establish(id.c)
		err = failed("confirm the connection", check(result, errno))
	}
	if err != nil {
		C.rdma_reject(id.c, nil, 0)
		return failure(verbs.EventConnectError, err)
	}
	e.Kind = verbs.EventEstablished
	return e
}

// deliver notes what the event says of the connection, and hands it on.
func (id *cmID) deliver(e verbs.Event) {
	if q := id.qp; q != nil && id.service == verbs.Reliable {
		switch e.Kind {
		case verbs.EventEstablished:
			id.stage, q.ready = established, true
		case verbs.EventRejected, verbs.EventConnectError:
			id.stage = ended
			_ = q.Fail()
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
