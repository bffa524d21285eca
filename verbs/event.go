package verbs

import (
	"net/netip"
	"strconv"
)

// EventKind is a connection-manager event, numbered as in enum
// rdma_cm_event_type. Receivers ignore kinds that they do not know.
type EventKind uint8

// The kinds.
const (
	EventAddrResolved EventKind = iota
	EventAddrError
	EventRouteResolved
	EventRouteError
	EventConnectRequest
	EventConnectResponse
	EventConnectError
	EventUnreachable
	EventRejected
	EventEstablished
	EventDisconnected
	EventDeviceRemoval
	EventMulticastJoin
	EventMulticastError
	EventAddrChange
	EventTimewaitExit
)

var eventNames = [...]string{
	"ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR", "CONNECT_REQUEST",
	"CONNECT_RESPONSE", "CONNECT_ERROR", "UNREACHABLE", "REJECTED", "ESTABLISHED", "DISCONNECTED",
	"DEVICE_REMOVAL", "MULTICAST_JOIN", "MULTICAST_ERROR", "ADDR_CHANGE", "TIMEWAIT_EXIT",
}

func (k EventKind) String() string { return nameOf(eventNames[:], int(k), "CM event ") }

// Event is a connection-manager event.
type Event struct {
	Kind EventKind
	// ID is the event's subject. For a request it is new, and the receiver must
	// close it.
	ID ID
	// Listener is the ID that a request came to.
	Listener ID
	// Status is zero, a negative Linux errno or a positive InfiniBand reason. A
	// dial that finds no listener is rejected with RejectNoListener or
	// -ECONNREFUSED, and one that the peer refuses with RejectByPeer or
	// -ECONNRESET.
	Status int
	// Cause, if not nil, tells more than Status: a *TerminateError, for example.
	Cause error
	// PrivateData is the receiver's to keep. It may be padded with zeros.
	PrivateData []byte
	// The Read depths, from our side's view, on a request and on the dialler's
	// EventEstablished.
	InitiatorDepth, ResponderResources int
	// Peer is set on a datagram ID's EventEstablished and on EventMulticastJoin.
	Peer Peer
	// Group is set on multicast events.
	Group netip.Addr
}

// Err describes the event as a failure.
func (e Event) Err() *CMError {
	return &CMError{Event: e.Kind, Status: e.Status, Cause: e.Cause}
}

// DeviceEventKind is an asynchronous event of a device or of one of its queues.
type DeviceEventKind uint8

// The kinds. After DeviceRemoved or DeviceFatal no completion may ever come,
// and everything on the device must be closed.
const (
	DeviceRemoved DeviceEventKind = iota
	DeviceFatal
	PortDown
	PortUp
	// AddressChanged means that a port gained or lost an address.
	AddressChanged
	CQError
	SRQError
	SRQLimit
	QPFatal
	QPAccessError
	QPRequestError
	// QPLastWQE means that a failed QP will take no more from its SRQ.
	QPLastWQE
)

var deviceEventNames = [...]string{
	"device removed", "fatal device error", "port down", "port up", "address changed", "CQ error",
	"SRQ error", "SRQ limit", "fatal QP error", "QP access error", "QP request error", "last WQE reached",
}

func (k DeviceEventKind) String() string {
	return nameOf(deviceEventNames[:], int(k), "device event ")
}

// DeviceEvent is an asynchronous event. Besides Device, only the field that its
// kind concerns is set.
type DeviceEvent struct {
	Kind   DeviceEventKind
	Device Device
	Port   int
	CQ     CQ
	SRQ    SRQ
	QP     QP
}

func nameOf(names []string, i int, unknown string) string {
	if i < len(names) {
		return names[i]
	}
	return unknown + strconv.Itoa(i)
}
