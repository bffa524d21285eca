package endpoint

import (
	"github.com/rdmareactor/rdmareactor/verbs"
)

// needsProof reports whether a goroutine waits for Writes whose completion would not show
// that they have arrived.
func (q *QP) needsProof(op *Op) bool {
	return op.Claim != nil && q.unproven && q.limits.provesWrites()
}

// provesWrites reports whether a Read must show that Writes have arrived. On iWARP a
// request completes when TCP has taken it.
func (l *Limits) provesWrites() bool {
	return l.Device.Transport == verbs.IWARP && !l.Device.Capabilities.FailsEmptyReads
}

// postProof adds an empty Read, if it can. The peer answers that only after it has placed
// everything before it. If op is not nil, it stays unfinished until then.
func (q *QP) postProof(op *Op) bool {
	// siw fails an empty Read that has to queue behind its other answers.
	if q.reads > 0 || !q.hasRoom(1) {
		return false
	}
	q.unproven = false
	q.add(verbs.OpRead, 0, 0)
	q.reads++
	q.slots.Hold(held{op: ref(op), reads: true})
	return true
}

func (q *QP) postFlush(op *Op) bool {
	if q.exposed > 0 || !q.sending {
		return false
	}
	// A Flush never starts, so that it can be cancelled. Posted says that it waits.
	if op.Posted == 0 {
		switch {
		case !q.needsProof(op):
		case q.limits.ReadDepth > 0:
			if !q.postProof(nil) {
				return false
			}
		default:
			op.Err = ErrNoProof
			return true
		}
		q.barrier, op.Posted = q.slots.Posted(), 1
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

// addEmptyWrite adds a request that takes no receive and names no memory.
func (q *QP) addEmptyWrite() {
	if q.hasRoom(1) {
		q.add(verbs.OpWrite, 0, 0)
	}
}
