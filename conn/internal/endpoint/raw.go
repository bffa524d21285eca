package endpoint

import (
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// MaxRawReceives bounds the receives of a raw connection.
const MaxRawReceives = 4096

// RawConfig describes the receives of a raw connection: either Lists, which are the
// application's memory, or Depth buffers of Size bytes.
type RawConfig struct {
	Lists       [][]Slice
	Depth, Size int
}

// rawReceives are a raw queue pair's own. It has no credits, and so a flood must be able
// to exhaust no other connection's.
type rawReceives struct {
	RawConfig
	// own is their memory unless the application gave it.
	own               *device.Region
	acquired          []*device.Region
	requests, reposts []verbs.ReceiveRequest
	arrived           fifo.Queue[RawMessage]
	// current is the message that is being delivered.
	current RawMessage
}

// RawMessage is one that has landed in a receive.
type RawMessage struct {
	List, Length int
	Immediate    uint32
	HasImmediate bool
}

func (r *rawReceives) spec() device.Spec {
	segments := 1
	for _, list := range r.Lists {
		segments = max(segments, len(list))
	}
	return device.Spec{Sizes: verbs.QPSizes{ReceiveDepth: max(1, min(len(r.Lists)+r.Depth, MaxRawReceives)), ReceiveSegments: segments}}
}

func (q *QP) postRawReceives(done func(error)) {
	r, sizes := q.raw, q.dev.Sizes()
	depth := min(r.Depth, sizes.ReceiveDepth)
	if depth > 0 {
		r.own = device.NewRegion(make([]byte, depth*r.Size), verbs.LocalWrite)
		for i := range depth {
			r.Lists = append(r.Lists, []Slice{{Region: r.own, Offset: i * r.Size, Length: r.Size}})
		}
	}
	err := r.acquire(sizes, q.dev.Device().Info().Name)
	if err != nil {
		done(err)
		return
	}
	q.registerAndPost(r.acquired, done)
}

func (r *rawReceives) acquire(sizes verbs.QPSizes, deviceName string) error {
	if len(r.Lists) > sizes.ReceiveDepth {
		return cause.Invalid("Scatter gave %d receives; the limit here is %d", len(r.Lists), sizes.ReceiveDepth)
	}
	for _, list := range r.Lists {
		if len(list) == 0 || len(list) > sizes.ReceiveSegments {
			return cause.Invalid("Scatter gave a list of %d slices; %s takes 1 to %d", len(list), deviceName, sizes.ReceiveSegments)
		}
		for _, s := range list {
			err := s.Check(verbs.LocalWrite)
			if err != nil {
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

func (r *rawReceives) release() {
	for _, region := range r.acquired {
		region.Drop()
	}
	if r.own != nil {
		r.own.Release()
	}
}

// registerAndPost registers the regions one after another, and then posts the receives.
func (q *QP) registerAndPost(regions []*device.Region, done func(error)) {
	r, d := q.raw, q.dev.Device()
	for i, region := range regions {
		if d.Registered(region) != nil {
			continue
		}
		d.Register(region, func(err error) {
			stopped := q.cancel == nil
			if err != nil || stopped {
				done(err)
				return
			}
			q.registerAndPost(regions[i+1:], done)
		})
		return
	}
	for i, list := range r.Lists {
		request := verbs.ReceiveRequest{ID: q.dev.OwnID(uint32(i))}
		for _, s := range list {
			request.Segments = append(request.Segments, verbs.Segment{Bytes: s.Bytes(), Key: d.Registered(s.Region).LocalKey()})
		}
		r.requests = append(r.requests, request)
	}
	_, err := q.dev.PostReceive(r.requests)
	done(err)
}

// ReceivedOwn implements device.QPOwner.
func (q *QP) ReceivedOwn(tag uint32, c *verbs.Completion) {
	if c.Status != verbs.StatusOK {
		q.completionFailed(c)
		return
	}
	m := RawMessage{List: int(tag), Length: int(c.Bytes)}
	if c.Op == verbs.OpReceiveWrite {
		m.Length = 0
	}
	if c.Flags&verbs.HasImmediate != 0 {
		m.Immediate, m.HasImmediate = c.Value, true
	}
	q.repeatFor = 0
	q.peerInvalidated(c)
	q.raw.arrived.Push(m)
	q.counters.addReceived(q.shared.totals, 1, m.Length)
	q.events.Writable()
}

func (e *Endpoint) deliverRaw() {
	r := e.qp.raw
	e.backlog.turn.Store(delivering)
	for r.arrived.Len() > 0 && e.unpaused() && (e.turn.Spend() || e.extendTurn()) {
		r.current = r.arrived.Pop()
		request := r.requests[r.current.List]
		r.reposts = append(r.reposts, request)
		first := request.Segments[0].Bytes
		size := min(len(first), r.current.Length)
		e.progress++
		e.inCallback = true
		e.OnMessage(first[:size:size])
		e.inCallback = false
	}
}

// RawMessage describes the one that is being delivered. It reports false on a managed
// connection.
func (e *Endpoint) RawMessage() (RawMessage, bool) {
	if !e.raw {
		return RawMessage{}, false
	}
	return e.qp.raw.current, true
}

// tickRaw is Tick for a raw queue pair. Its application decides when the first request goes.
func (q *QP) tickRaw(elapsed time.Duration) error {
	if q.repeatFor > 0 && q.slots.Posted() > 0 {
		q.keepalive = true
		q.events.Writable()
	}
	q.repeatFor = max(q.repeatFor-elapsed, 0)
	_, err := q.checkSends(elapsed)
	return err
}

// sendRaw is send for a raw connection.
func (e *Endpoint) sendRaw() (drained bool) {
	q := e.qp
	// Receives go back before the answers that may draw more messages.
	if len(q.raw.reposts) > 0 {
		_, err := q.dev.PostReceive(q.raw.reposts)
		q.raw.reposts = q.raw.reposts[:0]
		if err != nil {
			q.broke(fmt.Errorf("post receives: %w", err))
		}
	}
	q.postInvalidations()
	empty := e.sendBacklog()
	if q.keepalive && q.batch().n == 0 && !e.closing {
		q.addEmptyWrite()
	}
	q.keepalive = false
	q.submit(true)
	return e.closing && empty && q.sending && q.slots.Settled()
}

// sendRawMessage posts one as one request, and reports whether the next op may start.
func (e *Endpoint) sendRawMessage(op *Op) bool {
	q := e.qp
	if len(op.Header) > q.shared.bufferSize {
		// Too large for the pool, so its own copy is registered and sent.
		region := op.Copy.Region()
		region.Acquire()
		op.Local, op.Header = append(op.Local, Slice{Region: region, Length: op.Size}), nil
	}
	ready := q.prepare(op)
	if !ready || op.Err != nil {
		return ready
	}
	if !q.hasRoom(1) {
		return false
	}
	staged := q.stage(len(op.Header))
	if staged == nil {
		return false
	}
	if !op.Start() {
		q.unstage()
		return false
	}
	size := copy(staged, op.TakeHeader(op.Size))
	request := q.addSend(size, op.Size-size, op)
	request.Flags |= fenceOf(op, true)
	request.Segments = q.gather(op, request.Segments, len(op.Local), op.Size)
	setExtras(request, op)
	e.countSent(1, op.Size)
	return true
}
