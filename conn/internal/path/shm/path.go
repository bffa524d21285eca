// Package shm moves the frames of a busy connection between two processes of one host
// through a ring in shared memory each way. The queue pair stays, for control frames,
// one-sided work and the close.
//
// Each frame takes whichever path suits it. A record in the ring says how many data
// frames the queue pair had carried before it, and the ring is read before each of the
// queue pair's frames. So order is kept without a frame to announce a switch, and a
// switch never waits. Everything here is for the loop alone.
package shm

import (
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/qp"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
)

const (
	// A connection that has busyFrames frames within a usagePeriod is offered rings,
	// which it gives back after restTime without one.
	busyFrames  = 100
	usagePeriod = time.Second
	restTime    = 5 * time.Second
	// retryAfter follows an offer that has failed.
	retryAfter = time.Minute
	// fragmentSize lets the reader copy one part of a large message while the writer
	// copies the next.
	fragmentSize = 32<<10 - recordHeader
)

// Config describes one end of a connection.
type Config struct {
	// Offers marks the end that makes the offers.
	Offers bool
	// Lends means that large messages go by Read even while there are rings.
	Lends bool
	// Encrypted means that the frames hold TLS records.
	Encrypted bool
	// Changed is told when the rings come and go.
	Changed func(inUse bool)
}

// Path is a queue pair's path with rings beside it. It takes that path's events.
type Path struct {
	*qp.Path
	shared *Shared
	cfg    Config
	events path.Events
	rings  *rings
	// cancel ends a meeting that is under way.
	cancel func()

	// sent and received count the queue pair's data frames.
	sent, received uint32
	// inRing means that the reservation is there.
	inRing bool
	// needsQP means that the next frame must be ordered with the queue pair's work, and
	// opNeedsQP the same of every frame of a message.
	needsQP, opNeedsQP bool
	// status is the peer's latest, and frame scratch space for a record.
	status path.Status
	frame  path.Frame

	frames            int
	measured, holdOff time.Duration
	stopped           bool
}

// New returns a path without rings. Its owner is named by Notify.
func New(shared *Shared, cfg Config, under *qp.Path) *Path {
	return &Path{Path: under, shared: shared, cfg: cfg}
}

// Notify names the owner.
func (p *Path) Notify(events path.Events) { p.events = events }

// Writable implements path.Events.
func (p *Path) Writable() { p.events.Writable() }

// Failed implements path.Events.
func (p *Path) Failed(cause error) { p.events.Failed(cause) }

// Frame implements path.Events.
func (p *Path) Frame(f *path.Frame) error {
	if p.status = f.Status; !f.Kind.IsData() {
		if len(f.Body) > 0 {
			p.accept(f.Body)
		}
		return p.events.Frame(f)
	}
	p.read()
	err := p.events.Frame(f)
	p.received++
	p.count(f.Kind)
	if err == nil && p.rings != nil {
		p.poll()
	}
	return err
}

// count notes one of the queue pair's data frames.
func (p *Path) count(kind wire.Kind) {
	if p.frames++; kind == wire.Lend {
		p.frames += busyFrames / 4
	}
}

// Reserve implements path.Path.
func (p *Path) Reserve(size int) []byte {
	r := p.rings
	// The only frame without a body is Fin, which must follow everything.
	if p.inRing = size != 0 && r != nil && !p.needsQP && !p.opNeedsQP && r.writable() && !p.shared.oneIn(p.shared.Churn); !p.inRing {
		return p.Path.Reserve(size)
	}
	ahead := size == path.Ahead
	if size = min(size, max(fragmentSize, p.FrameBody())); ahead {
		size = p.FrameBody()
	}
	if p.Sending() && r.out.fits(size) {
		r.reserved = true
		body := r.out.reserve(size)
		if ahead {
			// Take the first two cache lines from the reader now, while no message waits for them.
			body[:1][0], body[:cacheLine][cacheLine-1] = 0, 0
		}
		return body
	}
	if p.inRing = false; !ahead {
		p.awaitRoom(size)
	}
	return nil
}

// Cancel implements path.Path.
func (p *Path) Cancel() {
	if p.inRing {
		p.inRing, p.rings.reserved = false, false
	} else {
		p.Path.Cancel()
	}
}

// Commit implements path.Path.
func (p *Path) Commit(kind wire.Kind, body []byte) {
	if p.inRing {
		p.commit(kind, body)
		return
	}
	p.Path.Commit(kind, body)
	p.noteSent(kind, true)
}

