package iwarp

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// queuePair is a QP of either service, as the stack sees it.
type queuePair interface {
	uses(*completionQueue) bool
	// transmit sends what it can without waiting.
	transmit()
	// abort fails the QP and ends its connection.
	abort(cause error)
}

var (
	errSendQueueFull = fmt.Errorf("iwarp: send queue: %w", verbs.ErrQueueFull)
	errFailed        = fmt.Errorf("the QP was moved to the error state: %w", syscall.ECONNABORTED)
	errInlineFault   = fmt.Errorf("iwarp: inline data is not mapped: %w", syscall.EFAULT)
)

// queues is what the QPs of both services share: slots and completions.
type queues struct {
	owner             queuePair
	stack             *stack
	domain            *domain
	sendCQ, receiveCQ *completionQueue
	sizes             verbs.QPSizes

	// sends holds the requests that have not completed. Their slots stay in use
	// until a completion is polled, which also frees the silent ones before it.
	sends        workList
	used, silent int

	// receives is the QP's own queue, or that of srq.
	receives *receiveQueue
	srq      *sharedQueue

	number               uint32
	state                verbs.QPState
	scheduled, destroyed bool
}

func (q *queues) init(s *stack, owner queuePair, number uint32, pd verbs.PD, cfg verbs.QPConfig) error {
	d, _ := pd.(*domain)
	sendCQ, _ := cfg.SendCQ.(*completionQueue)
	receiveCQ, _ := cfg.ReceiveCQ.(*completionQueue)
	srq, _ := cfg.SRQ.(*sharedQueue)
	switch {
	case d == nil || d.stack != s:
		return invalid("a QP needs a PD of its own stack")
	case !sendCQ.usableBy(s) || !receiveCQ.usableBy(s):
		return invalid("a QP needs working send and receive CQs of its own stack")
	case cfg.SRQ != nil && (srq == nil || srq.closed || srq.domain.stack != s):
		return invalid("the SRQ is closed or of another stack")
	case len(s.qps) >= maxQueuePairs:
		return fmt.Errorf("iwarp: all %d QPs are in use: %w", maxQueuePairs, syscall.ENOMEM)
	}
	*q = queues{owner: owner, stack: s, domain: d, sendCQ: sendCQ, receiveCQ: receiveCQ, srq: srq, number: number}
	q.sizes.SendDepth = clamp(cfg.Sizes.SendDepth, 1, maxQueueDepth)
	q.sizes.SendSegments = clamp(cfg.Sizes.SendSegments, 1, maxSegments)
	q.sizes.Inline = clamp(cfg.Sizes.Inline, 0, maxInline)
	if srq != nil {
		q.receives = &srq.receiveQueue
	} else {
		q.sizes.ReceiveDepth = clamp(cfg.Sizes.ReceiveDepth, 1, maxQueueDepth)
		q.sizes.ReceiveSegments = clamp(cfg.Sizes.ReceiveSegments, 1, maxSegments)
		q.receives = &receiveQueue{depth: q.sizes.ReceiveDepth, segments: q.sizes.ReceiveSegments}
	}
	q.countUse(1)
	s.qps[number] = owner
	return nil
}

func (cq *completionQueue) usableBy(s *stack) bool {
	return cq != nil && cq.stack == s && !cq.closed && !cq.overrun
}

func (q *queues) countUse(n int) {
	q.domain.users += n
	q.sendCQ.users += n
	q.receiveCQ.users += n
	if q.srq != nil {
		q.srq.users += n
	}
}

func (q *queues) Number() uint32       { return q.number }
func (q *queues) Sizes() verbs.QPSizes { return q.sizes }

func (q *queues) Fail(result func(error)) { result(q.failOnRequest()) }

func (q *queues) failOnRequest() error {
	q.owner.abort(errFailed)
	return nil
}

func (q *queues) uses(cq *completionQueue) bool { return q.sendCQ == cq || q.receiveCQ == cq }

var errDestroyed = errors.New("iwarp: the QP was closed with its ID")

func (q *queues) PostReceive(requests []verbs.ReceiveRequest) (int, error) {
	switch {
	case q.destroyed:
		return 0, errDestroyed
	case q.srq != nil:
		return 0, invalid("the QP has an SRQ; post receives there")
	}
	n, err := q.receives.post(&q.stack.spare, requests)
	if q.state == verbs.QPFailed {
		q.flush()
	}
	return n, err
}

