package conn

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
)

// opCharge is what an operation counts for in the backlog, beside its message.
const opCharge = 256

// op is an operation on its way through a link. Its Header is in copied.
type op struct {
	Op
	copied *bulk.Buffer
	// size is that of all its bytes, and charge its share of the backlog.
	size, charge int
	wait         *wait
	window       *Window
	describe     func(Descriptor)

	// The cursor: sent bytes are posted, which is up to skip bytes into Local[next].
	sent, next, skip int
	// split means that it is settled how the op goes: in fragments, or for a
	// flush, when the request tagged barrier has completed.
	started, split bool
	barrier        uint32
	// refs counts the backlog, the requests and the windows that still need it.
	refs    int
	failure error
	lent    []*aperture
}

var opPool = sync.Pool{New: func() any { return new(op) }}

// wait is the waiting form's hold on an op.
type wait struct {
	// claimed goes to whichever comes first, the start or the cancellation.
	claimed atomic.Bool
	done    chan struct{}
	err     error
}

func (w *wait) finish(err error) {
	w.err = err
	close(w.done)
}

func (c *Conn) await(ctx context.Context, w *wait, post func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := c.whenRoom(ctx, post); err != nil {
		return err
	}
	err := c.home.loop.Await(ctx, w.done)
	if err == nil {
		return w.err
	}
	if w.claimed.Swap(true) {
		return &InFlightError{Err: err, Done: w.done}
	}
	c.home.loop.Post(func() { c.withdraw(w) })
	return err
}

// withdraw lets go of a cancelled op's memory, however long the backlog waits.
func (c *Conn) withdraw(w *wait) {
	var found *op
	c.mu.Lock()
	for i := range c.items.Len() {
		if o := c.items.At(i).op; o != nil && o.wait == w {
			found = o
		}
	}
	c.mu.Unlock()
	if found != nil {
		found.dropSlices()
	}
	if c.link != nil {
		c.link.work.Schedule()
	}
}

func (o *op) dropSlices() {
	for _, s := range o.Local {
		s.region.Drop()
	}
	clear(o.Local)
	o.Local = o.Local[:0]
}

func (c *Conn) post(ops []Op, w *wait) error {
	var few [4]*op
	prepared := few[:0]
	l, err := c.linkFor(ops)
	for i := 0; i < len(ops) && err == nil; i++ {
		var o *op
		if o, err = c.prepare(l, &ops[i]); o != nil {
			o.wait = w
			prepared = append(prepared, o)
		}
	}
	if err == nil {
		err = c.enqueue(l, prepared...)
	}
	if err != nil {
		for _, o := range prepared {
			c.home.recycle(o)
		}
	}
	return err
}

// linkFor refuses early, before anything is copied.
func (c *Conn) linkFor(ops []Op) (*link, error) {
	largest := 0
	for i := range ops {
		if ops[i].Kind == OpSend {
			largest = max(largest, len(ops[i].Header)+totalLength(ops[i].Local))
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.openLink, c.admit(largest)
}

func totalLength(slices []Slice) (total int) {
	for _, s := range slices {
		total += s.length
	}
	return total
}

func (c *Conn) prepare(l *link, given *Op) (*op, error) {
	if err := l.check(given); err != nil {
		return nil, err
	}
	o := opPool.Get().(*op)
	// Field by field, so that the caller's slices stay on its stack.
	o.Kind, o.Remote, o.Offset, o.Operand, o.Compare = given.Kind, given.Remote, given.Offset, given.Operand, given.Compare
	o.Immediate, o.HasImmediate, o.Invalidate = given.Immediate, given.HasImmediate, given.Invalidate
	o.Fence, o.Solicited, o.Done = given.Fence, given.Solicited, given.Done
	o.size, o.charge, o.refs = len(given.Header)+totalLength(given.Local), opCharge, 1
	if given.Kind == OpSend {
		o.charge += o.size
	}
	for _, s := range given.Local {
		if s.length == 0 {
			continue
		}
		if !s.region.Acquire() {
			return o, errReleased
		}
		o.Local = append(o.Local, s)
	}
	if len(given.Header) > 0 {
		o.copied = c.home.buffers.Get(len(given.Header))
		o.Header = o.copied.Bytes
		copy(o.Header, given.Header)
		o.charge += cap(o.Header) - len(o.Header)
	}
	return o, nil
}

func (c *Conn) enqueue(l *link, ops ...*op) error {
	c.mu.Lock()
	err := c.admit(0)
	if err == nil && c.openLink != l {
		err = ErrNotConnected
	}
	if err != nil {
		c.mu.Unlock()
		return err
	}
	for _, o := range ops {
		c.items.Push(item{op: o})
		c.charge(o.charge)
		if o.Kind == OpSend {
			c.stats.MessagesSent++
			c.stats.BytesSent += uint64(o.size)
			c.stats.BytesCopied += uint64(len(o.Header))
		}
	}
	c.unlockWithItems()
	return nil
}

func (h *home) recycle(o *op) {
	o.dropSlices()
	if o.copied != nil {
		h.buffers.Put(o.copied)
	}
	*o = op{Op: Op{Local: o.Local}, lent: o.lent[:0]}
	opPool.Put(o)
}
