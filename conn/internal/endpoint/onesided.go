package endpoint

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// signalledSlice is the size from which each slice has a completion of its own.
const signalledSlice = 4 << 10

// oneSided is the state of the Reads, Writes and atomics.
type oneSided struct {
	// reads counts the requests in flight that the Read depth limits, and opReads those
	// of them that read for the application.
	reads, opReads int
	// Each kind of work has its own limit, so that none can starve another.
	readPacer, writePacer, fetchPacer flow.Pacer

	// opRegistrar serves the head of the backlog, and sinkRegistrar the fetches.
	opRegistrar, sinkRegistrar registrar
	// barrier is the tag of the request that a Flush waits for.
	barrier uint32
	proofs

	// provenKey is the last of the application's keys that the peer has honoured, and
	// hasFetched means that it has honoured one of its own.
	provenKey          uint32
	proven, hasFetched bool
}

// registrar registers one region at a time, on a worker.
type registrar struct {
	busy   bool
	failed *device.Region
	err    error
}

// registration returns nil and no error while the region is being registered.
func (q *QP) registration(r *registrar, region *device.Region) (*device.Registration, error) {
	d := q.dev.Device()
	reg := d.Registered(region)
	switch {
	case reg != nil || r.busy:
	case r.failed == region:
		return nil, r.err
	case q.sending:
		r.busy = true
		d.Register(region, func(err error) {
			*r = registrar{}
			if err != nil {
				r.failed, r.err = region, err
			}
			q.events.Writable()
		})
	}
	return reg, nil
}

// registerAll is registration for the head of the backlog. It reports a failure only
// once, so that the next op tries again.
func (q *QP) registerAll(slices []Slice) (bool, error) {
	for _, s := range slices {
		reg, err := q.registration(&q.opRegistrar, s.Region)
		if reg == nil {
			q.opRegistrar.failed = nil
			return false, err
		}
	}
	return true, nil
}

// prepare reports whether an op may start, or has failed with Op.Err.
func (q *QP) prepare(op *Op) bool {
	q.rings.opNeedsQP = op.Kind == Send && (op.Fence || op.Invalidate || op.Solicited)
	if q.opReads > 0 && q.waitsForReads(op) {
		return false
	}
	if op.Kind == Send && !q.limits.Raw && q.limits.Segments == 1 {
		// The slices are copied.
		return true
	}
	ready, err := q.registerAll(op.Local)
	op.Err = err
	if err != nil && op.Done == nil {
		// Nobody else would hear of it.
		q.events.Failed(err)
	}
	return ready || err != nil
}

// waitsForReads reports whether an op must not start while the peer's memory is being
// read. A device would let it change that memory, or tell the peer to, and not every
// device honours a fence.
func (q *QP) waitsForReads(op *Op) bool {
	changes := op.Kind == Send || op.Kind == Write || op.Kind == FetchAdd || op.Kind == CompareSwap
	return op.Fence || (changes && !op.PassReads && !q.limits.Raw)
}

// post posts what it can of an op that is not a message, and reports whether the next may start.
func (q *QP) post(op *Op) bool {
	// A message that follows a Write must arrive after its bytes, and one that follows an
	// atomic after the request.
	q.rings.needsQP = q.rings.needsQP || (op.Kind != Flush && op.Kind != Describe)
	if !op.Started {
		ready := q.prepare(op)
		if !ready || op.Err != nil {
			return ready
		}
	}
	switch op.Kind {
	case Flush:
		return q.postFlush(op)
	case Lend:
		return q.postBind(op)
	case Describe:
		*op.Result = describe(q.dev.Device().Registered(op.Local[0].Region), op.Local[0])
		return true
	default:
	}
	for !op.Started || op.Posted < op.Size {
		if !q.postSlice(op) {
			return false
		}
	}
	return op.Kind != Write || q.proveWrite(op)
}

func describe(reg *device.Registration, s Slice) Descriptor {
	return Descriptor{Addr: reg.Addr() + uint64(s.Offset), Length: uint64(s.Length), Key: reg.RemoteKey()}
}

var opcodes = [...]verbs.Opcode{
	Read: verbs.OpRead, Write: verbs.OpWrite, FetchAdd: verbs.OpFetchAdd, CompareSwap: verbs.OpCompareSwap,
}

// postSlice adds one request for the op's next bytes, if it can.
func (q *QP) postSlice(op *Op) bool {
	reads, pacer, segments := op.Kind != Write, &q.writePacer, q.limits.Segments
	if reads {
		pacer, segments = &q.readPacer, min(segments, q.limits.Device.Limits.ReadSegments)
	}
	size, allowed := pacer.Allow(op.Size - op.Posted)
	// Waiting here, not in the send queue, keeps control frames moving.
	if !allowed || !q.hasRoom(1) || (reads && q.reads == q.limits.ReadDepth) || !op.Start() {
		return false
	}
	offset := op.Posted
	request := q.add(opcodes[op.Kind], fenceOf(op, offset == 0), 0)
	request.Key, request.RemoteAddr = op.Remote.Key, op.Remote.Addr+op.Offset+uint64(offset)
	request.Operand, request.Compare = op.Operand, op.Compare
	request.Segments = q.gather(op, request.Segments, segments, size)
	if op.HasImmediate && op.Posted == op.Size {
		setExtras(request, op)
		request.Op = verbs.OpWriteImmediate
	}
	q.holdSlice(held{op: op.Ref(), pacer: pacer, size: op.Posted - offset, key: op.Remote.Key, reads: reads, opRead: op.Kind == Read})
	if op.Posted == op.Size {
		q.countPosted(op)
	}
	return true
}

