package fabric

import (
	"bytes"
	"encoding/binary"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// serve carries out a peer's request, or reports false to have it sent again.
func (q *qp) serve(from *qp, r *request) bool {
	if !q.working() {
		return q.state != verbs.QPInit
	}
	if !r.copied && !from.pd.allows(r.Segments, 0) {
		from.finish(r, verbs.StatusLocalProtection)
		return from.state == verbs.QPFailed
	}
	var (
		status  verbs.Status
		fetched []byte
	)
	switch {
	case r.fetches():
		fetched, status = q.fetch(r)
	case r.Op != verbs.OpWrite && q.receives.posted.Len() == 0:
		return q.miss(from, r)
	case r.copied:
		status = q.place(r, r.data)
	default:
		status = q.place(r, gather(r.Segments))
	}
	q.back.carry(len(fetched), func() bool {
		from.answered(r, status, fetched)
		return true
	})
	if status == verbs.StatusRemoteAccess {
		q.failWith(verbs.QPAccessError)
	} else if status != verbs.StatusOK {
		q.fail()
	}
	return true
}

// miss deals with a message that finds no receive.
func (q *qp) miss(from *qp, r *request) bool {
	r.misses++
	if r.misses == 1 {
		q.fabric.MissedReceives++
	}
	if !q.can.RNRRetry {
		q.failWith(verbs.QPFatal)
		return true
	}
	from.lastAnswer = q.fabric.now
	retries := int(from.status().RNRRetryCount)
	if retries != endlessRNR && r.misses > retries {
		from.finish(r, verbs.StatusRNRRetryExceeded)
	}
	return false
}

func (q *qp) fetch(r *request) ([]byte, verbs.Status) {
	need := verbs.RemoteAtomic
	if r.Op == verbs.OpRead {
		need = verbs.RemoteRead
	}
	mem, ok := q.reach(r.Key, r.RemoteAddr, r.size, need)
	old := bytes.Clone(mem)
	switch {
	case !ok:
		return nil, verbs.StatusRemoteAccess
	case r.Op == verbs.OpRead:
	case r.RemoteAddr%8 != 0:
		return nil, verbs.StatusRemoteInvalidRequest
	case r.Op == verbs.OpFetchAdd:
		binary.NativeEndian.PutUint64(mem, binary.NativeEndian.Uint64(old)+r.Operand)
	case binary.NativeEndian.Uint64(old) == r.Compare:
		binary.NativeEndian.PutUint64(mem, r.Operand)
	}
	return old, verbs.StatusOK
}

// place takes in a Send or a Write, and returns the sender's status.
func (q *qp) place(r *request, data []byte) verbs.Status {
	c := verbs.Completion{Op: verbs.OpReceive, Bytes: uint32(len(data))}
	if r.Op == verbs.OpWrite || r.Op == verbs.OpWriteImmediate {
		mem, ok := q.reach(r.Key, r.RemoteAddr, len(data), verbs.RemoteWrite)
		copy(mem, data)
		if !ok || r.Op == verbs.OpWrite {
			return statusUnless(ok, verbs.StatusRemoteAccess)
		}
		c.Op, data = verbs.OpReceiveWrite, nil
	}
	receive, status := q.receives.take(), verbs.StatusOK
	if q.srq != nil {
		q.srq.checkLimit()
	}
	c.ID = receive.ID
	switch {
	case len(data) > sizeOf(receive.Segments):
		c.Status, status = verbs.StatusLocalLength, verbs.StatusRemoteInvalidRequest
	case !q.receives.owner.allows(receive.Segments, verbs.LocalWrite):
		c.Status, status = verbs.StatusLocalProtection, verbs.StatusRemoteOperation
	case r.Op == verbs.OpSendInvalidate && !q.invalidate(r.Key):
		c.Status, status = verbs.StatusLocalAccess, verbs.StatusRemoteAccess
	default:
		scatter(receive.Segments, data)
	}
	if r.Op == verbs.OpSendInvalidate {
		c.Flags, c.Value = verbs.HasInvalidated, r.Key
	} else if r.Op != verbs.OpSend {
		c.Flags, c.Value = verbs.HasImmediate, r.Immediate
	}
	q.receiveCQ.add(completion{Completion: c, qp: q}, r.Flags&verbs.Solicited != 0)
	return status
}
