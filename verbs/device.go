package verbs

import "net/netip"

// Device is an RDMA device as one stack sees it. Values are comparable, and a
// device that was removed and added again is a new value.
type Device interface {
	// Info describes the device. Its ports may be as old as the value.
	Info() DeviceInfo
	// AllocPD creates a protection domain. While one is open, the device's
	// removal raises DeviceRemoved, whether or not an ID is bound to it.
	AllocPD(result func(PD, error))
	// CreateCQ creates an unarmed completion queue.
	CreateCQ(cfg CQConfig, result func(CQ, error))
}

// DeviceInfo describes a device.
type DeviceInfo struct {
	Name         string
	Transport    Transport
	Ports        []PortInfo
	Limits       Limits
	Capabilities Capabilities
	// Unusable says why the device cannot carry reliable connections, and is empty
	// if it can.
	Unusable string
}

// Transport is the protocol that a device speaks.
type Transport string

// The transports. Devices talk only to others of their own transport. An
// unusable device may have none of these.
const (
	InfiniBand Transport = "InfiniBand"
	RoCE       Transport = "RoCE"
	IWARP      Transport = "iWARP"
)

// PortInfo describes one port of a device.
type PortInfo struct {
	// Number counts from 1.
	Number int
	Active bool
	// Excluded means that the provider's settings leave the port out. It then has no Addrs.
	Excluded bool
	// MTU is the largest payload of one packet, in bytes.
	MTU int
	// Interface names the port's network interface, if it has just one.
	Interface string
	Addrs     []netip.Addr
}

// Limits are the largest sizes that a device accepts.
type Limits struct {
	QPs, QueueDepth, CQDepth, SRQDepth int
	// Segments per request: for sends and receives, and for Reads.
	Segments, ReadSegments int
	// Reads and atomics in flight on one QP, in each direction.
	InitiatorDepth, ResponderResources int
	// MessageSize is the most bytes that one request moves.
	MessageSize       int
	CompletionVectors int
	// Bytes of private data on a reliable ID.
	ConnectData, AcceptData, RejectData int
	// WindowSize is the most bytes that one memory window can cover. Zero means
	// that there is no limit.
	WindowSize int
}

// Capabilities says what a device can do beyond Send, receive, Read and Write.
type Capabilities struct {
	SRQ bool
	// Windows means type 2 memory windows, which serve one QP alone.
	Windows bool
	// SendInvalidate means that OpSendInvalidate works, in both directions.
	SendInvalidate bool
	Immediate      bool
	Atomics        bool
	// SolicitedArming means that a CQ can be armed with ArmSolicited.
	SolicitedArming bool
	CQModeration    bool
	Datagrams       bool
	Multicast       bool
	// RNRRetry means that a Send which finds no receive is retried. Elsewhere
	// it ends the connection.
	RNRRetry bool
	// LastWQE means that a failed QP on an SRQ is expected to raise QPLastWQE.
	LastWQE bool
	// PolledProgress means that completions appear without the loop serving any
	// descriptor, so that polling a CQ over and over is worthwhile.
	PolledProgress bool
	// ReadNeedsRemoteWrite means that the memory in which a Read lands must be
	// registered with RemoteWrite, as on iWARP adapters.
	ReadNeedsRemoteWrite bool
	// PinnedQueues means that the memory of CQs, SRQs and QPs counts against the
	// locked-memory limit, as on adapters. Connections then get shorter queues.
	PinnedQueues bool
	// InProcess means that the device is part of this process, so it cannot be reset
	// or removed while that lives.
	InProcess bool
	// DiallerSendsFirst means that a dial can fail if the accepting side sends before
	// the dialler has, as on the kernel's iWARP devices.
	DiallerSendsFirst bool
	// UncheckedWindowBounds means that a window's key reaches all of its region, as on
	// Soft-RoCE. A range that is lent is then registered on its own.
	UncheckedWindowBounds bool
	// FailsEmptyReads means that the device can end a connection when the peer reads no
	// bytes, as siw does while it sends. Its peers are taken to do the same.
	FailsEmptyReads bool
	// ReceiveLimits means that reliable QPs implement [ReceiveLimiter]. A device that has
	// neither this nor RNRRetry gives each connection a receive queue of its own.
	ReceiveLimits bool
}
