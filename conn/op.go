package conn

import (
	"context"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
)

// OpKind is what an [Op] does.
type OpKind uint8

// The kinds.
const (
	// OpSend sends Header and then Local as one message.
	OpSend OpKind = iota + 1
	// OpRead fills Local from the peer's memory.
	OpRead
	// OpWrite puts Local in the peer's memory. The peer is not told, but a later
	// message arrives after the bytes.
	OpWrite
	// OpFetchAdd adds Operand to the peer's aligned 8 bytes. Local, of 8 bytes,
	// gets the old value in this machine's byte order.
	OpFetchAdd
	// OpCompareSwap is like OpFetchAdd, but stores Operand if it finds Compare.
	OpCompareSwap
	// OpFlush is done when everything before it is.
	OpFlush
)

// Op is an operation on registered memory. Operations and messages start in the
// order in which they were given. On a managed connection, whatever could change the
// peer's memory also waits for earlier Reads to finish. What the device lacks, as Info
// tells, is refused with an error that wraps errors.ErrUnsupported.
type Op struct {
	Kind OpKind
	// Header is copied. On a raw connection it cannot be mixed with Local.
	Header []byte
	// Local is not copied: it belongs to the device until Done is called.
	Local []Slice
	// Remote is the peer's memory, of which the operation uses the part at Offset.
	Remote Descriptor
	Offset uint64

	Operand, Compare uint64
	// With HasImmediate, on a raw connection, an OpSend or OpWrite hands Immediate
	// to the peer's OnMessage.
	Immediate    uint32
	HasImmediate bool
	// Invalidate makes an OpSend revoke the peer's window that Remote describes.
	Invalidate bool
	// Fence holds the operation until earlier Reads and atomics have finished.
	Fence bool
	// PassReads lets it start once they are posted, on a managed connection too. It suits
	// a message or Write that has nothing to do with the memory that they read.
	PassReads bool
	// Solicited wakes a peer that waits only for solicited messages.
	Solicited bool

	// Done is called once, on the loop, when Local is free again: also on failure,
	// and then before OnClose. Conn.Flush tells when the peer has a Write's bytes.
	// With nil, success is silent and a failure shows in OnClose.
	Done func(error)
}

// Post queues operations as one batch, and never waits. It takes all of them or,
// with an error, none; like Send it can return ErrBacklogFull. If the peer refuses
// an access, the connection ends with an error that matches verbs.ErrAccess.
func (c *Conn) Post(ops ...Op) error { return c.post(ops, nil) }

func (c *Conn) post(ops []Op, claim *endpoint.Claim) error {
	for i := range ops {
		kind := ops[i].Kind
		if kind < OpSend || kind > OpFlush {
			return cause.Invalid("unknown Kind %d", kind)
		}
	}
	var few [4]endpoint.Request
	requests := few[:0]
	for i := range ops {
		// Field by field, so that the caller's slices stay on its stack.
		given, o := &ops[i], endpoint.NewOp(endpoint.Kind(ops[i].Kind))
		o.Local, o.Remote, o.Offset = appendSlices(o.Local, given.Local), endpoint.Descriptor(given.Remote), given.Offset
		o.Operand, o.Compare, o.Immediate, o.HasImmediate = given.Operand, given.Compare, given.Immediate, given.HasImmediate
		o.Invalidate, o.Fence, o.Solicited, o.Done, o.Claim = given.Invalidate, given.Fence, given.Solicited, given.Done, claim
		o.PassReads = given.PassReads
		requests = append(requests, endpoint.Request{Op: o, Header: given.Header})
	}
	return c.backlog.Post(requests...)
}

// Do runs one operation and waits for it; its Done is ignored. If ctx ends before
// the operation has started, it never does. If it has, Do returns an
// *InFlightError.
func (c *Conn) Do(ctx context.Context, o Op) error {
	return c.await(ctx, func(claim *endpoint.Claim, done func(error)) error {
		o.Done = done
		return c.post([]Op{o}, claim)
	})
}

// Read is Do of an OpRead.
func (c *Conn) Read(ctx context.Context, from Descriptor, offset uint64, into ...Slice) error {
	return c.Do(ctx, Op{Kind: OpRead, Local: into, Remote: from, Offset: offset})
}

// Write is Do of an OpWrite. Nil means that the bytes are in the peer's memory.
func (c *Conn) Write(ctx context.Context, to Descriptor, offset uint64, from ...Slice) error {
	return c.Do(ctx, Op{Kind: OpWrite, Local: from, Remote: to, Offset: offset})
}

// Flush is Do of an OpFlush. Nil means that every earlier Write is in the peer's memory,
// and that every earlier message has left the backlog. Close confirms their delivery.
func (c *Conn) Flush(ctx context.Context) error { return c.Do(ctx, Op{Kind: OpFlush}) }
