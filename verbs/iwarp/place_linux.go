package iwarp

import (
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// begin checks the header that has just become whole.
func (q *streamQP) begin() rdmap.Fault {
	in := &q.in
	in.placed = 0
	// The short tail of a long message says nothing of what follows it.
	tail := in.bulky && !in.Last
	fault := in.Parse(in.head[:in.headSize])
	if fault != rdmap.None {
		return fault
	}
	in.trailer, in.bulky = mpa.TrailerSize(in.Payload), tail || (in.Payload >= directLimit && !q.crc)
	fault = rdmap.None
	switch in.Op {
	case rdmap.OpWrite:
	case rdmap.OpReadResponse:
		fault = q.beginResponse()
	case rdmap.OpReadRequest:
		fault = in.checkWhole(in.readMSN+1, rdmap.ReadRequestSize, rdmap.ReadRequestSize)
	case rdmap.OpTerminate:
		fault = in.checkWhole(in.MSN, rdmap.ControlSize, rdmap.MaxTerminate)
	default:
		fault = q.beginSend()
	}
	if fault != rdmap.None {
		return fault
	}
	return q.findTarget()
}

// checkWhole checks a message that must come in one segment.
func (in *inbound) checkWhole(msn uint32, least, most int) rdmap.Fault {
	switch {
	case in.MSN != msn:
		return rdmap.BadMSN
	case in.Offset != 0:
		return rdmap.BadOffset
	case in.Payload > most:
		return rdmap.TooLong
	case in.Payload < least || !in.Last:
		return rdmap.BadMessage
	}
	return rdmap.None
}

func (q *streamQP) beginSend() rdmap.Fault {
	in := &q.in
	switch {
	case in.MSN != in.sendMSN+1:
		return rdmap.BadMSN
	case in.Offset != uint64(in.received):
		return rdmap.BadOffset
	case in.sendRTR && in.Payload == 0 && in.Last:
		return rdmap.None
	}
	if in.receive == nil {
		if in.limited && in.allowance <= 0 {
			return rdmap.NoBuffer
		}
		in.receive = q.takeReceive()
		if in.receive == nil {
			return rdmap.NoBuffer
		}
		if in.limited {
			in.allowance--
		}
	}
	if in.Payload > in.receive.size-in.received {
		in.receive.status = verbs.StatusLocalLength
		return rdmap.TooLong
	}
	return rdmap.None
}

// beginResponse matches a segment against the oldest Read. Since all before it
// have completed, that heads the send queue.
func (q *streamQP) beginResponse() rdmap.Fault {
	in, w := &q.in, q.sends.head
	if q.out.reads == 0 || w.op != verbs.OpRead || w == q.out.spilled {
		return rdmap.SinkSTag
	}
	fault, left := rdmap.None, w.size-in.fetched
	switch {
	case in.Payload > left || in.Last && in.Payload < left:
		fault = rdmap.SinkBounds
	case in.Payload == 0:
	case in.STag != w.readSinkKey():
		fault = rdmap.SinkSTag
	case in.Offset != uint64(in.fetched):
		fault = rdmap.SinkBounds
	}
	if fault != rdmap.None {
		w.status = verbs.StatusBadResponse
	}
	return fault
}

// localWork returns our own work that the open FPDU fills, if any, and how
// much of it earlier FPDUs filled.
func (q *streamQP) localWork() (*work, int) {
	switch q.in.Op {
	case rdmap.OpWrite, rdmap.OpReadRequest, rdmap.OpTerminate:
		return nil, 0
	case rdmap.OpReadResponse:
		return q.sends.head, q.in.fetched
	default:
		return q.in.receive, q.in.received
	}
}

// findTarget finds the memory for the open FPDU's payload.
func (q *streamQP) findTarget() (fault rdmap.Fault) {
	in := &q.in
	w, filled := q.localWork()
	in.start = filled
	switch {
	case w == nil && in.Op == rdmap.OpWrite:
		in.target = in.single[:]
		in.single[0].Bytes, fault = q.lent(in.STag, in.Offset, uint64(in.Payload), &remoteWrite)
	case w == nil:
		in.target, in.single[0].Bytes = in.single[:], in.head[rdmap.UntaggedSize:]
	case w == in.receive && q.writable(w), w != in.receive && q.domain.covers(w.segments, verbs.LocalWrite):
		in.target = w.segments
	default:
		w.status, fault = verbs.StatusLocalProtection, rdmap.LocalFailure
	}
	return fault
}

func (q *streamQP) targetFaulted() {
	w, _ := q.localWork()
	if w != nil {
		w.status = verbs.StatusLocalProtection
	}
	q.refuse(rdmap.LocalFailure)
}

// finish acts on an FPDU that has wholly arrived.
func (q *streamQP) finish() (fault rdmap.Fault) {
	in := &q.in
	if !in.started && in.Op != rdmap.OpTerminate {
		in.started = true
		q.id.onFirstFrame()
	}
	switch in.Op {
	case rdmap.OpWrite:
	case rdmap.OpReadResponse:
		q.finishResponse()
	case rdmap.OpReadRequest:
		fault = q.serveRead(rdmap.ParseReadRequest(in.head[rdmap.UntaggedSize:]))
	case rdmap.OpTerminate:
		q.terminated(in.head[rdmap.UntaggedSize:][:in.Payload])
	default:
		fault = q.finishSend()
	}
	in.sendRTR, in.readRTR = false, false
	return fault
}

func (q *streamQP) finishSend() rdmap.Fault {
	in := &q.in
	in.received += in.Payload
	if !in.Last {
		return rdmap.None
	}
	in.sendMSN++
	if in.receive == nil {
		// That was the ready-to-receive message.
		return rdmap.None
	}
	c := verbs.Completion{Bytes: uint32(in.received)}
	if in.Op.Invalidates() {
		if !q.invalidate(in.STag, true) {
			in.receive.status = verbs.StatusLocalAccess
			return rdmap.CannotInvalidate
		}
		c.Flags, c.Value = verbs.HasInvalidated, in.STag
	}
	q.completeReceive(in.receive, c, in.Op.Solicited())
	in.receive, in.received = nil, 0
	return rdmap.None
}

func (q *streamQP) finishResponse() {
	q.in.fetched += q.in.Payload
	if !q.in.Last {
		return
	}
	q.in.fetched, q.sends.head.done = 0, true
	q.out.reads--
	if q.out.request != nil {
		q.schedule()
	}
	q.retire()
}

func (q *streamQP) serveRead(r rdmap.ReadRequest) rdmap.Fault {
	q.in.readMSN++
	if r.Size > maxMessage {
		return rdmap.SourceBounds
	}
	_, fault := q.lent(r.SourceSTag, r.SourceOffset, uint64(r.Size), &remoteRead)
	if fault != rdmap.None {
		return fault
	}
	if q.out.responses.len >= q.readsAllowed() && (!q.in.readRTR || r.Size > 0) {
		return rdmap.StreamFailure
	}
	w := q.stack.spare.work()
	w.task = task{msn: q.in.MSN, size: int(r.Size), key: r.SourceSTag, addr: r.SourceOffset, sinkKey: r.SinkSTag, sinkAddr: r.SinkOffset}
	q.out.responses.push(w)
	if q.out.response == nil {
		q.out.response = w
	}
	q.schedule()
	return rdmap.None
}
