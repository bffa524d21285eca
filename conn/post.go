package conn

import (
	"context"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// postOp posts what it can of the head of the backlog, and reports whether that
// was the rest.
func (l *link) postOp(o *op) bool {
	if !o.started && o.wait != nil && o.wait.claimed.Load() {
		o.failure = context.Canceled
		return !l.registering
	}
	for i := 0; i < len(o.Local) && !o.started; i++ {
		if l.registration(o.Local[i].region) == nil {
			return l.failUnregistered(o)
		}
	}
	switch o.Kind {
	case OpSend:
		return l.postMessage(o)
	case OpFlush:
		return l.postFlush(o)
	case opLend:
		return l.postBind(o)
	case opDescribe:
		s := o.Local[0]
		reg := l.registration(s.region)
		o.describe(Descriptor{Addr: reg.Addr() + uint64(s.offset), Length: uint64(s.length), Key: reg.RemoteKey()})
		return true
	default:
		return l.postOneSided(o)
	}
}

// failUnregistered reports whether the op has failed, rather than being kept
// waiting. A failure that nobody would hear of ends the connection.
func (l *link) failUnregistered(o *op) bool {
	if l.registerErr == nil {
		return false
	}
	if o.failure = l.registerErr; o.Done == nil {
		l.Failed(o.failure)
	}
	return true
}

// begin claims an op for the device, unless its caller has just given up.
func (l *link) begin(o *op) bool {
	if o.started {
		return true
	}
	if o.wait != nil && o.wait.claimed.Swap(true) {
		l.work.Schedule()
		return false
	}
	o.started = true
	if o.Kind == OpSend {
		l.countSent(1, o.size)
	}
	return true
}

func (o *op) flags() (flags verbs.SendFlags) {
	if o.Fence {
		flags |= verbs.Fence
	}
	return flags
}

// asSend gives the last request of a message its extras.
func (o *op) asSend(request *verbs.SendRequest) {
	if o.Solicited {
		request.Flags |= verbs.Solicited
	}
	if o.Invalidate {
		request.Op, request.Key = verbs.OpSendInvalidate, o.Remote.Key
	} else if o.HasImmediate {
		request.Op, request.Immediate = verbs.OpSendImmediate, o.Immediate
	}
}

// ref makes the op wait for one more request.
func (o *op) ref() waiter {
	o.refs++
	return o
}

func (o *op) completed(l *link, _ held, failure error) {
	if o.Kind == OpRead || o.Kind == OpFetchAdd || o.Kind == OpCompareSwap {
		l.reads--
	}
	l.unref(o, failure)
}

func (l *link) unref(o *op, failure error) {
	if o.failure == nil {
		o.failure = failure
	}
	if o.refs--; o.refs > 0 {
		return
	}
	done, failure := o.Done, o.failure
	l.freed += o.charge
	if o.wait != nil {
		l.home.loop.Yield()
	}
	l.home.recycle(o)
	if done != nil {
		defer l.conn.survivePanic()
		done(failure)
	}
}

// gather appends the op's next slices, up to a number of segments and of bytes.
func (l *link) gather(o *op, segments []verbs.Segment, maxSegments, maxBytes int) []verbs.Segment {
	for o.next < len(o.Local) && len(segments) < maxSegments && maxBytes > 0 {
		s := o.Local[o.next]
		n := min(s.length-o.skip, maxBytes)
		segments = append(segments, verbs.Segment{
			Bytes: s.Bytes()[o.skip : o.skip+n], Key: l.qp.Device().Registered(s.region).LocalKey(),
		})
		o.sent, o.skip, maxBytes = o.sent+n, o.skip+n, maxBytes-n
		if o.skip == s.length {
			o.next, o.skip = o.next+1, 0
		}
	}
	return segments
}

var opcodes = [...]verbs.Opcode{
	OpRead: verbs.OpRead, OpWrite: verbs.OpWrite, OpFetchAdd: verbs.OpFetchAdd, OpCompareSwap: verbs.OpCompareSwap,
}

// postOneSided uses as many requests as the device needs for the op's list.
func (l *link) postOneSided(o *op) bool {
	reading, segments := o.Kind != OpWrite, l.gatherLimit()
	if reading {
		segments = min(segments, l.device.Limits.ReadSegments)
	}
	for {
		// Waiting here, not in the send queue, keeps control frames moving.
		if !l.hasRoom(1) || (reading && l.reads == l.readDepth) || !l.begin(o) {
			return false
		}
		if reading {
			l.reads++
		}
		request := l.add(opcodes[o.Kind], o.flags(), held{waiter: o.ref()})
		request.Key, request.RemoteAddr = o.Remote.Key, o.Remote.Addr+o.Offset+uint64(o.sent)
		request.Operand, request.Compare = o.Operand, o.Compare
		request.Segments = l.gather(o, request.Segments, segments, o.size)
		if o.sent < o.size {
			continue
		}
		if o.HasImmediate {
			o.asSend(request)
			request.Op = verbs.OpWriteImmediate
		}
		return true
	}
}

func (l *link) postFlush(o *op) bool {
	if l.lending > 0 {
		return false
	}
	if !o.split {
		o.split, o.barrier = true, l.slots.Posted()
	}
	if int32(l.slots.Completed()-o.barrier) >= 0 {
		return true
	}
	// Requests that went unsignalled need a signalled one behind them. An empty
	// Write takes no receive and names no memory.
	if l.home.batch.n == 0 && l.slots.Settled() && l.hasRoom(1) {
		l.add(verbs.OpWrite, 0, held{})
	}
	l.signalNext = true
	return false
}