// CommitOp implements path.OneSided.
func (p *Path) CommitOp(kind wire.Kind, body []byte, op *path.Op, gather int) {
	if !p.inRing {
		p.Path.CommitOp(kind, body, op, gather)
		p.noteSent(kind, op.Posted == op.Size)
		return
	}
	for end := len(body) + gather; op.Posted < op.Size && len(body) < end; {
		body = append(body, op.TakeSlice(end-len(body)).Bytes()...)
	}
	if p.commit(kind, body); op.Posted == op.Size {
		p.FinishInOrder(op)
	}
}

func (p *Path) commit(kind wire.Kind, body []byte) {
	r := p.rings
	if p.Sending() {
		r.out.commit(kind, len(body), p.sent)
		r.written, r.stalled, r.idle = true, false, 0
		p.shared.loop.Sent()
	}
	p.Cancel()
}

func (p *Path) noteSent(kind wire.Kind, endsMessage bool) {
	p.sent++
	p.needsQP, p.opNeedsQP = false, p.opNeedsQP && !endsMessage
	p.count(kind)
}

// Prepare implements path.OneSided.
func (p *Path) Prepare(op *path.Op) bool {
	p.opNeedsQP = op.Fence || op.Invalidate || op.Solicited
	return p.Path.Prepare(op)
}

// Post implements path.OneSided. A message that follows a Write must arrive after its
// bytes, and one that follows a Read or an atomic after the request.
func (p *Path) Post(op *path.Op) bool {
	p.needsQP = p.needsQP || (op.Kind != path.Flush && op.Kind != path.Describe)
	return p.Path.Post(op)
}

var errCopyIsFaster = errors.New("the rings are faster than a Read")

// CanExpose implements path.OneSided.
func (p *Path) CanExpose(parts []path.Slice) (bool, error) {
	if p.rings != nil && p.rings.writable() && !p.cfg.Lends {
		return false, errCopyIsFaster
	}
	ok, err := p.Path.CanExpose(parts)
	p.opNeedsQP = p.opNeedsQP || ok
	return ok, err
}

// Flush implements path.Path.
func (p *Path) Flush(hints path.Hints) bool {
	if r := p.rings; r != nil {
		if r.written && r.out.shared.readerAsleep.takeFlag() {
			r.bell.ring()
		}
		// No data frame on the queue pair will acknowledge the peer's heartbeat.
		r.written, hints.Waiting = false, true
		if r.closing || p.shared.oneIn(p.shared.Churn*p.shared.Churn) {
			p.stopWriting()
		}
	} else if p.cfg.Offers && (p.frames >= busyFrames || (p.shared.Churn > 0 && p.frames > 0)) && p.holdOff == 0 && !hints.Closing {
		p.offer()
	}
	return p.Path.Flush(hints)
}

// Release implements path.Path. The buffer of a record has only a number.
func (p *Path) Release(buffer path.Buffer) {
	if buffer.Bytes != nil {
		p.Path.Release(buffer)
		return
	}
	if r := p.rings; r.in.release(buffer.Key) {
		r.bell.ring()
	}
	p.closeIfDone()
}

// MayPin implements path.Pinner. A pinned record would stop the whole ring.
func (p *Path) MayPin(buffer path.Buffer, pinned int) path.Memory {
	if buffer.Bytes == nil {
		return nil
	}
	return p.Path.MayPin(buffer, pinned)
}

// Tick implements path.Path.
func (p *Path) Tick(elapsed time.Duration) (alive bool, err error) {
	if p.holdOff, p.measured = max(0, p.holdOff-elapsed), p.measured+elapsed; p.measured >= usagePeriod {
		p.frames, p.measured = 0, 0
	}
	if r := p.rings; r != nil {
		if r.idle += elapsed; r.idle >= restTime || r.closing {
			p.stopWriting()
		}
	}
	return p.Path.Tick(elapsed)
}

// Stop takes in what is left in the ring of a link whose queue pair is gone. The rings go when
// the last of it has been released.
func (p *Path) Stop() {
	if p.stopped = true; p.cancel != nil {
		p.cancel()
	}
	if p.rings != nil {
		p.read()
		p.inRing, p.rings.reserved, p.rings.abandoned = false, false, true
		p.stopWriting()
	}
}
