package endpoint

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// frames is the state of a managed queue pair.
type frames struct {
	credits flow.Credits
	// status is ours, and peerStatus the peer's latest.
	status, peerStatus path.Status
	// dataSent and dataReceived count the data frames, and wrap.
	dataSent, dataReceived uint32
	// early holds the frames that overtook the end of the handshake.
	early []path.Frame
	// controlBody waits for a control frame.
	controlBody []byte

	// starved means that a frame has waited for credit in this turn, and wasStarved
	// that the peer has not been told of one.
	starved, wasStarved bool
	// mustTell means that the header has news, and keepalive that an empty Write is due
	// unless something else is on its way.
	mustTell, keepalive bool
	// peerActive means that a frame has arrived since the last tick, and
	// bytesReceived is the provider's count at that tick.
	peerActive    bool
	bytesReceived uint64
	// repeatFor is how much longer a silent peer gets an empty Write at each tick.
	repeatFor time.Duration
	// broken drops what a peer sends after a violation, and gone means that the queue
	// pair has been destroyed.
	broken, gone bool
}

func (q *QP) managedSpec() device.Spec {
	return device.Spec{
		Sizes:   verbs.QPSizes{ReceiveDepth: min(q.cfg.MaxWindow, maxPrivateWindow) + flow.ControlReceives, ReceiveSegments: 1},
		Shared:  !q.cfg.Private,
		Buffers: flow.MinWindow + flow.ControlReceives,
		Refused: func(err error) {
			if q.endpoint != nil {
				q.broke(err)
			} else {
				q.events.Failed(err)
			}
		},
	}
}

func (q *QP) promiseReceives(done func(error)) {
	if q.dev.Committed() < flow.MinWindow+flow.ControlReceives {
		done(fmt.Errorf("the receive queues of %s are too short: %w", q.dev.Device().Info().Name, verbs.ErrQueueFull))
		return
	}
	if q.dev.Device().Committed() < fewBuffers {
		q.dev.Grow(min(firstWindow, q.cfg.MaxWindow) - flow.MinWindow)
	}
	q.credits = flow.NewCredits(q.dev.Committed() - flow.ControlReceives)
	q.dev.Promise(q.credits.Promised())
	done(nil)
}

// returnReceives keeps only the buffers of frames that have yet to be released.
func (q *QP) returnReceives() {
	q.gone = true
	q.dev.Shrink(q.dev.Committed() - q.credits.Held())
	q.dev.Device().Pool().Pin()
}

// AddCredits takes the credits of the peer's handshake, against which its frames are checked.
func (q *QP) AddCredits(credits int) { q.credits.Start(credits) }

// Credits returns the data frames that we may send, those that the peer may, and the
// receives that are kept for it.
func (q *QP) Credits() (ours, granted, window int) {
	return q.credits.Available(), q.credits.Outstanding(), q.credits.Window()
}

// Send implements path.Path.
func (q *QP) Send(kind wire.Kind, body []byte) bool {
	b, size := &q.shared.batch, wire.HeaderSize+len(body)
	if q.rings.pair != nil {
		sent, inRing := q.sendRecord(kind, body)
		if inRing {
			return sent
		}
	}
	if size > q.inline || q.credits.Available() == 0 || !q.hasRoom(1) {
		frame := q.reserveFrame(len(body))
		if frame != nil {
			q.Commit(kind, append(frame, body...))
		}
		return frame != nil
	}
	frame := b.inline[b.inlined][:size]
	copy(frame[wire.HeaderSize:], body)
	q.stampData(kind, frame)
	q.addInline(b, frame)
	return true
}

// Reserve implements path.Path.
func (q *QP) Reserve(size int) []byte {
	if q.rings.pair != nil {
		body, inRing := q.reserveRecord(size)
		if inRing {
			return body
		}
	}
	return q.reserveFrame(size)
}

func (q *QP) reserveFrame(size int) []byte {
	if q.credits.Available() == 0 {
		q.noteStall()
		return nil
	}
	if !q.hasRoom(1) {
		return nil
	}
	size = wire.HeaderSize + min(size, q.limits.FrameBody)
	frame := q.stage(size)
	if frame == nil {
		return nil
	}
	return frame[wire.HeaderSize:wire.HeaderSize:size]
}

func (q *QP) noteStall() {
	q.starved = true
	if !q.wasStarved {
		q.wasStarved = true
		q.countStall()
	}
}

// countStall records that sending has had to wait for the peer.
func (q *QP) countStall() {
	q.shared.totals.CreditStalls++
	q.counters.CreditStalls.Add(1)
}

// SendControl has a control frame sent, even if a data frame goes first.
func (q *QP) SendControl() {
	if q.controlBody == nil {
		q.controlBody = []byte{}
	}
}

// Cancel implements path.Path.
func (q *QP) Cancel() {
	q.rings.reserved = false
	q.unstage()
}

// Commit implements path.Path.
func (q *QP) Commit(kind wire.Kind, body []byte) {
	if q.rings.reserved {
		q.commitRecord(kind, len(body))
		return
	}
	size := wire.HeaderSize + len(body)
	q.stampData(kind, q.staged())
	q.addSend(size, 0, nil)
}

