package endpoint

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	maxWindows = 1024
	// bindsPerWindow retires a window before the 8-bit tag of its key repeats.
	bindsPerWindow = 255
	tagBits        = 8
	// replaceAfter is the bind at which a window's replacement is made, which takes an
	// adapter's firmware as long as a hundred messages.
	replaceAfter = 64
)

// window is a device's memory window, reused for one loan after another: of the
// application's slice, or of a part of a large message.
type window struct {
	mw    verbs.Window
	key   uint32
	binds int
	// index is its place in all.
	index int

	loan  *Window
	slice Slice
	op    *Op
	// revoking means queued or posted for invalidation, and invalidated that the peer
	// got there first.
	revoking, invalidated bool
	// fetched means that the peer has the message, whatever happens next.
	fetched bool
}

// windows are a queue pair's memory windows.
type windows struct {
	all, spare []*window
	// lent finds the application's loans by their keys.
	lent          map[uint32]*window
	invalidations fifo.Queue[*window]
	// unfetched holds the windows of exposed messages, in order, and exposed counts
	// those that are not yet invalidated.
	unfetched fifo.Queue[*window]
	exposed   int

	// pending counts the calls to the device that are under way, of which allocating
	// make windows. afterPending waits for them all.
	pending, allocating int
	afterPending        func()
	allocErr            error
}

// stockWindows reports whether there are n spare windows, and otherwise makes them.
func (q *QP) stockWindows(n int) (bool, error) {
	for q.allocErr == nil && q.sending && len(q.spare)+q.allocating < n {
		if len(q.all)+q.allocating == maxWindows {
			return false, fmt.Errorf("%w: the connection has %d windows already; revoke some", verbs.ErrQueueFull, maxWindows)
		}
		q.pending, q.allocating = q.pending+1, q.allocating+1
		q.dev.Device().PD().AllocWindow(q.allocated)
	}
	err := q.allocErr
	q.allocErr = nil
	if len(q.spare) >= n {
		return true, nil
	}
	return false, err
}

func (q *QP) allocated(mw verbs.Window, err error) {
	if err != nil {
		q.allocErr = fmt.Errorf("allocate a memory window: %w", err)
	}
	q.addWindow(mw, err)
}

// allocateAhead makes a window that nothing waits for yet, and so reports no failure.
func (q *QP) allocateAhead() {
	if len(q.all)+q.allocating < maxWindows {
		q.pending, q.allocating = q.pending+1, q.allocating+1
		q.dev.Device().PD().AllocWindow(q.addWindow)
	}
}

// addWindow puts a new window beneath the other spares, so that those wear out first.
func (q *QP) addWindow(mw verbs.Window, err error) {
	q.allocating--
	if err == nil {
		w := &window{mw: mw, key: mw.Key(), index: len(q.all)}
		q.all, q.spare = append(q.all, w), slices.Insert(q.spare, 0, w)
	}
	q.events.Writable()
	q.callEnded()
}

func (q *QP) callEnded() {
	q.pending--
	if q.pending == 0 && q.afterPending != nil {
		next := q.afterPending
		q.afterPending = nil
		next()
	}
}

// bind adds the request that opens a spare window on a registered slice.
func (q *QP) bind(s Slice, access verbs.Access, flags verbs.SendFlags) (*window, Descriptor) {
	w := q.spare[len(q.spare)-1]
	q.spare = q.spare[:len(q.spare)-1]
	w.key, w.binds = w.key>>tagBits<<tagBits|uint32(uint8(w.key+1)), w.binds+1
	if w.binds == replaceAfter {
		q.allocateAhead()
	}
	reg := q.dev.Device().Registered(s.Region)
	b := q.batch()
	binding := &b.bindings[b.n]
	*binding = verbs.Binding{Window: w.mw, Region: reg.MR, Offset: s.Offset, Length: s.Length, Access: access}
	request := q.add(verbs.OpBind, flags, 0)
	request.Key, request.Bind = w.key, binding
	return w, Descriptor{Addr: reg.Addr() + uint64(s.Offset), Length: uint64(s.Length), Key: w.key}
}

func (q *QP) postBind(op *Op) bool {
	loan, s := op.Window, op.Local[0]
	if !q.dev.Device().Registered(s.Region).Lendable {
		op.Err = fmt.Errorf("%s cannot put a window on a read-only mapping: %w", q.limits.Device.Name, errors.ErrUnsupported)
		return true
	}
	if !q.limits.Confines(s) {
		op.Err = fmt.Errorf("the connection has moved to %s, where the window would reach the whole region; lend it again", q.limits.Device.Name)
		return true
	}
	stocked, err := q.stockWindows(1)
	op.Err = err
	if !stocked || !q.hasRoom(1) || !op.Start() {
		return err != nil
	}
	// The window outlives the op, and so takes its own hold on the region.
	if !s.Region.Acquire() {
		op.Err = cause.ErrReleased
		return true
	}
	w, descriptor := q.bind(s, loan.Access, 0)
	q.slots.Hold(held{op: op.Ref()})
	w.loan, w.slice = loan, s
	if q.lent == nil {
		q.lent = map[uint32]*window{}
	}
	q.lent[w.key] = w
	loan.Descriptor, loan.Revoke = descriptor, func() { q.revoke(w) }
	s.Region.AddLoan(loan.Loan)
	if loan.Unwanted.Load() {
		q.revoke(w)
	}
	return true
}

