package qp

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/path/qp/credit"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// spareBuffers is how many the pool must have free to give one ahead of need.
const spareBuffers = 64

// Config describes the receives of a Path.
type Config struct {
	// MaxWindow is the most receives that the peer is granted.
	MaxWindow int
	// Private asks for a receive queue that is not shared.
	Private bool
}

// Path carries frames under credits. It implements path.Path, path.OneSided and
// path.Pinner.
type Path struct {
	QP
	cfg    Config
	flow   credit.Flow
	status path.Status
	// frame is the memory of the reservation.
	frame verbs.Segment
	// enclosure waits for a control frame.
	enclosure []byte
	// Trailer, if not nil, appends wire.TrailerSize bytes to each control frame.
	Trailer func(body []byte) []byte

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

	usage
}

// NewPath returns a path whose events go to owner until it is opened.
func NewPath(shared *Shared, counters *Counters, cfg Config, owner path.Events) *Path {
	p := &Path{cfg: cfg}
	p.QP = QP{shared: shared, counters: counters, events: owner, variant: p}
	return p
}

func (p *Path) spec() device.Spec {
	return device.Spec{
		Sizes:   verbs.QPSizes{ReceiveDepth: p.cfg.MaxWindow + credit.Control, ReceiveSegments: 1},
		Shared:  !p.cfg.Private,
		Buffers: credit.MinWindow + credit.Control,
		Refused: func(err error) {
			if p.opened {
				p.broke(err)
			} else {
				p.events.Failed(err)
			}
		},
	}
}

func (p *Path) prepare(done func(error)) {
	if p.dev.Committed() < credit.MinWindow+credit.Control {
		done(fmt.Errorf("the receive queues of %s are too short: %w", p.dev.Device().Info().Name, verbs.ErrQueueFull))
		return
	}
	if p.dev.Device().Committed() < fewBuffers {
		p.dev.Grow(min(firstWindow, p.cfg.MaxWindow) - credit.MinWindow)
	}
	p.flow = credit.New(p.dev.Committed() - credit.Control)
	p.dev.Promise(p.flow.Promised())
	done(nil)
}

// AddCredits takes the credits of the peer's handshake, against which its frames are checked.
func (p *Path) AddCredits(credits int) { p.flow.Start(credits) }

// Pace limits one-sided work so that a frame waits behind it for no longer than maxDelay.
func (p *Path) Pace(maxDelay time.Duration) {
	p.readPacer, p.writePacer, p.fetchPacer = newPacer(maxDelay), newPacer(maxDelay), newPacer(maxDelay)
}

// Credits returns the data frames that we may send, those that the peer may, and the
// receives that are kept for it.
func (p *Path) Credits() (ours, granted, window int) {
	return p.flow.Credits(), p.flow.Outstanding(), p.flow.Window()
}

// Reserve implements path.Path.
func (p *Path) Reserve(size int) []byte {
	if p.flow.Credits() == 0 {
		if size != path.Ahead {
			p.noteStall()
		}
		return nil
	}
	if size == path.Ahead {
		if p.dev.Device().Pool().Free() < spareBuffers {
			return nil
		}
		size = p.limits.FrameBody
	}
	if size = min(size, p.limits.FrameBody); !p.hasRoom(1) {
		return nil
	}
	frame, ok := p.stage(wire.HeaderSize + size)
	if !ok {
		return nil
	}
	p.frame, p.reserved = frame, 1
	return frame.Bytes[wire.HeaderSize : wire.HeaderSize : wire.HeaderSize+size]
}

func (p *Path) noteStall() {
	if p.starved = true; !p.wasStarved {
		p.wasStarved = true
		p.CountStall()
	}
}

// CountStall records that sending has had to wait for the peer.
func (p *Path) CountStall() {
	p.shared.Totals.CreditStalls++
	p.counters.CreditStalls.Add(1)
}

// FrameBody returns the largest body of a frame.
func (p *Path) FrameBody() int { return p.limits.FrameBody }

// Enclose gives the next control frame a body, and has one sent.
func (p *Path) Enclose(body []byte) { p.enclosure = body }

