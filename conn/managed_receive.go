package conn

import (
	"bytes"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// inbox holds what has arrived. Data frames wait in arrived, each holding its
// credit, until they can be taken in; messages then wait in ready for delivery.
type inbox struct {
	arrived, ready fifo.Queue[arrival]
	assemblies
	// pinned counts the frames that retained messages hold.
	pinned int
	// The peer's Fin has arrived; everything before it has been delivered; and
	// our own close follows as soon as the application holds nothing.
	finArrived, peerFinished, closeWhenIdle bool
}

// arrival is a data frame, or in ready also a large message.
type arrival struct {
	kind     wire.Kind
	buffer   verbs.Segment
	body     []byte
	pin      *pinnedFrame
	assembly *assembly
}

// Violations by the peer.
var (
	errAfterFin  = errors.New("sent data after closing")
	errEarlyAck  = errors.New("acknowledged a close that was not sent")
	errImmediate = errors.New("sent immediate data")
	errOversized = errors.New("sent a message over the limit")
)

func (p *managed) ReceivedOwn(uint32, *verbs.Completion) {}

func (p *managed) Received(buffer verbs.Segment, c *verbs.Completion) {
	l := p.link
	if c.Status != verbs.StatusOK || l.discarding {
		l.qp.Release(buffer)
		if c.Status != verbs.StatusOK {
			l.completionFailed(c)
		}
		return
	}
	if err := p.arrive(buffer, c); err != nil {
		p.violated(err)
		return
	}
	if !l.opened {
		l.noteArrival()
		return
	}
	if c.Flags&verbs.HasInvalidated != 0 {
		l.peerInvalidated(c.Value)
	}
	p.deliver()
	l.work.Schedule()
}

func (p *managed) violated(err error) {
	p.link.discarding = true
	p.link.Failed(protocolError(err))
}

// arrive acts on a frame's header, which is never held up, and queues its body.
func (p *managed) arrive(buffer verbs.Segment, c *verbs.Completion) error {
	l := p.link
	var h wire.Header
	body, err := h.Parse(buffer.Bytes)
	shrunk := 0
	if err == nil {
		shrunk, err = p.flow.Receive(&h)
	}
	if err != nil || !h.Kind.IsData() {
		l.qp.Release(buffer)
	} else {
		a := p.arrived.Extend()
		a.kind, a.buffer, a.body = h.Kind, buffer, body
	}
	if shrunk > 0 {
		l.qp.Promise(p.flow.Promised())
		l.qp.Shrink(shrunk)
	}
	acked := h.Flags&wire.FinAck != 0
	switch {
	case err != nil:
		return err
	case c.Flags&verbs.HasImmediate != 0:
		return errImmediate
	case p.finArrived && h.Kind.IsData():
		return errAfterFin
	case acked && !p.finSent:
		return errEarlyAck
	}
	p.silent, p.peerBlocked = 0, h.Flags&wire.Blocked != 0
	p.finAcked, p.finArrived = p.finAcked || acked, p.finArrived || h.Kind == wire.Fin
	if h.Kind.IsData() {
		p.widen(h.Flags&wire.Starved != 0)
	}
	return p.lendsFetched(h.LendsDone)
}

// widen grows the window of a peer that it holds back, unless we are the reason.
func (p *managed) widen(starved bool) {
	l, window := p.link, p.flow.Window()
	p.frames++
	cramped := p.frames >= busyFrames && window < firstWindow && p.flow.Outstanding() == 0
	if (starved || cramped) && l.sending && l.conn.holds.Load() == 0 && p.arrived.Len() <= 1 {
		p.flow.Grow(l.qp.Grow(min(window*windowGrowth, l.conn.cfg.MaxWindow) - window))
	}
}

func (p *managed) deliver() {
	l := p.link
	if p.arrived.Len()+p.ready.Len() > 0 {
		p.pump()
	}
	if p.closeWhenIdle && l.retained == 0 && l.conn.holds.Load()&heldByApplication == 0 && l.sending {
		p.closeWhenIdle = false
		l.conn.closeAfterPeer()
	}
}

func (p *managed) pump() {
	l := p.link
	defer l.conn.survivePanic()
	defer l.endDelivery()
	l.delivering = true
	for !l.discarding {
		if p.ready.Len() > 0 && p.deliverFirst() {
			continue
		}
		if p.arrived.Len() == 0 {
			return
		}
		if taken, err := p.takeIn(p.arrived.Front()); err != nil {
			p.violated(err)
		} else if !taken {
			return
		}
	}
}

// takeIn moves the oldest frame on, unless it starts a large message that must wait.
func (p *managed) takeIn(a *arrival) (bool, error) {
	if (a.kind == wire.More) != (p.filling != nil) {
		return false, errFragment
	}
	switch a.kind {
	case wire.Packed:
		if err := p.countRecords(a.body); err != nil {
			return false, err
		}
		fallthrough
	case wire.Fin:
		ready := p.ready.Extend()
		ready.kind, ready.buffer, ready.body = a.kind, a.buffer, a.body
		p.arrived.Drop()
		return true, nil
	case wire.More:
		if err := p.fill(p.filling, a.body); err != nil {
			return false, err
		}
	default:
		if begun, err := p.beginLarge(a); !begun {
			return false, err
		}
	}
	p.releaseFrame(p.arrived.Pop().buffer)
	return true, nil
}

func (p *managed) countRecords(body []byte) error {
	messages, size := 0, len(body)
	for ; len(body) > 0; messages++ {
		message, rest, ok := wire.NextRecord(body)
		if !ok {
			return wire.ErrRecord
		}
		if body = rest; len(message) > p.link.maxMessage {
			return errOversized
		}
	}
	p.link.countReceived(messages, size-messages*wire.RecordOverhead)
	return nil
}

// deliverFirst reports whether it got through the head of ready.
func (p *managed) deliverFirst() bool {
	l, a := p.link, p.ready.Front()
	switch a.kind {
	case wire.Packed:
		for len(a.body) > 0 {
			if !l.mayDeliver() {
				return false
			}
			var message []byte
			message, a.body, _ = wire.NextRecord(a.body)
			l.handOver(message)
		}
	case wire.Fin:
		p.finishPeer()
	default:
		if !a.assembly.whole() || !l.mayDeliver() {
			return false
		}
		l.handOver(a.assembly.buffer.Bytes[:a.assembly.size:a.assembly.size])
	}
	p.discard(a)
	p.ready.Drop()
	return true
}

func (p *managed) finishPeer() {
	c := p.link.conn
	p.peerFinished = true
	p.tell()
	if p.closeWhenIdle = c.cfg.OnPeerClose == nil; !p.closeWhenIdle && c.holds.Load()&heldForGood == 0 {
		c.cfg.OnPeerClose(c)
	}
}

// closeAfterPeer is Close, except that a reconnecting dial goes on.
func (c *Conn) closeAfterPeer() {
	c.mu.Lock()
	if c.refusal == nil {
		c.refuse(c.refusalAfter(nil))
	}
	c.mu.Unlock()
	c.fire(fsm.Close, nil)
}

func (p *managed) discard(a *arrival) {
	switch {
	case a.assembly != nil:
		p.dropAssembly(a.assembly)
	case a.pin != nil:
		a.pin.unref()
	default:
		p.releaseFrame(a.buffer)
	}
}

func (p *managed) releaseFrame(buffer verbs.Segment) {
	p.link.qp.Release(buffer)
	p.flow.Release()
}

// pinnedFrame is a receive buffer that retained messages point into.
type pinnedFrame struct {
	owner  *managed
	pool   *pool.Pool
	buffer verbs.Segment
	refs   int
}

func (f *pinnedFrame) unref() {
	if f.refs--; f.refs > 0 {
		return
	}
	p := f.owner
	p.pinned--
	p.releaseFrame(f.buffer)
	if p.released {
		p.link.qp.Shrink(1)
	}
}

// retain leaves half the window unpinned, so that messages keep arriving.
func (p *managed) retain(r *Retained) {
	a, d := p.ready.Front(), p.link.qp.Device()
	if a.assembly != nil && !a.assembly.givenAway {
		r.buffer, a.assembly.givenAway = a.assembly.buffer, true
		return
	}
	if a.assembly == nil && a.pin == nil && 2*(p.pinned+1) <= p.flow.Window() && !d.Short() {
		a.pin = &pinnedFrame{owner: p, pool: d.Pool(), buffer: a.buffer, refs: 1}
		p.pinned++
	}
	if r.frame = a.pin; r.frame == nil {
		r.bytes = bytes.Clone(r.bytes)
		return
	}
	r.frame.refs++
	r.frame.pool.Pin()
}

func (p *managed) release() {
	for _, queue := range []*fifo.Queue[arrival]{&p.ready, &p.arrived} {
		for ; queue.Len() > 0; queue.Drop() {
			p.discard(queue.Front())
		}
	}
	p.link.home.reassembly.Withdraw(p)
	p.link.qp.Shrink(p.link.qp.Committed() - p.pinned)
	p.filling, p.released = nil, true
}
