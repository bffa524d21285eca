package verbs

import (
	"fmt"
	"net/netip"
)

// Pairer is a [Stack] whose QPs can be connected without its connection manager, by two
// ends that exchange their addresses in another way. That is called pairing.
type Pairer interface {
	// PortAddresses lists the addresses of the active InfiniBand and RoCE ports. Those
	// of one port are adjacent, and its best comes first.
	PortAddresses() []PortAddress
	// NewPairedID creates an ID on one of them.
	NewPairedID(local PortAddress) (PairedID, error)
}

// AddressKind is the network that a [PortAddress] belongs to. Only addresses of one kind
// reach each other.
type AddressKind uint8

// The kinds.
const (
	AddressInfiniBand AddressKind = iota + 1
	AddressRoCEv1
	AddressRoCEv2
)

// PortAddress is one way to reach a port.
type PortAddress struct {
	// Device is empty in a peer's address, whose Port then counts the peer's usable ports.
	Device string
	Port   int
	Kind   AddressKind
	// GID is IPv4 if it maps such an address.
	GID netip.Addr
	// LID is set on InfiniBand. NeedsGID means that it alone does not name the port.
	LID      uint16
	NeedsGID bool
	// MTU is in bytes, and Speed in Gbit/s.
	MTU, Speed int
}

func (a PortAddress) String() string {
	switch a.Kind {
	case AddressInfiniBand:
		return fmt.Sprintf("LID %d", a.LID)
	case AddressRoCEv1:
		return fmt.Sprintf("RoCE v1 GID %v", a.GID)
	default:
		return fmt.Sprintf("GID %v", a.GID)
	}
}

// Pairing is the path of a connection that was paired.
type Pairing struct {
	Local, Remote PortAddress
	// Pairs counts the pairs of a port at each end that might reach each other, and Pair
	// is the connection's among them, counted from 1.
	Pair, Pairs int
}

func (p Pairing) String() string {
	return fmt.Sprintf("%v on %s port %d to %v", p.Local, p.Local.Device, p.Local.Port, p.Remote)
}

// PairedID holds one reliable QP on one port. It raises no events, and its other methods
// are those of [ID].
type PairedID interface {
	Path() Path
	CreateQP(pd PD, cfg QPConfig, result func(QP, error))
	// ConnectQP makes the QP ready, and sends nothing on it. On RoCE it takes as long as
	// the kernel looks for the neighbour.
	ConnectQP(params PairedParams, done func(error))
	Close(done func())
}

// PairedParams is what a connection manager would have settled.
type PairedParams struct {
	Remote   PortAddress
	RemoteQP uint32
	// PSN is the sequence number of our first packet, and RemotePSN that of the peer's.
	PSN, RemotePSN uint32
	MTU            int
	// These are as in [IDOptions] and [ConnParams], but zero is no default.
	TypeOfService, ACKTimeout, RetryCount, RNRRetryCount uint8
	InitiatorDepth, ResponderResources                   int
}