// SendControl has a control frame sent, even if a data frame goes first.
func (p *Path) SendControl() {
	if p.enclosure == nil {
		p.enclosure = []byte{}
	}
}

// Cancel implements path.Path.
func (p *Path) Cancel() {
	p.unstage(p.frame)
	p.putNextBuffer()
	p.frame, p.reserved = verbs.Segment{}, 0
}

// Commit implements path.Path.
func (p *Path) Commit(kind wire.Kind, body []byte) {
	if !p.sending {
		p.Cancel()
		return
	}
	p.addSend(p.seal(kind, body), 0, 0, nil)
	p.batch().plain++
}

// CommitOp implements path.OneSided.
func (p *Path) CommitOp(kind wire.Kind, body []byte, op *path.Op, gather int) {
	var list [sendSegments]verbs.Segment
	before := op.Posted
	gathered := p.gather(op, list[:0], p.limits.Segments-1, gather)
	var waits *path.Op
	last := op.Posted == op.Size
	if last && kind != wire.Lend && (op.Done != nil || len(op.Local) > 0) {
		waits = op
	}
	request := p.addSend(p.seal(kind, body), op.Posted-before, fenceOf(op, kind == wire.Packed || kind == wire.First), waits)
	if request.Segments = append(request.Segments, gathered...); last {
		setExtras(request, op)
	}
}

// seal ends the reservation, and returns its frame with the header written.
func (p *Path) seal(kind wire.Kind, body []byte) verbs.Segment {
	frame := p.frame
	p.frame, p.reserved = verbs.Segment{}, 0
	frame.Bytes = frame.Bytes[:wire.HeaderSize+len(body)]
	p.stamp(kind, frame.Bytes)
	p.sent++
	p.shared.Loop.Sent()
	return frame
}

// stamp writes a header with our latest state.
func (p *Path) stamp(kind wire.Kind, frame []byte) {
	h := wire.Header{Kind: kind, Flags: p.status.Flags, LendsDone: p.status.Fetched}
	p.flow.Stamp(&h)
	if kind.IsData() && p.wasStarved {
		h.Flags |= wire.Starved
		p.starved, p.wasStarved = false, false
	}
	p.mustTell = false
	h.Put(frame)
}

// Announce implements path.Path.
func (p *Path) Announce(status path.Status) { p.status, p.mustTell = status, true }

// RepeatUntilHeard sends an empty Write at each tick, until a frame arrives or the limit
// has passed.
func (p *Path) RepeatUntilHeard(limit time.Duration) { p.repeatFor = limit }

// Flush implements path.Path.
func (p *Path) Flush(hints path.Hints) (idle bool) {
	if p.sending {
		p.addNews(hints)
		// The receives must be posted before the frames that grant them.
		p.dev.Promise(p.flow.Promised())
	}
	p.submit(hints.Closing)
	return p.sending && p.slots.Settled() && !p.mustTell && p.exposed == 0
}

func (p *Path) postBatch() {
	if p.sending {
		p.dev.Promise(p.flow.Promised())
	}
	p.submit(false)
}

// addNews tells the peer what no data frame has.
func (p *Path) addNews(hints path.Hints) {
	if p.wantsWindow && !hints.Behind {
		p.widen()
	}
	if p.mustTell || p.enclosure != nil || p.flow.ShouldGrant() || ((hints.Waiting || p.starved) && p.flow.OwesReply()) {
		p.addControl()
	}
	if p.keepalive && p.batch().n == 0 && p.slots.Settled() {
		p.addEmptyWrite()
	}
	p.starved, p.keepalive, p.wantsWindow = false, false, false
}

func (p *Path) addControl() {
	kind, allowed := p.flow.ControlKind()
	if !allowed || p.slots.Free() <= p.reserved {
		return
	}
	size := wire.HeaderSize + len(p.enclosure)
	if p.Trailer != nil {
		size += wire.TrailerSize
	}
	if frame, ok := p.stage(size); ok {
		if frame.Bytes, p.enclosure = append(frame.Bytes[:wire.HeaderSize], p.enclosure...), nil; p.Trailer != nil {
			frame.Bytes = p.Trailer(frame.Bytes)
		}
		p.stamp(kind, frame.Bytes)
		p.addSend(frame, 0, 0, nil)
	}
}

