package iwarp

import (
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/mpa"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

func terminateError(fault rdmap.Fault, control [rdmap.ControlSize]byte, fromPeer bool) *verbs.TerminateError {
	err := &verbs.TerminateError{FromPeer: fromPeer, Reason: fault.String(), Control: control}
	err.Layer, err.Type, err.Code = fault.Numbers()
	return err
}

// terminate tells the peer why the connection ends, and ends it.
func (q *streamQP) terminate(t rdmap.Terminate) {
	last := q.finalBytes()
	q.out.owesEmptyWrite = false
	q.out.spill = mpa.Finish(t.Append(last), len(last), q.crc)
	q.id.end(terminateError(t.Fault, t.Control(), false))
}

// refuse terminates over the segment that is arriving.
func (q *streamQP) refuse(fault rdmap.Fault) {
	// The peer's earlier Reads were good, so they get their answers if the
	// socket takes them now.
	if q.out.responses.head != nil {
		q.transmit()
		if q.state != verbs.QPReady {
			return
		}
	}
	t := rdmap.Terminate{Fault: fault}
	in := &q.in
	if in.headSize >= rdmap.TaggedSize && fault != rdmap.BadCRC {
		t.Segment = in.head[:in.headSize]
		if in.Op == rdmap.OpReadRequest && in.placed == rdmap.ReadRequestSize {
			t.Segment = in.head[:rdmap.UntaggedSize+rdmap.ReadRequestSize]
		}
	}
	q.terminate(t)
}

// withdraw terminates over a Read of the peer's that can no longer be served.
func (q *streamQP) withdraw(w *work) {
	h := rdmap.Header{Op: rdmap.OpReadRequest, Last: true, MSN: w.msn, Payload: rdmap.ReadRequestSize}
	request := rdmap.ReadRequest{SinkSTag: w.sinkKey, SinkOffset: w.sinkAddr, Size: uint32(w.size), SourceSTag: w.key, SourceOffset: w.addr}
	q.terminate(rdmap.Terminate{Fault: w.fault, Segment: request.Append(h.Append(nil))})
}

// terminated acts on the peer's Terminate.
func (q *streamQP) terminated(payload []byte) {
	t := rdmap.ParseTerminate(payload)
	err := terminateError(t.Fault, [rdmap.ControlSize]byte(payload), true)
	w := q.blame(t, err.Is(verbs.ErrAccess))
	if w != nil {
		switch {
		case err.Is(verbs.ErrAccess):
			w.status = verbs.StatusRemoteAccess
		case t.Fault == rdmap.TooLong || t.Fault == rdmap.StreamFailure:
			w.status = verbs.StatusRemoteInvalidRequest
		default:
			w.status = verbs.StatusRemoteOperation
		}
	}
	// Nothing may follow a Terminate, in either direction.
	q.stack.spare.recycleBuffer(&q.out.spill)
	q.id.end(err)
}

// blame finds the request that a Terminate is about. A Send or Write has often
// completed by then, since that means only that TCP took it.
func (q *streamQP) blame(t rdmap.Terminate, access bool) *work {
	h, named := t.Culprit()
	for w := q.sends.head; w != nil && (w != q.out.request || q.out.offset > 0 && !q.out.responding); w = w.next {
		var match bool
		switch w.op {
		case verbs.OpRead:
			match = named && h.Op == rdmap.OpReadRequest && h.MSN == w.msn || !named && access
		case verbs.OpWrite:
			match = named && h.Op == rdmap.OpWrite && h.STag == w.key && h.Offset-w.addr < uint64(w.size)
		case verbs.OpSend, verbs.OpSendInvalidate:
			match = named && h.Op >= rdmap.OpSend && h.Op < rdmap.OpTerminate && h.MSN == w.msn
		default:
		}
		if match {
			return w
		}
		if w == q.out.request {
			break
		}
	}
	return nil
}
