package device

import (
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// lastWQEWait bounds the wait for an event that not every driver raises.
const lastWQEWait = 250 * time.Millisecond

// fairSendBuffers is how many send buffers a QP gets even when the pool is low.
const fairSendBuffers = 2

// QPOwner is the owner of a QP. Its methods may be called until Close is done,
// and must not call Drain. A completion is valid only during the call.
type QPOwner interface {
	// Sent reports the send-queue request that has the tag.
	Sent(tag uint32, c *verbs.Completion)
	// Received hands over a pooled buffer, also on failure, for Release. With last, no
	// other completion of the QP follows it, and it may enter a job and never return.
	Received(buffer verbs.Segment, c *verbs.Completion, last bool)
	// ReceivedOwn reports a receive that has an OwnID.
	ReceivedOwn(tag uint32, c *verbs.Completion)
	// Wake says that SendBuffer is worth trying again.
	Wake()
	// Failed says that the QP or its device is lost. It may be said often.
	Failed(cause error)
}

// QP is a queue pair in a group.
type QP struct {
	verbs.QP
	id       verbs.ID
	path     verbs.Path
	group    *group
	qpOwner  QPOwner
	receives *Receives
	// limiter is the QP, if it is one and shares its receives.
	limiter verbs.ReceiveLimiter
	sizes   verbs.QPSizes
	serial  uint64
	number  uint32
	// order counts the device's QPs as they join.
	order uint64

	committed, promised, sendBuffers int
	waitsForBuffer, sawLastWQE       bool
	onLastWQE                        func()
}

// Device returns the QP's device.
func (q *QP) Device() *Device { return q.group.device }

// Sizes are the capacities that the owner may use.
func (q *QP) Sizes() verbs.QPSizes { return q.sizes }

// SendID makes the ID of a send-queue request.
func (q *QP) SendID(tag uint32) uint64 { return send | q.serial | uint64(tag) }

// OwnID makes the ID of a receive that the owner posts itself.
func (q *QP) OwnID(tag uint32) uint64 { return ownReceive | q.serial | uint64(tag) }

func (q *QP) sharing() bool { return q.receives != nil && q.receives.shared }

// Committed is the number of pooled receive buffers that are the QP's.
func (q *QP) Committed() int { return q.committed }

// Grow commits up to n more buffers, leaving room for newcomers, and returns
// how many.
func (q *QP) Grow(n int) int {
	n = q.receives.grow(n)
	q.committed += n
	return n
}

// Shrink gives up n buffers that are neither promised nor held.
func (q *QP) Shrink(n int) {
	q.committed -= n
	q.receives.uncommit(n)
}

// Promise makes sure that total receives are posted for this QP's peer, and
// where the provider can, that the peer takes no more. It must not pass the
// commitment less the buffers held.
func (q *QP) Promise(total int) {
	if total != q.promised {
		q.changePromise(total)
	}
}

func (q *QP) changePromise(total int) {
	if q.receives.closed {
		// Nothing more can be posted, and no grant will reach the peer.
		return
	}
	change := total - q.promised
	q.promised, q.receives.widest = total, max(q.receives.widest, total)
	q.receives.promise(change)
	if q.limiter != nil {
		q.limiter.AllowReceives(change)
	}
}

// Release returns a received buffer. After Close, the buffers still held are
// all that remains of the commitment: Release and then Shrink for each.
func (q *QP) Release(buffer verbs.Segment) { q.receives.release(buffer) }

// SendBuffer takes a buffer from the pool. If it fails, Wake follows or one of
// the QP's own sends completes.
func (q *QP) SendBuffer() (verbs.Segment, bool) {
	d := q.Device()
	keep := 0
	if q.sendBuffers >= fairSendBuffers {
		keep = d.sendReserve / 2
	}
	buffer, ok := d.get(keep)
	if ok {
		q.sendBuffers++
	} else if keep == 0 && !q.waitsForBuffer {
		q.waitsForBuffer = true
		d.bufferWaiters.Push(q)
	}
	return buffer, ok
}

// PutSendBuffer returns what SendBuffer gave.
func (q *QP) PutSendBuffer(buffer verbs.Segment) {
	q.sendBuffers--
	q.Device().put(buffer)
}

// Drain delivers every completion that has arrived.
func (q *QP) Drain() { q.group.drain() }

// Quiesce fails the QP and calls done, perhaps at once, when it will take no
// more shared receives and its completions have been delivered. Destroying it
// sooner can lose an SRQ's buffers.
func (q *QP) Quiesce(done func()) {
	if q.Device().gone {
		done()
		return
	}
	q.Fail(func(err error) { q.awaitLastWQE(err == nil, done) })
}

func (q *QP) awaitLastWQE(failed bool, done func()) {
	d := q.Device()
	if q.sawLastWQE || d.gone || !failed || !q.sharing() || !d.info.Capabilities.LastWQE {
		q.Drain()
		done()
		return
	}
	timer := d.hub.loop.NewTimer(q.lastWQE)
	timer.Reset(lastWQEWait)
	q.onLastWQE = func() {
		timer.Stop()
		q.Drain()
		done()
	}
}

func (q *QP) lastWQE() {
	q.sawLastWQE = true
	done := q.onLastWQE
	if done != nil {
		q.onLastWQE = nil
		q.Device().hub.loop.Defer(done)
	}
}

// Close destroys the QP and its ID. When done runs, the device has let go of
// every buffer. The owner then returns those that it holds, and Shrinks the
// commitment to nothing.
func (q *QP) Close(done func()) {
	g := q.group
	if q.receives != nil && !q.sharing() {
		// A worker may be destroying the queue from here on.
		q.receives.closed = true
	}
	g.device.hub.CloseID(q.id, func() {
		// Some drivers leave a destroyed QP's completions in the CQ.
		g.drain()
		finish := func() {
			done()
			g.leave(q)
			g.device.wakeBufferWaiters()
		}
		if q.receives != nil {
			q.receives.promise(-q.promised)
			q.promised = 0
		}
		if q.receives == nil || q.sharing() {
			finish()
		} else {
			q.receives.close(finish)
		}
	})
}