// Tick implements path.Path.
func (p *Path) Tick(elapsed time.Duration) (alive bool, err error) {
	// A queue that moves shows life, because the peer's heartbeats stop until our
	// acknowledgement has come through it.
	alive, err = p.checkSends(elapsed)
	if p.progress != nil {
		// The bytes that arrive are better evidence: the kernel of a stopped process
		// goes on taking ours.
		received := p.progress.BytesReceived()
		alive, p.bytesReceived = received != p.bytesReceived, received
	}
	// Such a peer must then receive some, while its bytes hold up our heartbeat.
	if p.repeatFor > 0 || p.mustTell && (alive || p.peerActive) && p.limits.Device.Transport == verbs.IWARP {
		p.keepalive = true
		p.events.Writable()
	}
	p.peerActive, p.repeatFor = false, max(p.repeatFor-elapsed, 0)
	p.measureUsage(elapsed)
	return alive, err
}

var errImmediate = errors.New("sent immediate data")

// Received implements device.Endpoint.
func (p *Path) Received(buffer verbs.Segment, c *verbs.Completion) {
	if c.Status != verbs.StatusOK || p.broken {
		p.dev.Release(buffer)
		if c.Status != verbs.StatusOK {
			p.completionFailed(c)
		}
		return
	}
	if err := p.arrive(buffer, c); err != nil {
		p.broken = true
		p.events.Failed(cause.Protocol(err))
	}
}

// ReceivedOwn implements device.Endpoint. All of a path's receives are the pool's.
func (p *Path) ReceivedOwn(uint32, *verbs.Completion) {}

func (p *Path) arrive(buffer verbs.Segment, c *verbs.Completion) error {
	var h wire.Header
	body, err := h.Parse(buffer.Bytes)
	if c.Flags&verbs.HasImmediate != 0 {
		err = errImmediate
	}
	shrunk := 0
	if err == nil {
		shrunk, err = p.flow.Receive(&h)
	}
	if err != nil {
		p.dev.Release(buffer)
		return err
	}
	f := &p.shared.frame
	f.Kind, f.Status, f.Body, f.Buffer = h.Kind, path.Status{Flags: h.Flags, Fetched: h.LendsDone}, body, path.Buffer{}
	if h.Kind.IsData() {
		f.Buffer = path.Buffer(buffer)
		p.noteArrival(h.Flags&wire.Starved != 0)
	} else {
		f.Body = p.shared.control[:copy(p.shared.control[:], body)]
		p.dev.Release(buffer)
	}
	if shrunk > 0 {
		p.dev.Promise(p.flow.Promised())
		p.dev.Shrink(shrunk)
	}
	p.peerActive, p.repeatFor = true, 0
	p.peerInvalidated(c)
	return p.events.Frame(f)
}

// Release implements path.Path.
func (p *Path) Release(buffer path.Buffer) {
	p.dev.Release(verbs.Segment(buffer))
	p.flow.Release()
	if p.gone {
		p.dev.Shrink(1)
	} else if p.excess > 0 && p.flow.Shrink() {
		p.excess--
		p.dev.Shrink(1)
	}
}

// MayPin implements path.Pinner. It leaves half the window, so that messages keep
// arriving.
func (p *Path) MayPin(_ path.Buffer, pinned int) path.Memory {
	if d := p.dev.Device(); 2*(pinned+1) <= p.flow.Window() && !d.LowOnBuffers() {
		return d.Pool()
	}
	return nil
}

func (p *Path) destroyed() {
	p.Cancel()
	p.gone = true
	p.dev.Shrink(p.dev.Committed() - p.flow.Held())
	p.dev.Device().Pool().Pin()
}

func (p *Path) finish() { p.dev.Device().Pool().Unpin() }
