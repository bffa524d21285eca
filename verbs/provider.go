package verbs

import "net/netip"

// Provider is an RDMA implementation. One value may be opened by many loops.
type Provider interface {
	// Name identifies the provider to people. It may be called anywhere.
	Name() string
	// Open starts the provider on one loop. It fails, naming the cause and the
	// remedy, when no device is usable.
	Open(Host, Sink) (Stack, error)
}

// Sink receives a stack's events. It may call any method of the stack.
type Sink interface {
	// CMEvent delivers a connection-manager event. None comes for an ID after
	// its Close or Detach was called.
	CMEvent(Event)
	// DeviceEvent delivers an asynchronous event of a device on which the
	// stack has a PD, or of one of the stack's own queues.
	DeviceEvent(DeviceEvent)
}

// Stack is one loop's use of a provider.
type Stack interface {
	// Devices describes the devices present now, usable or not.
	Devices(result func([]DeviceInfo, error))
	// NewID creates an unbound connection-manager identifier.
	NewID(Service) (ID, error)
	// Adopt takes over a request detached from another stack of the same
	// provider. It consumes the ticket, also when it fails.
	Adopt(Ticket) (ID, error)
	// Close releases the stack, after everything made from it has been closed.
	Close(done func())
}

// Ticket is a connection request on its way between two stacks.
type Ticket interface {
	// Discard refuses the request. It may be called anywhere.
	Discard()
}

// Service is the kind of transport that an ID sets up. Each has its own ports.
type Service uint8

// The services.
const (
	Reliable Service = iota // RC queue pairs
	Datagram                // UD queue pairs
)

// ID is a connection-manager identifier: a listener, one end of a connection
// or a datagram endpoint. Values are comparable.
//
// A method that returns nil has started its step, whose outcome is an [Event].
// Nothing promises that the event comes soon, so callers keep their own
// deadlines and give up with Close.
type ID interface {
	// SetOptions must precede ResolveRoute or Accept.
	SetOptions(IDOptions) error
	// Bind takes a local address; port 0 picks a free one. An unspecified
	// address spans all devices, and the IPv6 one both families. A port in use
	// gives an error that wraps syscall.EADDRINUSE, and an address that no
	// device serves one that wraps syscall.EADDRNOTAVAIL or syscall.ENODEV.
	Bind(netip.AddrPort) error
	// Listen makes a bound ID raise EventConnectRequest. Backlog limits the
	// requests that have arrived, or begun to, and are not yet reported. The first
	// may come before the result.
	//
	// A client that never makes a valid request may raise EventConnectError on
	// the listening ID, which goes on listening. The Cause is a *net.OpError
	// whose Addr is the client's. EventUnreachable with a Cause that wraps
	// syscall.EACCES means that the ID can never take a request again.
	Listen(backlog int, result func(error))
	// ResolveAddr finds the device for dst; src may be the zero Addr. It leads
	// to EventAddrResolved or EventAddrError, after which it may be repeated.
	ResolveAddr(src netip.Addr, dst netip.AddrPort) error
	// ResolveRoute leads to EventRouteResolved or EventRouteError, after which
	// it may be repeated.
	ResolveRoute() error
	// Path describes the ID as far as it is known.
	Path() Path
	// CreateQP gives the ID its queue pair, of the ID's service. Receives may
	// be posted at once. A datagram QP can also send at once.
	CreateQP(pd PD, cfg QPConfig, result func(QP, error))
	// Connect leads to EventEstablished, EventRejected, EventUnreachable or
	// EventConnectError. On a datagram ID, which needs no QP for it, it asks a
	// listening endpoint for its [Peer].
	Connect(ConnParams) error
	// Accept answers a request. A reliable ID then gets EventEstablished, which
	// receive completions can precede, or a failure. A datagram ID gets nothing
	// more and can be closed.
	Accept(ConnParams) error
	// Reject refuses a request. The data reaches the dialler even if Close
	// follows at once.
	Reject(privateData []byte) error
	// Disconnect ends an established connection, or answers EventDisconnected,
	// and flushes the QP. Sends that have completed still reach the peer. The
	// caller's own EventDisconnected may wait for the peer's answer.
	Disconnect() error
	// Detach gives up an unanswered request that has no QP, for [Stack.Adopt].
	// On success the ID is gone and needs no Close.
	Detach() (Ticket, error)
	// Join attaches the QP of a datagram ID to a multicast group. It leads to
	// EventMulticastJoin or EventMulticastError; the error can also come later.
	// Every Join that returned nil is paired with a Leave, or ended by Close.
	Join(group netip.Addr) error
	// Leave detaches from a group. Completions can trail it; events cannot.
	Leave(group netip.Addr) error
	// Close destroys the ID and its QP in any state, leaving its groups and
	// ending its connection. A listener's port is free, and the device has let
	// go of all the QP's buffers, when done runs. Completions not yet polled by
	// then may stay in the CQ or vanish. An unfinished Listen or CreateQP gets an
	// error before that.
	Close(done func())
}

// IDOptions tunes an ID. A transport ignores what has no meaning for it, and
// zero keeps its default.
type IDOptions struct {
	// TypeOfService is the IP TOS or traffic-class byte.
	TypeOfService uint8
	// ACKTimeout is the exponent n of 4.096 µs × 2^n.
	ACKTimeout uint8
	// PortPair is the only pair of ports that pairing may use; see [Pairing].
	PortPair int
}

// Path is where an ID stands in the network.
type Path struct {
	// Device is nil until the ID is resolved, requested or bound to one.
	Device Device
	// Port is the device's port, counted from 1.
	Port int
	// MTU is the largest payload of one packet, in bytes.
	MTU int
	// Local and Remote hold IPv4 addresses unmapped.
	Local, Remote netip.AddrPort
	// Pairing is nil unless the ID was paired. Local and Remote are then its socket's.
	Pairing *Pairing
}

// ConnParams is one side's terms for a connection.
type ConnParams struct {
	// PrivateData travels with the request or answer. More than the device's
	// [Limits] allow gives an error that wraps ErrPrivateDataSize.
	PrivateData []byte
	// InitiatorDepth bounds our Reads and atomics in flight, and
	// ResponderResources the peer's. Both are clamped to the device's limits.
	InitiatorDepth, ResponderResources int
	// RetryCount and RNRRetryCount are 0 to 7; an RNRRetryCount of 7 is endless.
	// Where RNR retry exists, the provider sets a short timer for it.
	RetryCount, RNRRetryCount uint8
	// DatagramQP is the QP number that the answer to a datagram request names.
	DatagramQP uint32
}
