//go:build ibverbs && cgo && linux

package ibv

import (
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// sendOrder keeps the promises of PostSend that siw breaks. That driver completes
// a Send ahead of earlier Reads, and loses requests that are posted while its
// QP is failing. A fence would order them, but it also holds back the answers
// to the peer's Reads, so that two fencing peers deadlock.
//
// The device sees the sendOrder's own numbers in place of the requests' IDs.
type sendOrder struct {
	cq       *cq
	tag, qp  uint32
	first    uint32 // the number of the front entry
	entries  fifo.Queue[entry]
	sent     int  // how many entries, from the front, are known to have left
	flushing bool // a failure has been reported
	over     bool // the device will add nothing to the CQ
}

type entry struct {
	verbs.Completion
	signalled, done bool
}

// sendOrders is a CQ's share of the bookkeeping.
type sendOrders struct {
	byTag   map[uint32]*sendOrder
	lastTag uint32
	ready   fifo.Queue[verbs.Completion]
	// over lists those to empty once the CQ has been polled dry.
	over  []*sendOrder
	armed bool
}

func (q *cq) newSendOrder(qp uint32) *sendOrder {
	q.siw.lastTag++
	l := &sendOrder{cq: q, tag: q.siw.lastTag, qp: qp}
	q.siw.byTag[l.tag] = l
	return l
}

// number is the work request ID for the i-th request of the next batch.
func (l *sendOrder) number(i int) uint64 {
	return uint64(l.tag)<<32 | uint64(l.first+uint32(l.entries.Len()+i))
}

func (l *sendOrder) record(batch []verbs.SendRequest) {
	for i := range batch {
		r := &batch[i]
		l.entries.Push(entry{Completion: verbs.Completion{ID: r.ID, Op: r.Op, QP: l.qp}, signalled: r.Flags&verbs.Signalled != 0})
	}
}

func (l *sendOrder) complete(c *verbs.Completion) {
	i := uint32(c.ID) - l.first
	if i >= uint32(l.entries.Len()) {
		return
	}
	e := l.entries.At(int(i))
	e.Status, e.Vendor, e.done = c.Status, c.Vendor, true
	l.sent = max(l.sent, int(i))
	for l.entries.Len() > 0 {
		// A later completion vouches for a silent Send or Write, but not for a Read.
		e := l.entries.Front()
		if !e.done && (e.signalled || e.Op == verbs.OpRead || l.sent == 0) {
			return
		}
		l.retire()
	}
}

func (l *sendOrder) retire() {
	e := l.entries.Pop()
	l.first++
	l.sent = max(l.sent-1, 0)
	l.flushing = l.flushing || e.Status != verbs.StatusOK
	if e.signalled || e.Status != verbs.StatusOK {
		l.cq.siw.ready.Push(e.Completion)
	}
}

// end is called once the QP has been moved to its error state, which waits for
// the driver's own flush.
func (l *sendOrder) end() {
	if l == nil || l.over {
		return
	}
	l.over = true
	if l.entries.Len() > 0 {
		l.cq.siw.over = append(l.cq.siw.over, l)
		l.cq.wake()
	}
}

// flush reports what the driver lost. Silent requests ahead of the first
// failure have most likely succeeded, and stay silent.
func (l *sendOrder) flush() {
	for l.entries.Len() > 0 {
		e := l.entries.Front()
		if !e.done && (e.signalled || e.Op == verbs.OpRead || l.flushing) {
			e.Status = verbs.StatusFlushed
		}
		l.retire()
	}
}

func (l *sendOrder) close() {
	if l != nil {
		delete(l.cq.siw.byTag, l.tag)
	}
}

// pollInOrder is Poll for siw.
func (q *cq) pollInOrder(batch []verbs.Completion) (int, error) {
	s := q.siw
	for dry := false; !dry && s.ready.Len() < len(batch); {
		n, err := q.pollDevice(batch)
		if err != nil {
			return 0, err
		}
		for i := range n {
			c := &batch[i]
			if c.Op == verbs.OpReceive {
				s.ready.Push(*c)
			} else {
				l := s.byTag[uint32(c.ID>>32)]
				if l != nil {
					l.complete(c)
				}
			}
		}
		dry = n < len(batch)
		if dry {
			for _, l := range s.over {
				l.flush()
			}
			s.over = nil
		}
	}
	n := min(len(batch), s.ready.Len())
	for i := range n {
		batch[i] = s.ready.Pop()
	}
	return n, nil
}