func (q *QP) holdSlice(h held) {
	if h.reads {
		q.reads++
	}
	if h.opRead {
		q.opReads++
	}
	h.pacer.Posted(h.size, q.shared.loop.Now)
	q.slots.Hold(h)
	if h.size >= signalledSlice {
		q.signalLast()
	}
}

func (q *QP) countPosted(op *Op) {
	totals := q.shared.totals
	switch op.Kind {
	case Read:
		q.counters.Reads.Add(1)
		totals.Reads++
	case Write:
		q.unproven = true
		q.counters.Writes.Add(1)
		totals.Writes++
	default:
		q.counters.Atomics.Add(1)
		totals.Atomics++
	}
}

// noteMoved accounts for a slice that has succeeded.
func (q *QP) noteMoved(h *held) {
	h.pacer.Completed(h.size, q.shared.loop.Now)
	if h.op == nil {
		q.hasFetched = true
		return
	}
	if h.size > 0 {
		q.provenKey, q.proven = h.key, true
	}
	switch h.op.Kind {
	case Read:
		q.counters.BytesRead.Add(uint64(h.size))
		q.shared.totals.BytesRead += int64(h.size)
	case Write:
		q.counters.BytesWritten.Add(uint64(h.size))
		q.shared.totals.BytesWritten += int64(h.size)
	default:
	}
}

// explainRefusal words a refused access. When a process dies, the kernel destroys
// its memory before its queue pairs, and on InfiniBand and RoCE the device refuses
// keys that were good. Nothing tells that from a peer that has taken them back.
func (q *QP) explainRefusal(h *held, err error) error {
	switch {
	case h == nil || q.limits.Device.Transport == verbs.IWARP:
	case h.fetcher != nil && q.hasFetched:
		return fmt.Errorf("%w: the memory of a message that it had lent is gone", cause.ErrPeerDisconnected)
	case h.op != nil && q.proven && h.key == q.provenKey:
		return fmt.Errorf("%w, or has withdrawn memory whose key worked until now: %w", cause.ErrPeerDisconnected, err)
	}
	return err
}

// fenceOf returns the flags of a request. Only an op's first needs the fence.
func fenceOf(op *Op, first bool) verbs.SendFlags {
	if op.Fence && first {
		return verbs.Fence
	}
	return 0
}

// setExtras completes the last request of a message.
func setExtras(request *verbs.SendRequest, op *Op) {
	if op.Solicited {
		request.Flags |= verbs.Solicited
	}
	if op.Invalidate {
		request.Op, request.Key = verbs.OpSendInvalidate, op.Remote.Key
	} else if op.HasImmediate {
		request.Op, request.Immediate = verbs.OpSendImmediate, op.Immediate
	}
}

// gather appends the op's next slices, up to a number of segments and of bytes.
func (q *QP) gather(op *Op, to []verbs.Segment, maxSegments, maxBytes int) []verbs.Segment {
	for op.Posted < op.Size && len(to) < maxSegments && maxBytes > 0 {
		s := op.TakeSlice(maxBytes)
		to = append(to, verbs.Segment{Bytes: s.Bytes(), Key: q.dev.Device().Registered(s.Region).LocalKey()})
		maxBytes -= s.Length
	}
	return to
}

// fetch starts to read the first bytes of a piece into the rest of a message, and returns
// how many. Fetches finish in order.
func (q *QP) fetch(from wire.Piece, by *largeMessage) int {
	into, offset := by.buffer, by.requested
	size, allowed := q.fetchPacer.Allow(min(int(from.Length), len(into.Bytes)-offset))
	if !allowed || q.reads >= q.limits.ReadDepth || !q.hasRoom(1) {
		return 0
	}
	h := held{fetcher: by, pacer: &q.fetchPacer, reads: true}
	sink := verbs.Segment{Bytes: into.Bytes[offset : offset+size]}
	reg, err := q.registration(&q.sinkRegistrar, into.Region())
	switch {
	case reg != nil:
		sink.Key = reg.LocalKey()
	case err == nil:
		return 0
	default:
		// The buffer cannot be registered, so the bytes bounce through the pool.
		var ok bool
		h.buffer, ok = q.dev.SendBuffer()
		if !ok {
			return 0
		}
		h.buffer.Bytes = h.buffer.Bytes[:min(size, len(h.buffer.Bytes))]
		h.bounce, sink = sink.Bytes, h.buffer
	}
	request := q.add(verbs.OpRead, 0, 0)
	request.Key, request.RemoteAddr, request.Segments = from.Key, from.Addr, append(request.Segments, sink)
	h.size = len(sink.Bytes)
	q.holdSlice(h)
	return h.size
}
