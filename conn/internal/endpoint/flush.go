package endpoint

import (
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// emptyKey is that of a Read or Write of no bytes. No device may check it, but some iWARP
// adapters treat zero specially.
const emptyKey = 1

// proof is how a queue pair learns that its Writes have arrived.
type proof uint8

const (
	// byCompletion needs nothing beyond the Write's own completion.
	byCompletion proof = iota
	// byUpdate is the acknowledgement of an Update that follows the Writes.
	byUpdate
	// byRead is an empty Read, which the peer answers only after it has placed everything before it.
	byRead
)

// proof returns the connection's kind. On iWARP a request completes when TCP has taken it.
func (l *Limits) proof() proof {
	switch {
	case l.AnswersUpdates:
		return byUpdate
	case l.Device.Transport == verbs.IWARP && !l.Device.Capabilities.FailsEmptyReads:
		return byRead
	}
	return byCompletion
}

// proofs is the state of the Writes whose arrival has yet to be shown.
type proofs struct {
	// unproven means that a Write has been posted since the last request for a proof.
	unproven bool
	// wantsUpdate means that a goroutine waits for that request, and awaitsAck that an
	// Update which follows Writes is unacknowledged.
	wantsUpdate, awaitsAck bool
	// writes are those that goroutines wait for. That Update follows the first covered of them.
	writes  fifo.Queue[*Op]
	covered int
}

// proveWrite keeps a Write that a goroutine waits for unfinished until it has arrived. It
// reports whether the next op may start.
func (q *QP) proveWrite(op *Op) bool {
	if op.Claim == nil || !q.unproven {
		return true
	}
	switch q.limits.proof() {
	case byUpdate:
		q.writes.Push(op.Ref())
		q.wantsUpdate = true
	case byRead:
		return q.addEmptyRead(op)
	case byCompletion:
	}
	return true
}

// noteUpdate follows each Update that is sent.
func (q *QP) noteUpdate() {
	if q.unproven && q.limits.AnswersUpdates {
		q.awaitsAck, q.covered = true, q.writes.Len()
		q.unproven, q.wantsUpdate = false, false
	}
}

// finishWrites ends the wait of the first n, with a failure if their queue pair is gone.
func (q *QP) finishWrites(n int, failure error) {
	for range n {
		q.writes.Pop().Unref(failure)
	}
	q.awaitsAck, q.covered = false, 0
}

// addEmptyRead reports whether it could. If op is not nil, it stays unfinished until the answer.
func (q *QP) addEmptyRead(op *Op) bool {
	// siw fails an empty Read that has to queue behind its other answers.
	if q.reads > 0 || !q.hasRoom(1) {
		return false
	}
	q.unproven = false
	q.add(verbs.OpRead, 0, 0).Key = emptyKey
	q.reads++
	q.slots.Hold(held{op: ref(op), reads: true})
	return true
}

// postFlush reports whether a Flush is over. It never starts, so that it can be cancelled.
func (q *QP) postFlush(op *Op) bool {
	if q.exposed > 0 || !q.sending {
		return false
	}
	if !op.hasBarrier {
		if op.Claim != nil && !q.proveEarlierWrites(op) {
			return op.Err != nil
		}
		q.barrier, op.hasBarrier = q.slots.Posted(), true
	}
	if int32(q.slots.Completed()-q.barrier) >= 0 {
		return true
	}
	// Requests that went unsignalled need a signalled one behind them.
	if q.batch().n == 0 && q.slots.Settled() {
		q.addEmptyWrite()
	}
	q.signalNext = true
	return false
}

// proveEarlierWrites reports whether a Flush now needs only the completion of what has been
// posted. If nothing could show that Writes have arrived, it fails the op.
func (q *QP) proveEarlierWrites(flush *Op) bool {
	kind := q.limits.proof()
	if kind == byUpdate {
		q.wantsUpdate = q.unproven
		return !q.unproven && !q.awaitsAck
	}
	if kind == byCompletion || !q.unproven {
		return true
	}
	if q.limits.ReadDepth == 0 {
		flush.Err = ErrNoProof
		return false
	}
	return q.addEmptyRead(nil)
}

// addEmptyWrite adds a request that takes no receive and names no memory.
func (q *QP) addEmptyWrite() {
	if q.hasRoom(1) {
		q.add(verbs.OpWrite, 0, 0).Key = emptyKey
	}
}