// enqueue checks a request against the queue's sizes and adds it.
func (q *queues) enqueue(r *verbs.SendRequest) (*work, error) {
	size, inline := sizeOf(r.Segments), r.Flags&verbs.Inline != 0
	switch {
	case q.destroyed:
		return nil, errDestroyed
	case q.state == verbs.QPInit:
		return nil, invalid("cannot send before the connection is established")
	case len(r.Segments) > q.sizes.SendSegments:
		return nil, invalid("a request has %d segments, and the QP takes %d", len(r.Segments), q.sizes.SendSegments)
	case size > maxMessage:
		return nil, invalid("a request has %d bytes, and the limit is %d", size, maxMessage)
	case inline && size > q.sizes.Inline:
		return nil, invalid("a request has %d inline bytes, and the QP takes %d", size, q.sizes.Inline)
	case q.used == q.sizes.SendDepth:
		return nil, errSendQueueFull
	}
	w := q.stack.spare.work()
	if inline {
		if cap(w.inline) < size {
			w.inline = make([]byte, maxInline)
		}
		if !gather(w.inline[:size], r.Segments, 0) {
			return nil, errInlineFault
		}
		w.segments = append(w.segments, verbs.Segment{Bytes: w.inline[:size]})
	} else {
		w.setSegments(r.Segments)
	}
	w.id, w.op, w.flags, w.size = r.ID, r.Op, r.Flags, size
	q.sends.push(w)
	q.used++
	return w, nil
}

// postEach is PostSend, given what posts one request.
func (q *queues) postEach(requests []verbs.SendRequest, post func(*verbs.SendRequest) error) (n int, err error) {
	for ; n < len(requests); n++ {
		err = post(&requests[n])
		if err != nil {
			break
		}
	}
	if q.state == verbs.QPFailed {
		q.flush()
	} else {
		q.schedule()
	}
	return n, err
}

// schedule has the QP transmit at the end of the turn.
func (q *queues) schedule() {
	if !q.scheduled {
		q.scheduled = true
		q.stack.writers.Push(q)
		q.stack.settleLater()
	}
}

// readable reports whether a request's source is still registered.
func (q *queues) readable(w *work) bool {
	return w.flags&verbs.Inline != 0 || q.domain.covers(w.segments, 0)
}

// writable reports the same of a receive's buffer.
func (q *queues) writable(w *work) bool {
	if q.srq != nil {
		return q.srq.domain.covers(w.segments, verbs.LocalWrite)
	}
	return q.domain.covers(w.segments, verbs.LocalWrite)
}

// completeSend ends the oldest request.
func (q *queues) completeSend(status verbs.Status) {
	w := q.sends.pop()
	q.silent++
	if status != verbs.StatusOK || w.flags&verbs.Signalled != 0 {
		c := verbs.Completion{ID: w.id, Status: status, Op: w.op, QP: q.number, Bytes: uint32(w.size)}
		if c.Op == verbs.OpSendInvalidate {
			c.Op = verbs.OpSend
		}
		q.sendCQ.add(completion{c, &q.used, q.silent}, false)
		q.silent = 0
	}
	q.stack.spare.recycle(w)
}

// takeReceive returns nil if none is posted.
func (q *queues) takeReceive() *work {
	if q.receives.posted.head == nil {
		return nil
	}
	w := q.receives.posted.pop()
	if q.srq != nil {
		q.srq.checkLimit()
	}
	return w
}

func (q *queues) completeReceive(w *work, c verbs.Completion, solicited bool) {
	c.ID, c.Op, c.QP = w.id, verbs.OpReceive, q.number
	q.stack.spare.recycle(w)
	q.receiveCQ.add(completion{c, &q.receives.used, 1}, solicited)
}

// flush fails the QP and all that it holds.
func (q *queues) flush() {
	q.state = verbs.QPFailed
	for q.sends.head != nil {
		q.completeSend(q.sends.head.failure())
	}
	for q.srq == nil && q.receives.posted.head != nil {
		q.completeReceive(q.takeReceive(), verbs.Completion{Status: verbs.StatusFlushed}, false)
	}
}

// destroy drops what the QP holds without completions, as a device does.
func (q *queues) destroy() {
	q.state, q.destroyed = verbs.QPFailed, true
	q.stack.spare.recycleAll(&q.sends)
	if q.srq == nil {
		q.stack.spare.recycleAll(&q.receives.posted)
	}
	q.countUse(-1)
	delete(q.stack.qps, q.number)
}
