package conn

import (
	"bytes"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// raw is the protocol that adds nothing to the wire. It has no credits, so its
// receives are its own and a flood can exhaust no other connection's.
type raw struct {
	link *link
	// lists are the receives; own is their memory unless the application gave it.
	lists    [][]Slice
	own      *device.Region
	acquired []*device.Region
	requests []verbs.ReceiveRequest
	reposts  []verbs.ReceiveRequest

	arrived fifo.Queue[rawArrival]
	current rawArrival
}

type rawArrival struct {
	list, length int
	immediate    uint32
	hasImmediate bool
}

func (r *raw) spec() device.Spec {
	c, cfg := r.link.conn, r.link.conn.cfg.Raw
	if cfg.Scatter != nil {
		c.call(func(c *Conn) { r.lists = cfg.Scatter(c) })
	} else {
		r.lists = make([][]Slice, cfg.ReceiveDepth)
	}
	segments := 1
	for _, list := range r.lists {
		segments = max(segments, len(list))
	}
	return device.Spec{Sizes: verbs.QPSizes{ReceiveDepth: max(1, min(len(r.lists), maxReceiveDepth)), ReceiveSegments: segments}}
}

func (r *raw) prepare(done func(error)) {
	sizes, cfg := r.link.qp.Sizes(), r.link.conn.cfg.Raw
	if cfg.Scatter == nil {
		r.lists = r.lists[:min(len(r.lists), sizes.ReceiveDepth)]
		r.own = device.NewRegion(make([]byte, len(r.lists)*cfg.ReceiveSize), verbs.LocalWrite)
		for i := range r.lists {
			r.lists[i] = []Slice{{r.own, i * cfg.ReceiveSize, cfg.ReceiveSize}}
		}
	}
	if err := r.acquire(sizes); err != nil {
		done(err)
		return
	}
	r.register(r.acquired, done)
}

func (r *raw) acquire(sizes verbs.QPSizes) error {
	if len(r.lists) > sizes.ReceiveDepth {
		return invalid("Scatter gave %d receives; the limit here is %d", len(r.lists), sizes.ReceiveDepth)
	}
	for _, list := range r.lists {
		if len(list) == 0 || len(list) > sizes.ReceiveSegments {
			return invalid("Scatter gave a list of %d slices; %s takes 1 to %d", len(list), r.link.device.Name, sizes.ReceiveSegments)
		}
		for _, s := range list {
			if err := s.check(LocalWrite); err != nil {
				return err
			}
			if !s.region.Acquire() {
				return errReleased
			}
			r.acquired = append(r.acquired, s.region)
		}
	}
	return nil
}

// register registers the regions one after another, and then posts the receives.
func (r *raw) register(regions []*device.Region, done func(error)) {
	l, d := r.link, r.link.qp.Device()
	for i, region := range regions {
		if d.Registered(region) != nil {
			continue
		}
		abandoned := false
		l.cancelWait = func() { abandoned = true }
		d.Register(region, func(err error) {
			if err != nil || abandoned {
				done(err)
				return
			}
			r.register(regions[i+1:], done)
		})
		return
	}
	for i, list := range r.lists {
		request := verbs.ReceiveRequest{ID: l.qp.OwnID(uint32(i))}
		for _, s := range list {
			request.Segments = append(request.Segments, verbs.Segment{Bytes: s.Bytes(), Key: d.Registered(s.region).LocalKey()})
		}
		r.requests = append(r.requests, request)
	}
	_, err := l.qp.PostReceive(r.requests)
	done(err)
}

func (r *raw) offer(data []byte) []byte { return data }

func (r *raw) agree(peer wire.Terms) {
	l := r.link
	l.maxMessage, l.peerData = min(l.conn.cfg.MaxMessageSize, l.device.Limits.MessageSize), peer.Data
}

func (r *raw) tickPeriod() time.Duration { return slowestTick }

// These are for managed connections: a raw one packs nothing, has no control
// frames, and takes no receives from the pool.

func (r *raw) tick()                                     {}
func (r *raw) Received(verbs.Segment, *verbs.Completion) {}
func (r *raw) mayPostChunk() bool                        { return false }
func (r *raw) postChunk(*bulk.Buffer) bool               { return false }
func (r *raw) postControl(bool)                          {}

func (r *raw) ReceivedOwn(tag uint32, c *verbs.Completion) {
	l := r.link
	if c.Status != verbs.StatusOK {
		l.completionFailed(c)
		return
	}
	a := rawArrival{list: int(tag), length: int(c.Bytes)}
	if c.Op == verbs.OpReceiveWrite {
		a.length = 0
	}
	if c.Flags&verbs.HasImmediate != 0 {
		a.immediate, a.hasImmediate = c.Value, true
	}
	if c.Flags&verbs.HasInvalidated != 0 {
		l.peerInvalidated(c.Value)
	}
	r.arrived.Push(a)
	l.countReceived(1, a.length)
	if !l.opened {
		l.noteArrival()
		return
	}
	r.deliver()
	l.work.Schedule()
}

func (r *raw) deliver() {
	l := r.link
	defer l.conn.survivePanic()
	defer l.endDelivery()
	l.delivering = true
	for r.arrived.Len() > 0 && l.mayDeliver() {
		r.current = r.arrived.Pop()
		request := r.requests[r.current.list]
		first := request.Segments[0].Bytes
		n := min(len(first), r.current.length)
		l.handOver(first[:n:n])
		r.reposts = append(r.reposts, request)
	}
}

func (r *raw) retain(kept *Retained) { kept.bytes = bytes.Clone(kept.bytes) }

// postUrgent puts receives back before the answers that may draw more messages.
func (r *raw) postUrgent() {
	if len(r.reposts) == 0 {
		return
	}
	_, err := r.link.qp.PostReceive(r.reposts)
	if r.reposts = r.reposts[:0]; err != nil {
		r.link.broke(fmt.Errorf("post receives: %w", err))
	}
}

func (r *raw) postMessage(o *op) bool {
	l := r.link
	if len(o.Header) > l.home.Config().Devices.Pool.BufferSize {
		// Too large for the pool, so its own copy is registered and sent.
		region := o.copied.Region()
		region.Acquire()
		o.Local, o.Header = append(o.Local, Slice{region, 0, o.size}), nil
		return l.postOp(o)
	}
	if !l.hasRoom(1) {
		return false
	}
	var s staging
	if len(o.Header) > 0 {
		var ok bool
		if s, ok = l.stage(o.size, 0, false); !ok {
			return false
		}
		s.Bytes = append(s.Bytes, o.Header...)
	}
	if !l.begin(o) {
		l.unstage(s)
		return false
	}
	request := l.addSend(verbs.OpSend, o.flags(), s, o.ref())
	if len(o.Local) > 0 {
		request.Flags &^= verbs.Inline
		request.Segments = l.gather(o, request.Segments, len(o.Local), o.size)
	}
	o.asSend(request)
	return true
}

func (r *raw) drained() bool { return true }

func (r *raw) endedCleanly() bool {
	l, c := r.link, r.link.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.items.Len() == 0 && l.head == (item{}) && l.slots.Empty()
}

func (r *raw) release() {
	for _, region := range r.acquired {
		region.Drop()
	}
	if r.own != nil {
		r.own.Release()
	}
}
