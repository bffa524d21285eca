package endpoint

import (
	"sync"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
)

// What an op and each of its slices count for in the backlog. An op may bring two
// items, because it ends a run of small messages.
const (
	opCharge    = int(unsafe.Sizeof(Op{}) + 2*unsafe.Sizeof(item{}))
	sliceCharge = int(unsafe.Sizeof(Slice{}))
)

var opPool = sync.Pool{New: func() any { return new(Op) }}

// NewOp returns an empty op, to be filled in and given to Post.
func NewOp(kind Kind) *Op {
	op := opPool.Get().(*Op)
	op.Kind = kind
	return op
}

// Request is an op with the header that it is to have a copy of.
type Request struct {
	Op     *Op
	Header []byte
}

// Post checks operations and takes all of them or none. Either way the ops are no
// longer the caller's. It may be called from any goroutine.
func (b *Backlog) Post(requests ...Request) error {
	limits, err := b.check(requests)
	acquired := 0
	for ; acquired < len(requests) && err == nil; acquired++ {
		err = b.acquire(requests[acquired])
	}
	if err == nil {
		err = b.enqueue(limits, requests)
	}
	if err == nil {
		b.wake()
		return nil
	}
	for i, r := range requests {
		if i >= acquired {
			clear(r.Op.Local)
			r.Op.Local = r.Op.Local[:0]
		}
		b.recycle(r.Op)
	}
	return b.noteRefusal(err)
}

// requestClose queues a request that the peer end its direction. It follows the messages
// that the peer may have to answer, and needs no room.
func (b *Backlog) requestClose() {
	b.mu.Lock()
	if b.refusal == nil {
		op := NewOp(RequestClose)
		op.backlog = b
		b.closeFrame()
		b.items.Push(item{op: op.Ref()})
	}
	b.mu.Unlock()
	b.wake()
}

// check refuses early, before anything is copied.
func (b *Backlog) check(requests []Request) (*Limits, error) {
	b.mu.Lock()
	limits, refusal, full := b.limits, b.refusal, b.full && !b.mayAnswer()
	b.mu.Unlock()
	if refusal != nil {
		return nil, refusal
	}
	for _, r := range requests {
		r.Op.Size = len(r.Header)
		for _, s := range r.Op.Local {
			r.Op.Size += s.Length
		}
		if r.Op.Kind == Send {
			err := limits.CheckSize(r.Op.Size)
			if err != nil {
				return nil, err
			}
		}
	}
	if full {
		return nil, cause.ErrBacklogFull
	}
	for _, r := range requests {
		err := limits.Check(r.Op, len(r.Header))
		if err != nil {
			return nil, err
		}
	}
	return limits, nil
}

func (b *Backlog) acquire(r Request) error {
	op := r.Op
	err := op.AcquireSlices()
	if err != nil {
		return err
	}
	op.backlog, op.charge = b, opCharge+len(op.Local)*sliceCharge
	if op.Kind == Send {
		op.charge += op.Size
	}
	if len(r.Header) <= shortHeader {
		op.Header = op.short[:copy(op.short[:], r.Header)]
	} else {
		op.Copy = b.shared.buffers.Get(len(r.Header))
		op.Header = op.Copy.Bytes
		copy(op.Header, r.Header)
		op.charge += cap(op.Header) - len(op.Header)
	}
	return nil
}

func (b *Backlog) enqueue(checked *Limits, requests []Request) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.refusal != nil:
		return b.refusal
	case b.limits != checked:
		return cause.ErrNotConnected
	case b.full && !b.takeAnswer():
		return cause.ErrBacklogFull
	}
	b.closeFrame()
	for _, r := range requests {
		op := r.Op
		if op.Claim != nil {
			op.Claim.Op = op
		}
		b.items.Push(item{op: op.Ref()})
		b.charge(op.charge)
		if op.Kind == Send {
			b.totals.Messages++
			b.totals.Bytes += uint64(op.Size)
			b.totals.Uncopied += uint64(op.Size - len(op.Header))
		}
	}
	return nil
}

func (b *Backlog) recycle(op *Op) {
	op.DropSlices()
	if op.Copy != nil {
		b.shared.buffers.Put(op.Copy)
	}
	*op = Op{Local: op.Local}
	opPool.Put(op)
}
