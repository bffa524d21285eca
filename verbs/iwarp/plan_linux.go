package iwarp

import (
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp/internal/rdmap"
)

// cursor is a place between two FPDUs in all that a connection has to send.
// A batch is planned on a copy, since the socket may take only part of it.
type cursor struct {
	// request and response are the first of each kind not wholly sent.
	request, response *work
	// offset is how much is sent of the message under way, which is the response
	// if responding. Between messages, responding tells whose turn it was.
	offset     int
	responding bool
	// turn counts the bytes sent since responding last changed.
	turn int
	// reads counts our Reads that were sent and not answered.
	reads          uint16
	owesEmptyWrite bool
}

// plan fills the batch from c on, and reports whether it ran out of room.
func (q *streamQP) plan(b *batch, c *cursor) (full bool) {
	limit := min(maxPayload, (b.limit-frameOverhead)&^3)
	for {
		if c.offset == 0 {
			if c.owesEmptyWrite {
				if !b.fits(0) {
					return true
				}
				b.add(&emptyWrite, nil, 0)
				c.owesEmptyWrite = false
				b.frames = append(b.frames, frame{b.size, nil, *c})
			}
			request, response := q.nextRequest(c), c.response != nil
			if !request && !response {
				return false
			}
			// The two kinds take turns of whole messages, so that neither starves.
			if !request || !response || c.turn >= turnSize {
				c.responding, c.turn = response && (!request || !c.responding), 0
			}
		}
		w := c.request
		if c.responding {
			w = c.response
		}
		n := min(w.size-c.offset, limit)
		if w.op == verbs.OpRead {
			n = rdmap.ReadRequestSize
		}
		if !b.fits(n) {
			return true
		}
		switch {
		case c.responding:
			w.fault = q.planResponse(b, c, n)
			if w.fault != rdmap.None {
				return true
			}
		case !q.planRequest(b, c, n):
			w.status = verbs.StatusLocalProtection
			return true
		}
		c.turn = min(c.turn+n+frameOverhead, turnSize)
		b.frames = append(b.frames, frame{b.size, w, *c})
	}
}

// nextRequest carries out the requests at c that need no FPDU, and reports
// whether one that does may start.
func (q *streamQP) nextRequest(c *cursor) bool {
	for w := c.request; w != nil; w = w.next {
		switch {
		case w.done:
		case w.status != verbs.StatusOK, w.flags&verbs.Fence != 0 && c.reads > 0:
			return false
		case w.op == verbs.OpBind:
			w.done = q.bind(w.binding, w.key)
			if !w.done {
				w.status = verbs.StatusBind
				return false
			}
		case w.op == verbs.OpInvalidate:
			w.done = q.invalidate(w.key, false)
			if !w.done {
				w.status = verbs.StatusLocalOperation
				return false
			}
		default:
			return w.op != verbs.OpRead || c.reads < q.ord
		}
		c.request = w.next
	}
	return false
}

// readSinkKey is the STag that a Read's response must carry. It is made up for the
// request, so the peer learns no key to the sink, which may be scattered.
func (w *work) readSinkKey() uint32 { return w.msn | 1<<31 }

// planRequest adds the request's next FPDU, unless its memory is unusable.
func (q *streamQP) planRequest(b *batch, c *cursor, n int) bool {
	w := c.request
	h := rdmap.Header{MSN: w.msn, Offset: uint64(c.offset), Payload: n, Last: c.offset+n == w.size}
	switch w.op {
	case verbs.OpRead:
		return q.planRead(b, c)
	case verbs.OpWrite:
		h.Op, h.STag, h.Offset = rdmap.OpWrite, w.key, w.addr+h.Offset
	case verbs.OpSendInvalidate:
		h.Op, h.STag = rdmap.SendOpcode(w.flags&verbs.Solicited != 0, true), w.key
	default:
		h.Op = rdmap.SendOpcode(w.flags&verbs.Solicited != 0, false)
	}
	if !q.readable(w) || !b.add(&h, w.segments, c.offset) {
		return false
	}
	c.offset += n
	if h.Last {
		c.request, c.offset = w.next, 0
	}
	return true
}

func (q *streamQP) planRead(b *batch, c *cursor) bool {
	w := c.request
	if !q.domain.covers(w.segments, verbs.LocalWrite) {
		return false
	}
	request := rdmap.ReadRequest{SinkSTag: w.readSinkKey(), Size: uint32(w.size), SourceSTag: w.key, SourceOffset: w.addr}
	h := rdmap.Header{Op: rdmap.OpReadRequest, MSN: w.msn, Payload: rdmap.ReadRequestSize, Last: true}
	c.request = w.next
	c.reads++
	return b.add(&h, []verbs.Segment{{Bytes: request.Append(b.request[:0])}}, 0)
}

func (q *streamQP) planResponse(b *batch, c *cursor, n int) rdmap.Fault {
	w, sent := c.response, uint64(c.offset)
	source, fault := q.lent(w.key, w.addr+sent, uint64(n), &remoteRead)
	if fault != rdmap.None {
		return fault
	}
	h := rdmap.Header{Op: rdmap.OpReadResponse, STag: w.sinkKey, Offset: w.sinkAddr + sent, Payload: n, Last: c.offset+n == w.size}
	if !b.add(&h, []verbs.Segment{{Bytes: source}}, 0) {
		return rdmap.LocalFailure
	}
	c.offset += n
	if h.Last {
		c.response, c.offset = w.next, 0
	}
	return rdmap.None
}
