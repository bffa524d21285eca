package suite

import (
	"fmt"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// offer posts the requests, then spoils the slices that described them.
func (e *endpoint) offer(requests ...verbs.SendRequest) (int, error) {
	e.w.Helper()
	return attempt(e.n, func() (int, error) { return postSend(e.qp, requests) })
}

func postSend(qp verbs.QP, requests []verbs.SendRequest) (int, error) {
	lent := slices.Clone(requests)
	for i := range lent {
		lent[i].Segments = slices.Clone(lent[i].Segments)
	}
	taken, err := qp.PostSend(lent)
	for i := range lent {
		clear(lent[i].Segments)
	}
	clear(lent)
	return taken, accounted(taken, len(requests), err)
}

func accounted(taken, offered int, err error) error {
	if (err == nil) != (taken == offered) {
		return fmt.Errorf("took %d of %d requests, with the error %v", taken, offered, err) //nolint:errorlint // it must match nothing
	}
	return err
}

func (e *endpoint) post(requests ...verbs.SendRequest) {
	e.w.Helper()
	_, err := e.offer(requests...)
	e.w.require(err == nil, "%s: PostSend: %v", e.n.name, err)
}

// posts reports whether a request that needs a capability was posted.
func (e *endpoint) posts(what string, claimed bool, r verbs.SendRequest) bool {
	e.w.Helper()
	_, err := e.offer(r)
	return e.w.supported(what, claimed, err)
}

// perform posts one request and waits for its success.
func (e *endpoint) perform(r verbs.SendRequest) {
	e.w.Helper()
	e.post(r)
	e.completes(r)
}

func (e *endpoint) completes(r verbs.SendRequest) {
	e.w.Helper()
	op := r.Op
	switch op {
	case verbs.OpSendImmediate, verbs.OpSendInvalidate:
		op = verbs.OpSend
	case verbs.OpWriteImmediate:
		op = verbs.OpWrite
	default:
	}
	c := e.sends.succeeds(r.ID, op)
	e.w.require(c.QP == e.number, "a completion of QP %d names QP %d", e.number, c.QP)
}

func (e *endpoint) receive(id uint64, segments []verbs.Segment) {
	e.w.Helper()
	e.n.must("PostReceive", func() error {
		lent := []verbs.ReceiveRequest{{ID: id, Segments: slices.Clone(segments)}}
		taken, err := e.receiveQueue.PostReceive(lent)
		clear(lent[0].Segments)
		clear(lent)
		return accounted(taken, 1, err)
	})
}

const slot = 16

// receiveSlots posts count receives of slot bytes, with IDs from 0.
func (e *endpoint) receiveSlots(count int) *region {
	e.w.Helper()
	sink := e.n.blank(count * slot)
	for i := range count {
		e.receive(uint64(i), sink.span(i*slot, slot))
	}
	return sink
}

func (e *endpoint) received(id uint64, size int) verbs.Completion {
	e.w.Helper()
	c := e.receives.succeeds(id, verbs.OpReceive)
	e.w.require(int(c.Bytes) == size && c.QP == e.number, "got completion %+v, want %d bytes on QP %d", c, size, e.number)
	return c
}

// receivedShared expects a message of slot bytes in any receive that is not yet
// taken, and returns which.
func (e *endpoint) receivedShared(taken []bool) int {
	e.w.Helper()
	c := e.receives.next()
	e.w.require(c.Status == verbs.StatusOK && c.Op == verbs.OpReceive && int(c.Bytes) == slot && c.QP == e.number,
		"got completion %+v, want %d bytes received on QP %d", c, slot, e.number)
	e.w.require(c.ID < uint64(len(taken)) && !taken[c.ID], "receive %d completed, and was not posted", c.ID)
	taken[c.ID] = true
	return int(c.ID)
}

func send(id uint64, segments []verbs.Segment) verbs.SendRequest {
	return verbs.SendRequest{ID: id, Op: verbs.OpSend, Flags: verbs.Signalled, Segments: segments}
}

// slotSends makes count Sends of slot bytes, with IDs from 0.
func (n *node) slotSends(count int) ([]verbs.SendRequest, *region) {
	n.w.Helper()
	source := n.register(pattern(count*slot, 1), 0)
	requests := make([]verbs.SendRequest, count)
	for i := range requests {
		requests[i] = send(uint64(i), source.span(i*slot, slot))
	}
	return requests, source
}

// remote makes a request that names the peer's memory.
func remote(op verbs.Opcode, local []verbs.Segment, target *region, offset int) verbs.SendRequest {
	return verbs.SendRequest{
		ID: 1000 + uint64(offset), Op: op, Flags: verbs.Signalled, Segments: local,
		Key: target.remoteKey, RemoteAddr: target.addr + uint64(offset),
	}
}

// carries checks one message. Its arrival also proves that earlier Writes have
// been placed, which their own completions do not.
func (w *world) carries(from, to *endpoint, size int) {
	w.Helper()
	// The IDs use all 64 bits.
	const sendID, receiveID = 0xfedc_ba98_7654_3210, 0x8123_4567_89ab_cdef
	source, sink := from.n.register(pattern(size, size), 0), to.n.blank(size)
	to.receive(receiveID, sink.whole())
	from.perform(send(sendID, source.whole()))
	c := to.received(receiveID, size)
	w.require(c.Flags == 0, "a plain Send arrived with flags %#x", c.Flags)
	w.wantBytes("the message", sink.contents(), source.mem)
}

func (w *world) works(client, server *endpoint) {
	w.Helper()
	w.carries(client, server, 24)
	w.carries(server, client, 40)
}