// commitOp is Commit for a frame of a message. It adds up to gather bytes of the op's slices
// to the body. A frame that gathers is reserved at full size.
func (q *QP) commitOp(kind wire.Kind, body []byte, op *Op, gather int) {
	if q.rings.reserved {
		q.commitOpRecord(kind, body, op, gather)
		return
	}
	var list [sendSegments]verbs.Segment
	before := op.Posted
	gathered := q.gather(op, list[:0], q.limits.Segments-1, gather)
	var waits *Op
	last := op.Posted == op.Size
	if last && kind != wire.Lend && (op.Done != nil || len(op.Local) > 0) {
		waits = op
	}
	q.stampData(kind, q.staged())
	request := q.addSend(wire.HeaderSize+len(body), op.Posted-before, waits)
	q.shared.batch.borrows = true
	request.Flags |= fenceOf(op, kind == wire.Packed || kind == wire.First)
	request.Segments = append(request.Segments, gathered...)
	if last {
		setExtras(request, op)
		q.rings.opNeedsQP = false
	}
	if kind == wire.Lend {
		q.rings.busy += framesPerLend
	}
}

// stampData writes the header of a data frame, with our latest state.
func (q *QP) stampData(kind wire.Kind, frame []byte) {
	h := wire.Header{Kind: kind, Flags: q.status.Flags, LendsDone: q.status.Fetched}
	if q.wasStarved {
		h.Flags |= wire.Starved
		q.starved, q.wasStarved = false, false
	}
	q.credits.StampData(&h)
	h.Put(frame)
	q.mustTell, q.rings.needsQP = false, false
	q.dataSent++
	q.sentNow++
	q.rings.busy++
	q.shared.loop.Sent()
}

// Announce implements path.Path.
func (q *QP) Announce(status path.Status) { q.status, q.mustTell = status, true }

// Greet has a frame sent even if the application has none.
func (q *QP) Greet() { q.mustTell = true }

// WriteUntilHeard sends an empty Write at each tick, until something arrives or the limit
// has passed.
func (q *QP) WriteUntilHeard(limit time.Duration) {
	if !q.Arrived() {
		q.repeatFor = limit
	}
}

// Flush implements path.Path.
func (q *QP) Flush(hints path.Hints) (idle bool) {
	if !q.sending {
		q.dropBatch()
		return false
	}
	if q.rings.pair != nil {
		q.rings.pair.Flush()
		if q.shared.sharedMemory.Churn > 0 {
			q.churnRings()
		}
		// No data frame on the queue pair will acknowledge the peer's heartbeat.
		hints.Waiting = true
	} else if q.rings.offers && !hints.Closing {
		q.considerRings()
	}
	if q.wantsWindow && !hints.Behind {
		q.widen()
	}
	// This tells the peer what no data frame has.
	if q.mustTell || q.controlBody != nil || q.credits.ShouldGrant() || (q.credits.OwesReply() && (hints.Waiting || q.starved || q.answersAtOnce())) {
		q.addControl()
	}
	if q.wantsUpdate && q.hasRoom(1) {
		q.addControl()
	}
	if q.keepalive && q.batch().n == 0 && q.slots.Settled() {
		q.addEmptyWrite()
	}
	q.starved, q.keepalive, q.wantsWindow = false, false, false
	if q.shared.batch.n > 0 || q.signalNext {
		q.submit(hints.Closing)
	}
	return hints.Closing && q.sending && q.slots.Settled() && !q.mustTell && q.exposed == 0
}

// answersAtOnce reports whether the peer may be waiting for the proof of its Writes. It is not
// once both directions have ended.
func (q *QP) answersAtOnce() bool {
	return q.limits.AnswersUpdates && q.status.Flags&q.peerStatus.Flags&wire.FinAck == 0
}

func (q *QP) addControl() {
	kind, allowed := q.credits.ControlKind()
	if !allowed || q.slots.Free() == 0 {
		return
	}
	size := wire.HeaderSize + len(q.controlBody)
	if q.resumeLink != nil {
		size += wire.TrailerSize
	}
	frame := q.stage(size)
	if frame == nil {
		return
	}
	frame = append(frame[:wire.HeaderSize], q.controlBody...)
	if q.resumeLink != nil {
		frame = q.resumeLink.AppendTrailer(frame)
	}
	h := wire.Header{Kind: kind, Flags: q.status.Flags, LendsDone: q.status.Fetched}
	q.credits.StampControl(&h)
	h.Put(frame)
	q.controlBody, q.mustTell = nil, false
	q.addSend(size, 0, nil)
	if kind == wire.Update {
		q.noteUpdate()
	} else {
		// It stands for a heartbeat, so an idle connection exchanges one Update and one Reply.
		q.endpoint.liveness.Sent()
	}
}

