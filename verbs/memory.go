package verbs

// PD is a protection domain: keys work only on the QPs of their own PD.
type PD interface {
	// Register lends mem to the device, and keeps it pinned if it is Go memory.
	// Passing the locked-memory limit gives an error that wraps ErrLockedMemory,
	// and memory that cannot be had with that access may give syscall.EFAULT.
	Register(mem []byte, access Access, done func(MR, error))
	// AllocWindow creates an unbound type 2 memory window.
	AllocWindow(result func(Window, error))
	// CreateSRQ creates a shared receive queue, clamped to the device's limits.
	CreateSRQ(cfg SRQConfig, result func(SRQ, error))
	// CreateAddress makes a handle for sending datagrams to a peer or a group.
	// On RoCE that takes as long as the kernel looks for the neighbour.
	CreateAddress(peer Peer, result func(Address, error))
	// Sender tells who sent a datagram, from its completion, the
	// DatagramHeaderSize bytes at the start of its buffer and the local port.
	Sender(c Completion, header []byte, port int) (Peer, error)
	// Close fails while anything made from the PD is open.
	Close(result func(error))
}

// Access is a set of rights on memory. Local reading is always allowed.
type Access uint8

// The rights. RemoteWrite and RemoteAtomic on a region need LocalWrite, and
// RemoteAtomic and BindWindows the matching capability.
const (
	LocalWrite Access = 1 << iota
	RemoteRead
	RemoteWrite
	RemoteAtomic
	// BindWindows lets windows be bound to the region. Linux pins such a region
	// for writing, so it refuses this right on a read-only mapping.
	BindWindows
	// RelaxedOrdering is no right, but a hint that any device may ignore: it may put
	// incoming bytes into a region in any order, until a completion reports them.
	RelaxedOrdering
)

// MR is a registered memory region.
type MR interface {
	// LocalKey goes in a Segment.
	LocalKey() uint32
	// RemoteKey lets any peer of the PD use the region's remote rights.
	RemoteKey() uint32
	// Addr is the address by which peers name the region's first byte.
	Addr() uint64
	// Close must wait until no window is bound to the region; some devices fail
	// it otherwise. After success the device never touches the memory again, even
	// for a peer's request that was under way.
	Close(done func(error))
}

// Window is a type 2 memory window, bound with OpBind. It must be invalidated
// before it is bound again.
type Window interface {
	// Key is the key that the window was created with. Each bind keeps its upper
	// 24 bits and picks a new tag for the lowest 8.
	Key() uint32
	// Close revokes the window at once, bound or not. It must not be named by a
	// request that can still run.
	Close(result func(error))
}

// Binding is what OpBind lends. Peers name its bytes by the region's addresses.
type Binding struct {
	Window Window
	Region MR
	// Offset counts from the start of the region.
	Offset, Length int
	// Access holds remote rights; writing needs LocalWrite on the region.
	Access Access
}

// Segment is a run of bytes inside the region that Key names. Inline sends need
// no key.
type Segment struct {
	Bytes []byte
	Key   uint32
}
