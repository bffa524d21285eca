package verbs

import "net/netip"

// DatagramHeaderSize is the room for routing data that precedes every received
// datagram in its buffer. A datagram carries at most Path.MTU bytes after it,
// and one that finds no receive is dropped.
const DatagramHeaderSize = 40

// Peer is the way to a datagram endpoint or a multicast group. Values are
// comparable.
type Peer struct {
	// IP is the peer's address, or on InfiniBand its GID or fe80::LID.
	IP netip.Addr
	// QP tells apart the endpoints at one address.
	QP uint32
	// Route is the provider's own encoding of all else that sending needs.
	Route [40]byte
}

// Address is a device's handle on a [Peer].
type Address interface {
	// Close must wait until the sends that name the handle have completed.
	Close() error
}

// DropCounter is implemented by datagram QPs that see what they drop.
type DropCounter interface {
	// Drops counts the datagrams that arrived and were not delivered.
	Drops() uint64
}