// Tick implements path.Path.
func (q *QP) Tick(elapsed time.Duration) (alive bool, err error) {
	// A queue that moves shows life, because the peer's heartbeats stop until our
	// acknowledgement has come through it.
	alive, err = q.checkSends(elapsed)
	if q.progress != nil {
		// The bytes that arrive are better evidence: the kernel of a stopped process
		// goes on taking ours.
		received := q.progress.BytesReceived()
		alive, q.bytesReceived = received != q.bytesReceived, received
	}
	// Such a peer must then receive some, while its bytes hold up our heartbeat.
	if q.repeatFor > 0 || q.mustTell && (alive || q.peerActive) && q.limits.Device.Transport == verbs.IWARP {
		q.keepalive = true
		q.events.Writable()
	}
	q.peerActive, q.repeatFor = false, max(q.repeatFor-elapsed, 0)
	q.measureUsage(elapsed)
	if q.rings.allowed {
		q.tickRings(elapsed)
	}
	return alive, err
}

var errImmediate = errors.New("sent immediate data")

// Received implements device.QPOwner.
func (q *QP) Received(buffer verbs.Segment, c *verbs.Completion, last bool) {
	if c.Status != verbs.StatusOK || q.broken {
		q.dev.Release(buffer)
		if c.Status != verbs.StatusOK {
			q.completionFailed(c)
		}
		return
	}
	var h wire.Header
	shrunk := 0
	err := h.Parse(buffer.Bytes)
	if c.Flags&verbs.HasImmediate != 0 {
		err = errImmediate
	} else if err == nil {
		shrunk, err = q.credits.Receive(&h)
	}
	if err != nil {
		q.dev.Release(buffer)
		q.violated(err)
		return
	}
	if h.Kind.IsData() && q.rings.pair != nil {
		// The records that were written before this frame go first.
		q.readRing()
	}
	f := &q.shared.frame
	f.Kind, f.Status, f.Body, f.Alone = h.Kind, path.Status{Flags: h.Flags, Fetched: h.LendsDone}, buffer.Bytes[wire.HeaderSize:], false
	if h.Kind.IsData() {
		f.Buffer = path.Buffer(buffer)
		q.noteArrival(h.Flags&wire.Starved != 0)
	} else {
		f.Buffer, f.Body = path.Buffer{}, q.shared.control[:copy(q.shared.control[:], f.Body)]
		q.dev.Release(buffer)
	}
	if shrunk > 0 {
		q.dev.Promise(q.credits.Promised())
		q.dev.Shrink(shrunk)
	}
	q.peerActive, q.repeatFor = true, 0
	q.peerInvalidated(c)
	if q.awaitsAck && q.credits.UpdateAcknowledged() {
		q.finishWrites(q.covered, nil)
		q.events.Writable()
	}
	switch {
	case q.endpoint == nil:
		q.keepEarly(*f)
	case h.Kind.IsData() && h.Kind != wire.Lend && q.rings.pair == nil:
		// Nothing is left to do for the rings after such a frame.
		q.peerStatus, f.Alone = f.Status, last && q.sending
		q.dataReceived++
		q.rings.busy++
		q.checkFrame(q.deliver(f))
	default:
		q.pass(f)
	}
}

func (q *QP) keepEarly(f path.Frame) {
	if !f.Kind.IsData() {
		f.Body = bytes.Clone(f.Body)
	}
	q.early = append(q.early, f)
	q.events.Writable()
}

// pass hands one of the queue pair's own frames on.
func (q *QP) pass(f *path.Frame) {
	// A layer may change the frame.
	kind, body := f.Kind, f.Body
	q.peerStatus = f.Status
	if kind.IsData() {
		q.dataReceived++
	}
	err := q.deliver(f)
	if err != nil {
		q.violated(err)
	} else if q.rings.allowed {
		q.noteFrameForRings(kind, body)
	}
}

func (q *QP) deliver(f *path.Frame) error {
	if q.layer != nil {
		return q.layer.Frame(f)
	}
	return q.endpoint.Frame(f)
}

func (q *QP) checkFrame(err error) {
	if err != nil {
		q.violated(err)
	}
}

func (q *QP) violated(err error) {
	q.broken = true
	q.events.Failed(cause.Protocol(err))
}

// Release implements path.Path. The buffer of a ring's record has only a number.
func (q *QP) Release(buffer path.Buffer) {
	if buffer.Bytes == nil {
		q.rings.pair.Release(buffer.Key)
		if q.rings.leaving {
			q.closeRingsIfDone()
		}
		return
	}
	q.dev.Release(verbs.Segment(buffer))
	q.credits.Release()
	if q.gone {
		q.dev.Shrink(1)
	} else if q.excess > 0 && q.credits.Shrink() {
		q.excess--
		q.dev.Shrink(1)
	}
}

// mayPin reports whether a frame can be spared beside those that are pinned already. Half
// the window is left, so that messages keep arriving. A pinned record would stop its ring.
func (q *QP) mayPin(buffer path.Buffer, pinned int) bool {
	return buffer.Bytes != nil && 2*(pinned+1) <= q.credits.Window() && !q.dev.Device().LowOnBuffers()
}
