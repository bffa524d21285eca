package endpoint

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// A long delivery that wakes goroutines goes in parts, so that the peer can work on what
// the first of them send while the others run. A part costs a write, so it has a quarter
// of the messages and at least minPart, and is worthwhile only with minRest behind it.
const (
	partsPerDelivery = 4
	minPart          = 16
	minRest          = 12
)

// receiver is the state of the peer's direction. Data frames wait in arrived, each
// holding its credit, until they can be taken in. Messages then wait in ready.
type receiver struct {
	arrived, ready fifo.Queue[arrival]
	reassembly
	turn flow.Turn
	// next and pin belong to the frame that is being delivered: where its first undelivered
	// message begins, and what retained ones hold of it. The frame is direct, or else the
	// head of ready.
	next   int
	pin    *pinnedFrame
	direct *path.Frame
	// caughtUp means that an open connection has nothing waiting to be delivered.
	caughtUp bool
	// small counts the messages of the Packed frames in ready.
	small int
	// retained is what counts against Config.MaxRetained, and pinned counts the frames
	// that it holds.
	retained, pinned int
	// peerFlags are those of the latest frame.
	peerFlags  wire.Flags
	finArrived bool
	// owesProgress means that a peer which is closing has yet to hear of our work.
	owesProgress bool
	// interrupted means that this turn's delivery has given way, and that another follows.
	interrupted bool
	// ending lets what has arrived through in spite of any pause, since no more will come.
	ending, discarding bool
	inCallback         bool
	// deliversFirst tells who got the first use of the backlog's latest room.
	deliversFirst bool
}

// arrival is a data frame, or in ready also a large message.
type arrival struct {
	body   []byte
	buffer path.Buffer
	large  *largeMessage
	kind   wire.Kind
	// delivered means that it has nothing left for the application.
	delivered bool
}

// Violations by the peer.
var (
	errAfterFin  = errors.New("sent data after closing")
	errEarlyAck  = errors.New("acknowledged a close that was not sent")
	errOversized = errors.New("sent a message over the limit")
	errFragment  = errors.New("sent the fragments of a message out of turn")
	errLend      = errors.New("lent a message although Reads were not agreed")
)

// Frame implements path.Events. The status counts at once, whatever is paused.
func (e *Endpoint) Frame(f *path.Frame) error {
	hasNews := f.Status.Flags&^wire.Starved != e.peerFlags || f.Status.Fetched != e.fetched
	if f.Alone && e.caughtUp && !hasNews && f.Kind == wire.Packed && len(f.Body) > 0 && e.job.Enter() {
		if e.countRecords(f.Body) == nil {
			e.runToCompletion(f)
			return nil
		}
		e.job.Leave()
	}
	if f.Kind.IsData() {
		// Small messages that wait behind nothing are taken in at once.
		queue := &e.arrived
		if f.Kind == wire.Packed && queue.Len() == 0 && !e.midMessage() && !e.discarding && e.countRecords(f.Body) == nil {
			queue = &e.ready
		}
		e.caughtUp = false
		a := queue.Extend()
		a.kind, a.buffer, a.body = f.Kind, f.Buffer, f.Body
		if e.finArrived {
			return e.violation(errAfterFin)
		}
		e.finArrived = f.Kind == wire.Fin
	}
	e.liveness.Heard()
	e.job.Schedule()
	if hasNews {
		return e.noteStatus(f.Status)
	}
	return nil
}

func (e *Endpoint) violation(err error) error {
	e.discarding = true
	return err
}

func (e *Endpoint) noteStatus(status path.Status) error {
	if status.Flags&wire.FinAck != 0 {
		if !e.finSent {
			return e.violation(errEarlyAck)
		}
		e.finAcked = true
	}
	if (status.Flags^e.peerFlags)&wire.Progress != 0 {
		e.progress++
	}
	e.peerFlags = status.Flags &^ wire.Starved
	return e.noteFetched(status.Fetched)
}

func (e *Endpoint) countRecords(body []byte) error {
	messages, largest, err := wire.CountRecords(body)
	if err != nil {
		return err
	}
	if largest > e.limits.MaxMessage {
		return errOversized
	}
	e.small += messages
	e.counters.addReceived(e.shared.totals, messages, len(body)-messages*wire.RecordOverhead)
	return nil
}

func (e *Endpoint) beginDelivery() {
	e.turn.Begin()
	e.interrupted = false
}

// unpaused reports whether the next message may be delivered.
func (e *Endpoint) unpaused() bool {
	reasons := Reason(e.backlog.reasons.Load())
	return (reasons == 0 || (e.ending && reasons&Aborted == 0)) && !e.discarding
}

// extendTurn follows a Spend that has failed, and reports whether one more message may be
// delivered after all.
func (e *Endpoint) extendTurn() bool {
	delivered := e.turn.Delivered()
	partOver := delivered >= max(minPart, (delivered+e.small)/partsPerDelivery) && e.small >= minRest && !e.ending
	switch {
	case e.interrupted:
	case partOver && e.job.GiveWay():
	case e.turn.Extend(e.shared.loop.Elapsed()):
		return e.turn.Spend()
	default:
		e.job.Schedule()
	}
	e.interrupted = true
	return false
}

