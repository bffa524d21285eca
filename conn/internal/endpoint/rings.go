package endpoint

import (
	"bytes"
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/ring"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

const (
	// A connection is offered rings when it has had busyFrames, of which a quarter are
	// forgotten each usagePeriod. By then the queue pair has cost about as much as making
	// rings does. It gives them back after restTime without a frame.
	busyFrames = 16
	restTime   = 5 * time.Second
	// framesPerLend is what a lent message counts for.
	framesPerLend = busyFrames / 4
	// offerTime is how long an offer waits for its rings.
	offerTime = 2 * time.Second
	// The time from a failure to the next offer doubles, between these two.
	firstHoldOff = time.Second
	maxHoldOff   = time.Minute
	// fragmentSize lets the reader copy one part of a large message while the writer
	// copies the next.
	fragmentSize = 32 << 10
)

// rings is the shared memory beside a queue pair, which stays for control frames, one-sided
// work and the close.
//
// Each frame takes whichever way suits it. A record in the ring says how many data frames
// the queue pair had carried before it, and the ring is read before each of the queue pair's
// frames. So order is kept without a frame to announce a switch, and a switch never waits.
type rings struct {
	pair *ring.Pair
	// offer is ours, and offered the peer's.
	offer   *ring.Offer
	offered []byte
	// allowed means that both ends have agreed to try, and offers that this one makes the offers.
	allowed, offers bool
	// inUse means that the pair is attached at both ends, and leaving that we write no more.
	inUse, leaving bool
	// abandoned means that nothing more is read either.
	abandoned bool
	// reserved means that the reservation is in the ring, and stalled that a wait for room
	// has been counted.
	reserved, stalled bool
	// needsQP means that the next frame must be ordered with the queue pair's work, and
	// opNeedsQP the same of every frame of a message.
	needsQP, opNeedsQP bool

	busy int
	// idle is the time since the last record, or since the offer.
	idle, holdOff, nextHoldOff time.Duration
}

// churns reports, now and then, that a test wants the rings stirred up.
func (q *QP) churns(oneIn int) bool { return oneIn > 0 && q.shared.loop.Random().IntN(oneIn) == 0 }

func (q *QP) ringUser() ring.User {
	return ring.User{Poll: q.answerDoorbell, Encrypted: q.endpoint.secure != nil}
}

func (q *QP) considerRings() {
	r := &q.rings
	busy := r.busy >= busyFrames || (r.busy > 0 && q.shared.sharedMemory.Churn > 0)
	if !busy || r.offer != nil || r.holdOff > 0 {
		return
	}
	offer, err := q.shared.rings.Offer(q.ringUser(), func(pair *ring.Pair) {
		r.offer, r.pair = nil, pair
		q.pollRings()
	})
	switch {
	case err == nil:
		r.offer, r.idle, q.controlBody = offer, 0, offer.Body
	case !errors.Is(err, ring.ErrBusy):
		q.stayOffRings(err)
	}
}

// noteFrameForRings follows each frame that has come through the queue pair.
func (q *QP) noteFrameForRings(kind wire.Kind, body []byte) {
	r := &q.rings
	switch {
	case !kind.IsData():
		if !r.offers && ring.IsOffer(body) {
			r.offered = bytes.Clone(body)
			q.acceptOffer()
		}
	case r.pair != nil:
		q.pollRings()
	case kind == wire.Lend:
		r.busy += framesPerLend
	default:
		r.busy++
	}
}

// acceptOffer waits until the rings before are gone.
func (q *QP) acceptOffer() {
	r := &q.rings
	if r.offered == nil || r.pair != nil || !q.sending {
		return
	}
	body := r.offered
	r.offered = nil
	pair, err := q.shared.rings.Accept(body, q.ringUser())
	if err != nil {
		q.stayOffRings(err)
		return
	}
	r.pair, r.idle = pair, 0
}

var errNoRings = errors.New("the peer sent no rings; its log may say why")

func (q *QP) stayOffRings(why error) {
	r := &q.rings
	if q.shared.sharedMemory.Churn == 0 {
		r.holdOff = max(firstHoldOff, r.nextHoldOff)
		r.nextHoldOff = min(2*r.holdOff, maxHoldOff)
	}
	q.shared.loop.Logger().Debug("a connection stays off shared memory", "error", why)
}

func (q *QP) tickRings(elapsed time.Duration) {
	r := &q.rings
	r.holdOff = max(0, r.holdOff-elapsed)
	r.idle += elapsed
	switch {
	case r.offer != nil && r.idle > offerTime:
		r.offer.Cancel()
		r.offer = nil
		q.stayOffRings(errNoRings)
	case r.pair == nil:
	case r.idle >= restTime || (!r.inUse && r.idle > offerTime) || r.leaving:
		// A ring whose doorbell has failed is read only here, and with the queue pair's frames.
		q.leaveRings()
		q.pollRings()
	}
}

// writesRing reports whether frames can take the ring now.
func (q *QP) writesRing() bool { return q.rings.inUse && !q.rings.leaving }

// takesRing reports whether the next frame may. One without a body must follow everything.
func (q *QP) takesRing(size int) bool {
	r := &q.rings
	return size > 0 && r.inUse && !r.leaving && !r.needsQP && !r.opNeedsQP && q.sending
}

// sendRecord is Send, if the frame is to take the ring.
func (q *QP) sendRecord(kind wire.Kind, body []byte) (sent, inRing bool) {
	r := &q.rings
	if q.takesRing(len(body)) && q.shared.sharedMemory.Churn == 0 && r.pair.TryWrite(kind, body, q.dataSent) {
		q.noteRecord()
		return true, true
	}
	record, inRing := q.reserveRecord(len(body))
	if record != nil {
		q.commitRecord(kind, copy(record[:len(body)], body))
	}
	return record != nil, inRing
}

// reserveRecord is Reserve, if the frame is to take the ring.
func (q *QP) reserveRecord(size int) (body []byte, inRing bool) {
	r := &q.rings
	if !q.takesRing(size) || q.churns(q.shared.sharedMemory.Churn) {
		return nil, false
	}
	if size > ring.SmallBody {
		whole := min(size, q.limits.FrameBody)
		size = min(size, max(fragmentSize, whole))
		size = min(size, r.pair.Capacity(size))
		if size < whole {
			return nil, false
		}
	}
	body = r.pair.Reserve(size)
	r.reserved = body != nil
	if body == nil && !r.stalled {
		r.stalled = true
		q.countStall()
	}
	return body, true
}

func (q *QP) commitRecord(kind wire.Kind, size int) {
	q.rings.pair.Commit(kind, size, q.dataSent)
	q.noteRecord()
}

func (q *QP) noteRecord() {
	q.rings.reserved, q.rings.stalled, q.rings.idle = false, false, 0
	q.shared.loop.Sent()
}

func (q *QP) commitOpRecord(kind wire.Kind, body []byte, op *Op, gather int) {
	for end := len(body) + gather; op.Posted < op.Size && len(body) < end; {
		body = append(body, op.TakeSlice(end-len(body)).Bytes()...)
	}
	q.commitRecord(kind, len(body))
	// It must not be done before the ops that were given earlier.
	if op.Posted == op.Size && op.Done != nil && q.slots.Oldest() != nil {
		q.slots.HoldWithNewest(held{op: op.Ref()})
	}
}

// churnRings leaves them now and then, for a test.
func (q *QP) churnRings() {
	churn := q.shared.sharedMemory.Churn
	if q.rings.inUse && q.churns(churn*churn) {
		q.leaveRings()
		q.closeRingsIfDone()
	}
}

// answerDoorbell is pollRings, where a record that no other follows may run to completion.
func (q *QP) answerDoorbell() {
	r, f := &q.rings, &q.shared.frame
	if !q.writesRing() || !q.endpoint.caughtUp || !r.pair.Calm() || !q.nextRecord(f) {
		q.pollRings()
		return
	}
	alone := q.sending && !r.pair.HasNews(q.dataReceived)
	f.Alone = alone
	q.passRecord(f)
	if !alone {
		q.pollRings()
	}
}

// pollRings takes what is new in both rings.
func (q *QP) pollRings() {
	r := &q.rings
	if !r.inUse && r.pair.Attached() {
		r.inUse, r.idle, r.nextHoldOff = true, 0, 0
		q.endpoint.ringsChanged(1)
	}
	if r.pair.HasRoom() {
		q.events.Writable()
	}
	q.readRing()
	if r.pair != nil && (r.leaving || r.pair.Ending()) {
		q.leaveRings()
		q.closeRingsIfDone()
	}
}

// readRing hands over the records that are due.
func (q *QP) readRing() {
	r, f := &q.rings, &q.shared.frame
	for r.pair != nil && r.pair.HasNews(q.dataReceived) && q.nextRecord(f) {
		q.passRecord(f)
	}
}

// nextRecord reports whether one was due, which it has put in f.
func (q *QP) nextRecord(f *path.Frame) bool {
	r := &q.rings
	if r.abandoned {
		return false
	}
	record, err := r.pair.Read(q.dataReceived)
	if record.Kind == 0 {
		q.checkRecord(err)
		return false
	}
	r.idle = 0
	f.Kind, f.Status, f.Body, f.Buffer = record.Kind, q.peerStatus, record.Body, path.Buffer{Key: record.Number}
	f.Alone = false
	return true
}

func (q *QP) passRecord(f *path.Frame) { q.checkRecord(q.deliver(f)) }

func (q *QP) checkRecord(err error) {
	if err != nil {
		q.abandonRings(err)
	}
}

func (q *QP) abandonRings(violation error) {
	q.rings.abandoned = true
	q.events.Failed(cause.Protocol(violation))
}

// leaveRings sends later frames through the queue pair, and asks the peer to do so too.
func (q *QP) leaveRings() {
	r := &q.rings
	if !r.leaving {
		r.leaving = true
		r.pair.Leave()
		// Whatever waits for room tries again.
		q.events.Writable()
	}
}

// closeRingsIfDone gives them back once neither side writes and all has been released.
func (q *QP) closeRingsIfDone() {
	r := &q.rings
	if !r.leaving || r.pair.Held() || (!r.abandoned && !r.pair.PeerLeft()) {
		return
	}
	r.pair.Close()
	wasInUse := r.inUse
	r.pair, r.busy, r.inUse, r.leaving, r.abandoned = nil, 0, false, false, false
	if wasInUse {
		q.endpoint.ringsChanged(-1)
	}
	q.acceptOffer()
}

// stopRings takes in what is left in the ring of a queue pair that is gone. The rings go
// when the last of it has been released.
func (q *QP) stopRings() {
	r := &q.rings
	if r.offer != nil {
		r.offer.Cancel()
		r.offer = nil
	}
	q.readRing()
	if r.pair != nil {
		r.abandoned = true
		q.leaveRings()
		q.closeRingsIfDone()
	}
}

func (e *Endpoint) ringsChanged(by int) {
	e.ringsInUse += by
	if e.ringsInUse == 0 || e.ringsInUse == by {
		e.owner.PathChanged(by > 0)
	}
}

// SharesMemory reports whether the messages take rings now.
func (e *Endpoint) SharesMemory() bool { return e.ringsInUse > 0 }
