package qp

import (
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// MaxReceives bounds the receives of a raw connection.
const MaxReceives = 4096

// RawConfig describes the receives of a Raw: either Lists, which are the
// application's memory, or Depth buffers of Size bytes.
type RawConfig struct {
	Lists       [][]path.Slice
	Depth, Size int
}

// Raw is a queue pair that adds nothing to the wire. It has no credits, so its
// receives are its own and a flood can exhaust no other connection's. Its owner gets
// no frames: Writable also announces an arrival.
type Raw struct {
	QP
	cfg RawConfig
	// own is the memory of the receives unless the application gave it.
	own               *device.Region
	acquired          []*device.Region
	requests, reposts []verbs.ReceiveRequest
	arrived           fifo.Queue[Arrival]
}

// Arrival is a message that has landed in one of the receives.
type Arrival struct {
	List, Length int
	Immediate    uint32
	HasImmediate bool
}

// NewRaw returns a queue pair whose events go to owner until it is opened.
func NewRaw(shared *Shared, counters *Counters, cfg RawConfig, owner path.Events) *Raw {
	r := &Raw{cfg: cfg}
	r.QP = QP{shared: shared, counters: counters, events: owner, variant: r}
	return r
}

func (r *Raw) spec() device.Spec {
	segments := 1
	for _, list := range r.cfg.Lists {
		segments = max(segments, len(list))
	}
	return device.Spec{Sizes: verbs.QPSizes{ReceiveDepth: max(1, min(len(r.cfg.Lists)+r.cfg.Depth, MaxReceives)), ReceiveSegments: segments}}
}

func (r *Raw) prepare(done func(error)) {
	sizes := r.dev.Sizes()
	if depth := min(r.cfg.Depth, sizes.ReceiveDepth); depth > 0 {
		r.own = device.NewRegion(make([]byte, depth*r.cfg.Size), verbs.LocalWrite)
		for i := range depth {
			r.cfg.Lists = append(r.cfg.Lists, []path.Slice{{Region: r.own, Offset: i * r.cfg.Size, Length: r.cfg.Size}})
		}
	}
	if err := r.acquire(sizes); err != nil {
		done(err)
		return
	}
	r.register(r.acquired, done)
}

func (r *Raw) acquire(sizes verbs.QPSizes) error {
	if len(r.cfg.Lists) > sizes.ReceiveDepth {
		return cause.Invalid("Scatter gave %d receives; the limit here is %d", len(r.cfg.Lists), sizes.ReceiveDepth)
	}
	for _, list := range r.cfg.Lists {
		if len(list) == 0 || len(list) > sizes.ReceiveSegments {
			return cause.Invalid("Scatter gave a list of %d slices; %s takes 1 to %d", len(list), r.dev.Device().Info().Name, sizes.ReceiveSegments)
		}
		for _, s := range list {
			if err := s.Check(verbs.LocalWrite); err != nil {
				return err
			}
			if !s.Region.Acquire() {
				return cause.ErrReleased
			}
			r.acquired = append(r.acquired, s.Region)
		}
	}
	return nil
}

// register registers the regions one after another, and then posts the receives.
func (r *Raw) register(regions []*device.Region, done func(error)) {
	d := r.dev.Device()
	for i, region := range regions {
		if d.Registered(region) != nil {
			continue
		}
		d.Register(region, func(err error) {
			if stopped := r.cancel == nil; err != nil || stopped {
				done(err)
				return
			}
			r.register(regions[i+1:], done)
		})
		return
	}
	for i, list := range r.cfg.Lists {
		request := verbs.ReceiveRequest{ID: r.dev.OwnID(uint32(i))}
		for _, s := range list {
			request.Segments = append(request.Segments, verbs.Segment{Bytes: s.Bytes(), Key: d.Registered(s.Region).LocalKey()})
		}
		r.requests = append(r.requests, request)
	}
	_, err := r.dev.PostReceive(r.requests)
	done(err)
}

// Received implements device.Endpoint. None of a raw connection's receives is the pool's.
func (r *Raw) Received(verbs.Segment, *verbs.Completion) {}

// ReceivedOwn implements device.Endpoint.
func (r *Raw) ReceivedOwn(tag uint32, c *verbs.Completion) {
	if c.Status != verbs.StatusOK {
		r.completionFailed(c)
		return
	}
	a := Arrival{List: int(tag), Length: int(c.Bytes)}
	if c.Op == verbs.OpReceiveWrite {
		a.Length = 0
	}
	if c.Flags&verbs.HasImmediate != 0 {
		a.Immediate, a.HasImmediate = c.Value, true
	}
	r.peerInvalidated(c)
	r.arrived.Push(a)
	r.events.Writable()
}

// Arrived returns the messages that wait for Take, oldest first.
func (r *Raw) Arrived() *fifo.Queue[Arrival] { return &r.arrived }

// Take returns the part of a message in its first slice, which lasts until Repost.
func (r *Raw) Take(a Arrival) []byte {
	request := r.requests[a.List]
	r.reposts = append(r.reposts, request)
	first := request.Segments[0].Bytes
	n := min(len(first), a.Length)
	return first[:n:n]
}

// Repost puts back the receives that have been taken.
func (r *Raw) Repost() {
	if len(r.reposts) == 0 {
		return
	}
	_, err := r.dev.PostReceive(r.reposts)
	if r.reposts = r.reposts[:0]; err != nil {
		r.broke(fmt.Errorf("post receives: %w", err))
	}
}

// Send posts a message as one request, and reports whether the next op may start.
func (r *Raw) Send(op *path.Op) bool {
	if len(op.Header) > r.shared.BufferSize {
		// Too large for the pool, so its own copy is registered and sent.
		region := op.Copy.Region()
		region.Acquire()
		op.Local, op.Header = append(op.Local, path.Slice{Region: region, Length: op.Size}), nil
	}
	if ready := r.Prepare(op); !ready || op.Err != nil {
		return ready
	}
	if !r.hasRoom(1) {
		return false
	}
	staged, ok := r.stage(len(op.Header))
	if !ok {
		return false
	}
	if !op.Start() {
		r.unstage(staged)
		return false
	}
	staged.Bytes = append(staged.Bytes, op.TakeHeader(op.Size)...)
	request := r.addSend(staged, op.Size-op.Posted, fenceOf(op, true), op)
	request.Segments = r.gather(op, request.Segments, len(op.Local), op.Size)
	setExtras(request, op)
	return true
}

// Flush ends a turn, and reports whether no completion is due.
func (r *Raw) Flush() (idle bool) {
	r.submit(true)
	return r.sending && r.slots.Settled()
}

func (r *Raw) postBatch() { r.submit(true) }

// Completed reports whether every request has.
func (r *Raw) Completed() bool { return r.slots.Empty() }

// Progress returns a number that changes whenever one of our requests gets on.
func (r *Raw) Progress() uint64 {
	sum := uint64(r.slots.Completed())
	if r.progress != nil {
		sum += r.progress.BytesAcknowledged() + r.progress.BytesReceived()
	}
	return sum
}

// Tick advances the clock. An error means that the queue pair has stalled.
func (r *Raw) Tick(elapsed time.Duration) error {
	_, err := r.checkSends(elapsed)
	return err
}

func (r *Raw) destroyed() {}

func (r *Raw) finish() {
	for _, region := range r.acquired {
		region.Drop()
	}
	if r.own != nil {
		r.own.Release()
	}
}
