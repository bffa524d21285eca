package backlog

import (
	"sync"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
)

// What an op and each of its slices count for in the backlog. An op may bring two
// items, because it ends a run of small messages.
const (
	opCharge    = int(unsafe.Sizeof(path.Op{}) + 2*unsafe.Sizeof(item{}))
	sliceCharge = int(unsafe.Sizeof(path.Slice{}))
)

var opPool = sync.Pool{New: func() any { return new(path.Op) }}

// NewOp returns an empty op, to be filled in and given to Post.
func NewOp(kind path.Kind) *path.Op {
	op := opPool.Get().(*path.Op)
	op.Kind = kind
	return op
}

// Request is an op with the header that it is to have a copy of.
type Request struct {
	Op     *path.Op
	Header []byte
}

// Post checks operations and takes all of them or none. Either way the ops are no
// longer the caller's. It may be called from any goroutine.
func (q *Queue) Post(requests ...Request) error {
	limits, err := q.check(requests)
	acquired := 0
	for ; acquired < len(requests) && err == nil; acquired++ {
		err = q.acquire(requests[acquired])
	}
	if err == nil {
		err = q.enqueue(limits, requests)
	}
	if err == nil {
		q.Wake()
		return nil
	}
	for i, r := range requests {
		if i >= acquired {
			clear(r.Op.Local)
			r.Op.Local = r.Op.Local[:0]
		}
		q.recycle(r.Op)
	}
	return q.noteRefusal(err)
}

// RequestClose queues a request that the peer end its direction. It follows the messages
// that the peer may have to answer, and needs no room.
func (q *Queue) RequestClose() {
	q.mu.Lock()
	if q.refusal == nil {
		op := NewOp(path.RequestClose)
		op.Owner = q
		q.items.Push(item{op: op.Ref()})
	}
	q.mu.Unlock()
	q.Wake()
}

// check refuses early, before anything is copied.
func (q *Queue) check(requests []Request) (*path.Limits, error) {
	q.mu.Lock()
	limits, refusal, full := q.limits, q.refusal, q.full && !q.mayAnswer()
	q.mu.Unlock()
	if refusal != nil {
		return nil, refusal
	}
	for _, r := range requests {
		r.Op.Size = len(r.Header)
		for _, s := range r.Op.Local {
			r.Op.Size += s.Length
		}
		if r.Op.Kind == path.Send {
			if err := limits.CheckSize(r.Op.Size); err != nil {
				return nil, err
			}
		}
	}
	if full {
		return nil, cause.ErrBacklogFull
	}
	for _, r := range requests {
		if err := limits.Check(r.Op, len(r.Header)); err != nil {
			return nil, err
		}
	}
	return limits, nil
}

func (q *Queue) acquire(r Request) error {
	op := r.Op
	if err := op.AcquireSlices(); err != nil {
		return err
	}
	op.Owner, op.Charge = q, opCharge+len(op.Local)*sliceCharge
	if op.Kind == path.Send {
		op.Charge += op.Size
	}
	if len(r.Header) > 0 {
		op.Copy = q.buffers.Get(len(r.Header))
		op.Header = op.Copy.Bytes
		copy(op.Header, r.Header)
		op.Charge += cap(op.Header) - len(op.Header)
	}
	return nil
}

func (q *Queue) enqueue(checked *path.Limits, requests []Request) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.refusal != nil:
		return q.refusal
	case q.limits != checked:
		return cause.ErrNotConnected
	case q.full && !q.takeAnswer():
		return cause.ErrBacklogFull
	}
	for _, r := range requests {
		op := r.Op
		if op.Claim != nil {
			op.Claim.Op = op
		}
		q.items.Push(item{op: op.Ref()})
		q.charge(op.Charge)
		if op.Kind == path.Send {
			q.totals.Messages++
			q.totals.Bytes += uint64(op.Size)
			q.totals.Copied += uint64(len(op.Header))
		}
	}
	return nil
}

func (q *Queue) recycle(op *path.Op) {
	op.DropSlices()
	if op.Copy != nil {
		q.buffers.Put(op.Copy)
	}
	*op = path.Op{Local: op.Local}
	opPool.Put(op)
}
