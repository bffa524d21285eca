package endpoint

import (
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Kind is what an operation does. Up to Flush, the values are those of conn.OpKind.
type Kind uint8

// The kinds.
const (
	Send Kind = iota + 1
	Read
	Write
	FetchAdd
	CompareSwap
	Flush
	// Lend binds a memory window, and Describe looks up a region's key.
	Lend
	Describe
	// RequestClose asks the peer to end its direction.
	RequestClose
)

// Slice is a range of a region.
type Slice struct {
	Region         *device.Region
	Offset, Length int
}

// Bytes returns the slice's memory.
func (s Slice) Bytes() []byte { return s.Region.Bytes()[s.Offset : s.Offset+s.Length] }

// Check tests the range, and that the region has the rights needed.
func (s Slice) Check(need verbs.Access) error {
	switch {
	case s.Region == nil:
		return cause.Invalid("a Slice must come from a Region")
	case s.Offset < 0 || s.Length < 0 || s.Length > len(s.Region.Bytes())-s.Offset:
		return cause.Invalid("%d bytes at offset %d are outside a region of %d", s.Length, s.Offset, len(s.Region.Bytes()))
	case need&^s.Region.Access()&verbs.LocalWrite != 0:
		return cause.Invalid("the memory is written to, so register it with LocalWrite")
	case need&^s.Region.Access() != 0:
		return cause.Invalid("on this device the memory that a Read fills must be registered with RemoteWrite")
	}
	return nil
}

// Descriptor names memory to a peer.
type Descriptor struct {
	Addr   uint64
	Length uint64
	Key    uint32
}

// Op is an operation on its way out. The exported fields of conn.Op mean the same.
type Op struct {
	Kind Kind
	// Header is the bytes of Copy, or lies in short if that is nil.
	Header []byte
	Copy   *bulk.Buffer
	Local  []Slice
	// Size counts Header and Local.
	Size                     int
	Remote                   Descriptor
	Offset                   uint64
	Immediate                uint32
	Operand, Compare         uint64
	HasImmediate, Invalidate bool
	Fence, Solicited         bool
	PassReads                bool
	Done                     func(error)
	// Window is what a Lend binds, and Result where a Describe answers.
	Window *Window
	Result *Descriptor
	// Claim is set if the caller may give up waiting.
	Claim *Claim

	// backlog gets the op back when nothing refers to it, and counts it as charge bytes.
	backlog *Backlog
	charge  int
	// Err is the op's first failure.
	Err error

	// Started means that part of the op has been handed to the path.
	Started bool
	// Split means that a message could not be lent, and goes in frames.
	Split bool
	// hasBarrier means that a Flush knows which request it waits for.
	hasBarrier bool
	// Posted counts those bytes. They end skip bytes into Local[next].
	Posted     int
	next, skip int
	refs       int

	short [shortHeader]byte
}

// shortHeader is the most that an op holds itself. A buffer has at least 1 KiB, and costs a lock.
const shortHeader = 96

// Claim settles the race between the start of an op and its cancellation.
type Claim struct {
	taken atomic.Bool
	// Op is nil once the op has finished.
	Op *Op
}

// Take reports whether the caller came first. It may be called anywhere.
func (c *Claim) Take() bool { return !c.taken.Swap(true) }

// Cancelled reports whether the caller gave up before the op started.
func (o *Op) Cancelled() bool { return !o.Started && o.Claim != nil && o.Claim.taken.Load() }

// Start reports whether the op may go on. After that it cannot be cancelled.
func (o *Op) Start() bool {
	o.Started = o.Started || o.Claim == nil || o.Claim.Take()
	return o.Started
}

// Ref keeps the op unfinished until one more Unref.
func (o *Op) Ref() *Op {
	o.refs++
	return o
}

// Unref undoes Ref, and records a failure.
func (o *Op) Unref(failure error) {
	if o.Err == nil {
		o.Err = failure
	}
	o.refs--
	if o.refs == 0 {
		o.backlog.finished(o)
	}
}

// TakeHeader returns up to n more bytes of Header, and counts them as posted.
func (o *Op) TakeHeader(n int) []byte {
	start := min(o.Posted, len(o.Header))
	part := o.Header[start:min(start+n, len(o.Header))]
	o.Posted += len(part)
	return part
}

// TakeSlice is TakeHeader for the next of Local, which must exist.
func (o *Op) TakeSlice(n int) Slice {
	s := o.Local[o.next]
	part := Slice{s.Region, s.Offset + o.skip, min(s.Length-o.skip, n)}
	o.Posted += part.Length
	o.skip += part.Length
	if o.skip == s.Length {
		o.next, o.skip = o.next+1, 0
	}
	return part
}

// AcquireSlices keeps the regions of Local from being released, and drops the
// empty slices. After a failure, Local has those that were acquired.
func (o *Op) AcquireSlices() error {
	given := o.Local
	if len(given) == 0 {
		return nil
	}
	o.Local = o.Local[:0]
	defer func() { clear(given[len(o.Local):]) }()
	for _, s := range given {
		if s.Length == 0 {
			continue
		}
		if !s.Region.Acquire() {
			return cause.ErrReleased
		}
		o.Local = append(o.Local, s)
	}
	return nil
}

// DropSlices undoes AcquireSlices.
func (o *Op) DropSlices() {
	for _, s := range o.Local {
		s.Region.Drop()
	}
	clear(o.Local)
	o.Local = o.Local[:0]
}

// Window is the loan of a slice to the peer, as the application's handle and the
// path share it.
type Window struct {
	Access verbs.Access
	// Loan is how the region recalls the window.
	Loan device.Loan
	// Ended is called when a window that was bound is out of the peer's reach.
	Ended func()

	// The path sets these when it binds the window. Revoke is nil once it has ended.
	Descriptor Descriptor
	Revoke     func()
	// Unwanted means that it was revoked before that. It may be set anywhere.
	Unwanted atomic.Bool
}
