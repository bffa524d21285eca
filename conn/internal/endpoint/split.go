package endpoint

import (
	"errors"
	"slices"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

// sendOp posts what it can of an op, and reports whether the next may start. A large
// message is split over frames, or lent.
func (e *Endpoint) sendOp(op *Op) bool {
	switch {
	case op.Kind == RequestClose:
		return e.sendFrame(wire.Packed, nil)
	case op.Kind != Send && e.layer != nil:
		// That leaves Flush, and everything before it has been copied.
		return true
	case op.Kind != Send:
		return e.qp.post(op)
	case e.raw:
		return e.sendRawMessage(op)
	case op.Started || e.layer != nil:
	case !e.qp.prepare(op):
		return false
	case op.Err != nil:
		return true
	case e.worthLending(op):
		lent, err := e.lend(op)
		if err == nil {
			return lent
		}
		// After an error, such as the locked-memory limit, it can still be split.
		op.Split = true
	}
	for !op.Started || op.Posted < op.Size {
		if !e.sendFragment(op) {
			return false
		}
	}
	return true
}

// sendFragment fills one frame of a message, from its header and then its slices.
func (e *Endpoint) sendFragment(op *Op) bool {
	limits, first := e.limits, !op.Started
	// The frame's own bytes take one segment. Where that is all, slices are copied.
	gathers := e.layer == nil && limits.Segments > 1 && len(op.Local) > 0
	size := wire.SizeOverhead + op.Size - op.Posted
	if gathers {
		size = max(size, limits.FrameBody)
	}
	body := e.reserveFor(op, size)
	if body == nil {
		return false
	}
	kind := wire.More
	if first && wire.RecordOverhead+op.Size <= limits.FrameBody && (!gathers || len(op.Local) < limits.Segments) {
		kind, body = wire.Packed, wire.AppendRecordLength(body, op.Size)
	} else if first {
		kind, body = wire.First, wire.AppendSize(body, op.Size)
		if e.layer == nil && e.qp.rings.reserved {
			// The peer copies a First frame out of the ring before it parses it, and no More frame.
			body = slices.Clip(body)
		}
	}
	body = append(body, op.TakeHeader(cap(body)-len(body))...)
	for !gathers && op.Posted < op.Size && len(body) < cap(body) {
		body = append(body, op.TakeSlice(cap(body)-len(body)).Bytes()...)
	}
	e.noteData()
	if e.layer != nil {
		e.layer.Commit(kind, body)
	} else {
		e.qp.commitOp(kind, body, op, cap(body)-len(body))
	}
	return true
}

// reserveFor reserves a frame and starts the op, unless its caller has given up.
func (e *Endpoint) reserveFor(op *Op, size int) []byte {
	body := e.reserve(size)
	switch {
	case body == nil || op.Started:
	case op.Start():
		e.countSent(1, op.Size)
	default:
		e.carrier().Cancel()
		return nil
	}
	return body
}

func (e *Endpoint) worthLending(op *Op) bool {
	// Copying through the rings is faster than a Read.
	copies := e.qp.writesRing() && !e.cfg.AlwaysLends
	return e.lendFrom > 0 && op.Size >= e.lendFrom && !op.Invalidate && !op.Split && !copies && op.lendable()
}

func (o *Op) lendable() bool {
	if len(o.Local) == 0 {
		return o.Copy != nil
	}
	return len(o.Header) <= wire.MaxPrefix && len(o.Local) <= wire.MaxPieces
}

var errUnconfined = errors.New("a window would reach more than the message")

// lend exposes each part of a message and tells the peer to read them.
func (e *Endpoint) lend(op *Op) (lent bool, err error) {
	parts, prefix := op.Local, op.Header
	for _, part := range parts {
		if !e.limits.Confines(part) {
			return false, errUnconfined
		}
	}
	if len(parts) == 0 {
		e.shared.whole[0] = Slice{Region: op.Copy.Region(), Length: op.Size}
		parts, prefix = e.shared.whole[:], nil
		defer clear(parts)
	}
	ready, err := e.qp.canExpose(parts)
	if !ready || e.lent == wire.MaxLends {
		return false, err
	}
	e.qp.rings.opNeedsQP = true
	body := e.reserveFor(op, wire.LendSize(len(prefix), len(parts)))
	if body == nil {
		return false, nil
	}
	if len(op.Local) == 0 {
		op.Copy.Scrub()
	}
	body = wire.AppendLend(body, prefix, e.qp.expose(op, parts, e.shared.pieces[:0]))
	op.Posted = op.Size
	e.noteData()
	e.qp.commitOp(wire.Lend, body, op, 0)
	e.lent++
	e.counters.Lent.Add(1)
	return true, nil
}

var errFetched = errors.New("claimed to have fetched a message that was not lent")

// noteFetched ends the loans of the messages that the peer has read.
func (e *Endpoint) noteFetched(count uint8) error {
	if int(count-e.fetched) > e.lent {
		return e.violation(errFetched)
	}
	for ; e.fetched != count; e.fetched++ {
		e.lent, e.sinceData = e.lent-1, 0
		e.progress++
		e.qp.withdraw()
	}
	return nil
}