// deliver takes in what has arrived, and hands over what it may in this turn. The answers
// need not wake the loop, because send follows.
func (e *Endpoint) deliver() {
	if e.raw {
		e.deliverRaw()
		return
	}
	for begun := false; !e.discarding; {
		if e.ready.Len() > 0 && e.ready.Front().deliverable() {
			if begun {
				e.sendEarly()
			} else {
				e.backlog.turn.Store(delivering)
			}
			begun = true
			if e.deliverFirst() {
				continue
			}
		}
		if e.arrived.Len() == 0 || e.interrupted || !e.takeInFirst() {
			return
		}
	}
}

func (a *arrival) deliverable() bool { return a.large == nil || a.large.complete() }

// deliverFirst reports whether it got through the head of ready.
func (e *Endpoint) deliverFirst() bool {
	a := e.ready.Front()
	if a.kind != wire.Packed || len(a.body) == 0 {
		return e.deliverOther(a)
	}
	if !e.deliverRecords(a.body) {
		return false
	}
	e.dropFirst(a)
	return true
}

// deliverRecords reports whether it got through a Packed frame. It moves past each message
// before the application sees it, because that call may never return.
func (e *Endpoint) deliverRecords(body []byte) bool {
	first := e.next
	e.inCallback = true
	for e.next < len(body) && e.unpaused() && (e.turn.Spend() || e.extendTurn()) {
		var message []byte
		message, e.next = wire.RecordAt(body, e.next)
		e.small--
		e.OnMessage(message)
	}
	e.inCallback = false
	if e.next > first {
		e.noteIntake()
	}
	return e.next == len(body)
}

// runToCompletion is Frame and a turn in one, where the frame was found. What it cannot
// finish joins ready, for a turn of the usual kind.
func (e *Endpoint) runToCompletion(f *path.Frame) {
	e.liveness.Heard()
	e.beginDelivery()
	e.backlog.turn.Store(delivering)
	e.direct = f
	returned := false
	defer func() {
		if !returned {
			e.postpone()
			e.shared.loop.Recovered("a callback", recover(), e.owner.CallbackFailed)
		}
	}()
	if !e.deliverRecords(f.Body) {
		returned = true
		e.postpone()
		return
	}
	e.direct = nil
	e.releaseDelivered(f.Buffer)
	if e.running() && !e.job.Queued() {
		e.send()
	}
	e.job.Leave()
	returned = true
}

// postpone leaves the rest of runToCompletion to a turn.
func (e *Endpoint) postpone() {
	f := e.direct
	if f != nil {
		e.ready.Push(arrival{kind: f.Kind, body: f.Body, buffer: f.Buffer})
	}
	e.direct, e.caughtUp = nil, false
	e.job.Leave()
	e.job.Schedule()
}

func (e *Endpoint) deliverOther(a *arrival) bool {
	switch {
	case a.delivered:
	case a.kind == wire.Packed:
		a.delivered = true
		e.closeRequested()
	case a.kind == wire.Fin:
		a.delivered = true
		e.peerClosed()
	case e.unpaused() && (e.turn.Spend() || e.extendTurn()):
		e.noteIntake()
		a.delivered, e.inCallback = true, true
		e.OnMessage(a.large.buffer.Bytes[:a.large.size:a.large.size])
		e.inCallback = false
	default:
		return false
	}
	e.dropFirst(a)
	return true
}

// dropFirst removes the head of ready.
func (e *Endpoint) dropFirst(a *arrival) {
	if a.large != nil {
		e.dropLarge(a.large)
	} else {
		e.releaseDelivered(a.buffer)
	}
	e.ready.Drop()
}

// releaseDelivered ends the delivery of a frame.
func (e *Endpoint) releaseDelivered(buffer path.Buffer) {
	e.next = 0
	switch {
	case e.pin != nil:
		e.pin.unref()
		e.pin = nil
	case e.layer != nil:
		e.layer.Release(buffer)
	default:
		e.qp.Release(buffer)
	}
}

func (e *Endpoint) release(buffer path.Buffer) {
	if e.layer != nil {
		e.layer.Release(buffer)
	} else {
		e.qp.Release(buffer)
	}
}

// takeInFirst moves the oldest frame on, unless it is part of a large message that must
// wait for memory.
func (e *Endpoint) takeInFirst() bool {
	taken, err := e.takeIn(e.arrived.Front())
	if err != nil {
		e.Failed(cause.Protocol(e.violation(err)))
	}
	return taken
}

func (e *Endpoint) takeIn(a *arrival) (taken bool, err error) {
	if (a.kind == wire.More) != e.midMessage() {
		return false, errFragment
	}
	switch {
	case a.kind == wire.Packed || a.kind == wire.Fin:
		if a.kind == wire.Packed {
			err = e.countRecords(a.body)
		}
		if err == nil {
			e.ready.Push(e.arrived.Pop())
		}
		return err == nil, err
	case e.Parts != nil && a.kind != wire.Lend:
		taken, err = e.passPart(a)
	case a.kind == wire.More:
		taken, err = e.fill(e.filling, a.body)
	default:
		taken, err = e.beginLarge(a)
	}
	if taken {
		e.release(e.arrived.Pop().buffer)
	}
	return taken, err
}

// dropUndelivered comes when the device has let go of all memory.
func (e *Endpoint) dropUndelivered() {
	for e.ready.Len() > 0 {
		e.dropFirst(e.ready.Front())
	}
	for e.arrived.Len() > 0 {
		e.release(e.arrived.Pop().buffer)
	}
	e.cancelStart()
	e.unfinished, e.filling = nil, nil
}