var errNotLendable = errors.New("no window can be put on the memory")

// canExpose reports whether expose would succeed now. An error means that the message
// has to be sent in frames.
func (q *QP) canExpose(parts []Slice) (bool, error) {
	if len(parts) > q.dev.Sizes().SendDepth/2 {
		return false, errNotLendable
	}
	ready, err := q.registerAll(parts)
	if !ready {
		return false, err
	}
	for _, part := range parts {
		most := q.limits.Device.Limits.WindowSize
		if !q.dev.Device().Registered(part.Region).Lendable || (most > 0 && part.Length > most) {
			return false, errNotLendable
		}
	}
	if !q.hasRoom(len(parts) + 1) {
		return false, nil
	}
	return q.stockWindows(len(parts))
}

// expose lets the peer read the parts of a message, and appends their keys.
func (q *QP) expose(op *Op, parts []Slice, to []wire.Piece) []wire.Piece {
	for i, part := range parts {
		w, descriptor := q.bind(part, verbs.RemoteRead, fenceOf(op, i == 0))
		w.op = op.Ref()
		q.unfetched.Push(w)
		q.exposed++
		to = append(to, wire.Piece{Addr: descriptor.Addr, Key: descriptor.Key, Length: uint32(part.Length)})
	}
	return to
}

// withdraw ends the oldest expose, whose message the peer has read.
func (q *QP) withdraw() {
	for op := (*q.unfetched.Front()).op; q.unfetched.Len() > 0 && (*q.unfetched.Front()).op == op; {
		w := q.unfetched.Pop()
		w.fetched = true
		q.revoke(w)
	}
}

func (q *QP) revoke(w *window) {
	if !w.revoking {
		w.revoking = true
		q.invalidations.Push(w)
		q.events.Writable()
	}
}

func (q *QP) postInvalidations() {
	if q.invalidations.Len() > 0 {
		q.invalidate()
	}
}

func (q *QP) invalidate() {
	for q.invalidations.Len() > 0 && q.hasRoom(1) {
		w := q.invalidations.Pop()
		if w.invalidated {
			q.unbound(w, nil)
		} else {
			q.add(verbs.OpInvalidate, 0, 0).Key = w.key
			q.slots.Hold(held{window: w})
		}
	}
}

// peerInvalidated ends the loan that a Send with Invalidate named, before its
// message is delivered.
func (q *QP) peerInvalidated(c *verbs.Completion) {
	if c.Flags&verbs.HasInvalidated != 0 {
		q.endLoan(c.Value)
	}
}

func (q *QP) endLoan(key uint32) {
	w := q.lent[key]
	if w != nil {
		w.invalidated = w.revoking
		if !w.invalidated {
			q.unbound(w, nil)
		}
	}
}

// unbound ends a window's loan, and keeps the window for the next if it can.
func (q *QP) unbound(w *window, failure error) {
	was := *w
	*w = window{mw: w.mw, key: w.key, binds: w.binds, index: w.index}
	switch {
	case w.mw == nil:
	case w.binds < bindsPerWindow:
		q.spare = append(q.spare, w)
	default:
		last := len(q.all) - 1
		q.all[w.index], q.all[last].index = q.all[last], w.index
		q.all[last], q.all = nil, q.all[:last]
		q.closeWindow(w)
	}
	if was.loan != nil {
		delete(q.lent, was.key)
		was.slice.Region.RemoveLoan(was.loan.Loan)
		was.slice.Region.Drop()
		was.loan.Revoke = nil
		was.loan.Ended()
	}
	if was.fetched {
		failure = nil
	}
	if was.op != nil {
		q.exposed--
		was.op.Unref(failure)
	}
}

func (q *QP) closeWindow(w *window) {
	mw := w.mw
	w.mw = nil
	q.pending++
	q.dev.Device().CloseWindow(mw, q.callEnded)
}

func (q *QP) closeWindows(done func()) {
	if q.pending > 0 {
		q.afterPending = func() { q.closeWindows(done) }
		return
	}
	q.pending, q.afterPending = 1, done
	for _, w := range q.all {
		q.closeWindow(w)
	}
	q.callEnded()
}

func (q *QP) endWindows(failure error) {
	// Messages end in the order in which they were sent.
	for _, queue := range [...]*fifo.Queue[*window]{&q.invalidations, &q.unfetched} {
		for queue.Len() > 0 {
			q.unbound(queue.Pop(), failure)
		}
	}
	for _, w := range q.all {
		q.unbound(w, failure)
	}
	q.windows = windows{}
}
