package datagram

import (
	"fmt"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// outbox is the datagrams that have their address handles.
type outbox struct {
	ready fifo.Queue[*outgoing]
	// posted is what the device has. The tags count up from oldest.
	posted fifo.Queue[postedSend]
	oldest uint32

	// The batch that is being posted.
	taken    []*outgoing
	requests []verbs.SendRequest
	segments [sendDepth]verbs.Segment
}

// postedSend is what a datagram holds until its completion.
type postedSend struct {
	handle *handle
	// buffer is empty if the datagram went inline.
	buffer verbs.Segment
	size   int
}

// flush posts as much of the backlog as the device has room for, in one batch.
func (l *link) flush() {
	e, out := l.endpoint, &l.outbox
	if e.takeQueued(l.handles.route) {
		l.work.Schedule()
	}
	out.taken, out.requests = out.taken[:0], out.requests[:0]
	for out.ready.Len() > 0 && out.posted.Len() < l.qp.Sizes().SendDepth && l.stage(*out.ready.Front()) {
		out.taken = append(out.taken, out.ready.Pop())
	}
	n := len(out.requests)
	if n > 0 {
		out.requests[n-1].Flags |= verbs.Signalled
		_, err := l.qp.PostSend(out.requests)
		e.recycle(out.taken...)
		if err != nil {
			l.Failed(fmt.Errorf("post datagrams: %w", err))
			return
		}
	}
	if e.checkRoom() && l.draining && out.posted.Len() == 0 {
		e.stop()
	}
}

// stage adds a datagram to the batch, unless the pool has no buffer for it.
func (l *link) stage(o *outgoing) bool {
	out := &l.outbox
	i := len(out.requests)
	send := postedSend{handle: o.handle, size: len(o.payload)}
	request := verbs.SendRequest{
		ID: l.qp.SendID(out.oldest + uint32(out.posted.Len())), To: o.handle.address, Segments: out.segments[i : i+1],
	}
	if send.size <= l.qp.Sizes().Inline {
		request.Flags, out.segments[i] = verbs.Inline, verbs.Segment{Bytes: o.payload}
	} else {
		var ok bool
		send.buffer, ok = l.qp.SendBuffer()
		if !ok {
			return false
		}
		out.segments[i] = verbs.Segment{Bytes: send.buffer.Bytes[:copy(send.buffer.Bytes, o.payload)], Key: send.buffer.Key}
	}
	if l.device.Capabilities.Immediate {
		// rdma-core's udaddy replies to the QP that the immediate data names.
		request.Op, request.Immediate = verbs.OpSendImmediate, l.qp.Number()
	}
	o.handle = nil
	out.requests = append(out.requests, request)
	out.posted.Push(send)
	return true
}

// Sent implements device.QPOwner. A completion stands for the sends before it
// too, which succeeded, or they would have had their own.
func (l *link) Sent(tag uint32, c *verbs.Completion) {
	out := &l.outbox
	before := tag - out.oldest
	if before < uint32(out.posted.Len()) {
		for range before {
			l.retire(true)
		}
		l.retire(c.Status == verbs.StatusOK)
	}
	if c.Status != verbs.StatusOK {
		l.Failed(c.Err())
	} else if out.ready.Len() > 0 || l.draining {
		l.work.Schedule()
	}
}

// retire ends the oldest send, which the device has let go of.
func (l *link) retire(sent bool) {
	e, send := l.endpoint, l.outbox.posted.Pop()
	l.outbox.oldest++
	send.handle.release()
	if send.buffer.Bytes != nil {
		l.qp.PutSendBuffer(send.buffer)
	}
	if !sent {
		e.countDrops(&e.counts.sendDrops, 1)
		return
	}
	metrics := e.host.Metrics()
	metrics.MessagesSent++
	metrics.BytesSent += int64(send.size)
	e.counts.sent.Add(1)
}
