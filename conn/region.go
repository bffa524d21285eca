package conn

import (
	"context"
	"encoding/binary"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Access is a set of rights on registered memory. With none, the memory can only
// be the source of our own sends and Writes, or of a readable window.
type Access uint8

// The rights. On a region, a remote right is open to every peer on the device
// that knows or guesses the key; prefer [Conn.Lend] where the device has windows.
const (
	// LocalWrite lets our own Reads, atomics and receives land in the memory.
	LocalWrite = Access(verbs.LocalWrite)
	// RemoteRead lets a peer Read it.
	RemoteRead = Access(verbs.RemoteRead)
	// RemoteWrite lets a peer Write it. On a region it implies LocalWrite.
	RemoteWrite = Access(verbs.RemoteWrite)
	// RemoteAtomic lets a peer run atomics on it. On a region it implies LocalWrite.
	RemoteAtomic = Access(verbs.RemoteAtomic)
	// RelaxedOrdering is no right, and is for [Register] alone. It lets an adapter put
	// incoming bytes into the region in any order, which is much faster on some machines.
	// A completion, or a message that follows a Write, still shows that they are all
	// there. But do not poll the memory, or overlap two Writes that are in flight.
	RelaxedOrdering = Access(verbs.RelaxedOrdering)

	remoteRights = RemoteRead | RemoteWrite | RemoteAtomic
	writeRights  = RemoteWrite | RemoteAtomic
)

// Region is the application's own memory, made usable by RDMA. It serves any
// connection of any reactor. Its methods may be called from any goroutine.
type Region struct{ region *device.Region }

// Register makes a region of mem, which may be Go memory or a mapping; a
// read-only mapping must have no right to write. Each device pins the memory when
// one of its connections first uses it, or at [Region.Pin], so that is where a
// failure such as verbs.ErrLockedMemory shows. The region must be released.
func Register(mem []byte, access Access) (*Region, error) {
	if len(mem) == 0 {
		return nil, cause.Invalid("cannot register no memory")
	}
	if access&^(LocalWrite|remoteRights|RelaxedOrdering) != 0 {
		return nil, cause.Invalid("unknown access rights %#x", uint8(access))
	}
	if access&writeRights != 0 {
		access |= LocalWrite
	}
	return &Region{device.NewRegion(mem[:len(mem):len(mem)], verbs.Access(access))}, nil
}

// Bytes returns the region's memory.
func (r *Region) Bytes() []byte { return r.region.Bytes() }

// All returns the whole region as a slice.
func (r *Region) All() Slice { return r.Slice(0, len(r.Bytes())) }

// Slice names length bytes from offset. A range outside the region is reported by
// the operation that uses it.
func (r *Region) Slice(offset, length int) Slice { return Slice{r.region, offset, length} }

// Close refuses new uses of the region, revokes its windows, and deregisters it
// once the operations in flight have finished. It does not wait.
func (r *Region) Close() error {
	r.region.Release()
	return nil
}

// Done is closed when no device has the memory any more, and unmapping is safe.
func (r *Region) Done() <-chan struct{} { return r.region.Done() }

// Release is Close, and then waits for Done.
func (r *Region) Release(ctx context.Context) error {
	r.region.Release()
	select {
	case <-r.Done():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Slice is a range of a [Region].
type Slice struct {
	region         *device.Region
	offset, length int
}

// Len returns the slice's length.
func (s Slice) Len() int { return s.length }

// Bytes returns the slice's memory. It panics if the range is outside the region.
func (s Slice) Bytes() []byte { return s.region.Bytes()[s.offset : s.offset+s.length] }

// isPart reports whether the slice is valid, and neither empty nor its whole region.
func (s Slice) isPart() bool {
	if s.region == nil {
		return false
	}
	size := len(s.region.Bytes())
	return s.offset >= 0 && s.length > 0 && s.length < size && s.offset <= size-s.length
}

func appendSlices(to []endpoint.Slice, slices []Slice) []endpoint.Slice {
	for _, s := range slices {
		to = append(to, endpoint.Slice{Region: s.region, Offset: s.offset, Length: s.length})
	}
	return to
}

// DescriptorSize is the length of an encoded [Descriptor].
const DescriptorSize = 20

// Descriptor names memory to the peer of one connection. It can go in a message.
type Descriptor struct {
	Addr   uint64
	Length uint64
	Key    uint32
}

// AppendBinary appends the address, length and key, big-endian. It never fails.
func (d Descriptor) AppendBinary(b []byte) ([]byte, error) {
	b = binary.BigEndian.AppendUint64(b, d.Addr)
	b = binary.BigEndian.AppendUint64(b, d.Length)
	return binary.BigEndian.AppendUint32(b, d.Key), nil
}

// MarshalBinary is AppendBinary to a new slice.
func (d Descriptor) MarshalBinary() ([]byte, error) { return d.AppendBinary(nil) }

// UnmarshalBinary reads exactly DescriptorSize bytes.
func (d *Descriptor) UnmarshalBinary(b []byte) error {
	if len(b) != DescriptorSize {
		return cause.Invalid("a descriptor has %d bytes, not %d", DescriptorSize, len(b))
	}
	*d = Descriptor{binary.BigEndian.Uint64(b), binary.BigEndian.Uint64(b[8:]), binary.BigEndian.Uint32(b[16:])}
	return nil
}

// Sub names length bytes of the slice, from offset. It panics if they are outside it.
func (s Slice) Sub(offset, length int) Slice {
	if offset < 0 || length < 0 || length > s.length-offset {
		panic("conn: Sub is outside its slice")
	}
	return Slice{s.region, s.offset + offset, length}
}

// Hold checks that the slice is within a region that is open and has the given rights.
// The region's Done then waits for release, so Bytes is safe to use until that is called.
func (s Slice) Hold(need Access) (release func(), err error) {
	err = endpoint.Slice{Region: s.region, Offset: s.offset, Length: s.length}.Check(verbs.Access(need))
	if err != nil {
		return nil, err
	}
	if !s.region.Acquire() {
		return nil, cause.ErrReleased
	}
	return sync.OnceFunc(s.region.Drop), nil
}
