package conn

import (
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// hasCredit notes a stall if there is none. Conn.mu may be held.
func (p *managed) hasCredit() bool {
	if p.flow.Credits() > 0 {
		return true
	}
	if !p.starved {
		p.starved, p.wasStarved = true, true
		p.link.home.Metrics().CreditStalls++
		p.link.conn.creditStalls.Add(1)
	}
	return false
}

func (p *managed) mayPostChunk() bool { return p.hasCredit() && p.link.hasRoom(1) }

// stageFrame returns memory for a frame, with the header's place reserved.
func (p *managed) stageFrame(bodySize, skip int, gathers bool) (staging, bool) {
	s, ok := p.link.stage(wire.HeaderSize+bodySize, skip, gathers)
	if ok {
		s.Bytes = s.Bytes[:wire.HeaderSize]
	}
	return s, ok
}

// addFrame stamps a staged frame with our latest state and adds it to the batch.
func (p *managed) addFrame(kind wire.Kind, flags verbs.SendFlags, s staging, w waiter) *verbs.SendRequest {
	h := wire.Header{Kind: kind}
	p.flow.Stamp(&h)
	p.link.qp.Promise(p.flow.Promised())
	h.LendsDone = p.lendsDone
	if kind.IsData() {
		if p.wasStarved {
			h.Flags |= wire.Starved
		}
		p.starved, p.wasStarved, p.blocked, p.idle = false, false, false, 0
	}
	if p.blocked {
		h.Flags |= wire.Blocked
	}
	if p.peerFinished {
		h.Flags |= wire.FinAck
	}
	p.mustTell, p.quiet = false, 0
	h.Put(s.Bytes)
	return p.link.addSend(verbs.OpSend, flags, s, w)
}

func (p *managed) postChunk(chunk *bulk.Buffer) bool {
	if !p.mayPostChunk() {
		return false
	}
	s, ok := p.stageFrame(len(chunk.Bytes), 0, false)
	if ok {
		s.Bytes = append(s.Bytes, chunk.Bytes...)
		p.addFrame(wire.Packed, 0, s, nil)
	}
	return ok
}

func (p *managed) postMessage(o *op) bool {
	l := p.link
	if !o.split && p.worthLending(o) {
		posted, err := p.lend(o)
		if err == nil {
			return posted
		}
	}
	for o.split = true; !o.started || o.sent < o.size; {
		if !p.mayPostChunk() {
			return false
		}
		s, ok := p.stageFrame(min(wire.SizeOverhead+o.size-o.sent, l.packRoom), 0, len(o.Local) > 0)
		if !ok {
			return false
		}
		first := !o.started
		if !l.begin(o) {
			l.unstage(s)
			return false
		}
		p.addFragment(o, s, first)
	}
	return true
}

// addFragment fills a frame with copied bytes and then gathered ones.
func (p *managed) addFragment(o *op, s staging, first bool) {
	l, kind := p.link, wire.More
	if first && l.fitsFrame(o) {
		kind, s.Bytes = wire.Packed, wire.AppendRecordLength(s.Bytes, o.size)
	} else if first {
		kind, s.Bytes = wire.First, wire.AppendSize(s.Bytes, o.size)
	}
	room := wire.HeaderSize + l.packRoom - len(s.Bytes)
	if o.sent < len(o.Header) {
		n := min(room, len(o.Header)-o.sent)
		s.Bytes = append(s.Bytes, o.Header[o.sent:o.sent+n]...)
		o.sent, room = o.sent+n, room-n
	}
	var list [sendSegments]verbs.Segment
	gathered := l.gather(o, list[:0], l.gatherLimit()-1, room)
	var w waiter
	last := o.sent == o.size
	if last && (o.Done != nil || len(o.Local) > 0) {
		w = o.ref()
	}
	request := p.addFrame(kind, o.flags(), s, w)
	if request.Segments = append(request.Segments, gathered...); last {
		o.asSend(request)
	}
}

func (p *managed) worthLending(o *op) bool {
	return p.lendsToPeer && o.size >= p.link.conn.cfg.ReadThreshold && !o.Invalidate &&
		(len(o.Local) == 0 || (len(o.Header) <= wire.MaxPrefix && len(o.Local) <= min(wire.MaxPieces, p.link.qp.Sizes().SendDepth/2)))
}

var errNotLendable = errors.New("no window can be put on the memory")

// lend opens a window on each part of a message and tells the peer to Read them.
// After an error, such as the locked-memory limit, the message can still be split.
func (p *managed) lend(o *op) (posted bool, err error) {
	l := p.link
	parts, prefix := o.Local, o.Header
	if len(parts) == 0 {
		o.copied.Scrub()
		parts, prefix = []Slice{{o.copied.Region(), 0, o.size}}, nil
	}
	for _, part := range parts {
		if reg := l.registration(part.region); reg == nil {
			return false, l.registerErr
		} else if !reg.Lendable {
			return false, errNotLendable
		}
	}
	if p.lends.Len() == wire.MaxLends || !p.hasCredit() || !l.hasRoom(len(parts)+1) {
		return false, nil
	}
	if err := l.stockApertures(len(parts)); err != nil {
		return false, err
	}
	s, ok := p.stageFrame(wire.LendSize(len(prefix), len(parts)), len(parts), false)
	if !ok {
		return false, nil
	}
	if !l.begin(o) {
		l.unstage(s)
		return false, nil
	}
	var list [wire.MaxPieces]wire.Piece
	for i, part := range parts {
		a, descriptor := l.bind(part, RemoteRead, o.flags(), held{})
		list[i] = wire.Piece{Addr: descriptor.Addr, Key: descriptor.Key, Length: uint32(part.length)}
		a.op, o.lent = o, append(o.lent, a)
		o.refs++
		l.lending++
	}
	s.Bytes = wire.AppendLend(s.Bytes, prefix, list[:len(parts)])
	o.asSend(p.addFrame(wire.Lend, 0, s, nil))
	p.lends.Push(o)
	l.conn.messagesLent.Add(1)
	return true, nil
}

var errLendsDone = errors.New("claimed to have fetched a message that was not lent")

// lendsFetched closes the windows of the messages that the peer has Read.
func (p *managed) lendsFetched(done uint8) error {
	if int(done-p.lendsAcked) > p.lends.Len() {
		return errLendsDone
	}
	for ; p.lendsAcked != done; p.lendsAcked++ {
		p.idle = 0
		for _, a := range p.lends.Pop().lent {
			a.fetched = true
			p.link.revoke(a)
		}
	}
	return nil
}

func (p *managed) postControl(backlogEmpty bool) {
	l := p.link
	if backlogEmpty && !p.finSent && l.conn.current.State() == fsm.Draining {
		p.finSent = p.mayPostChunk() && p.addBare(wire.Fin)
	} else if backlogEmpty {
		// What waited for credit may have been cancelled.
		p.starved = false
	}
	waiting := p.starved || p.lends.Len() > 0 || (p.finSent && !p.finAcked)
	if !p.mustTell && !p.flow.ShouldGrant() && (!waiting || !p.flow.OwesReply()) {
		return
	}
	if kind, ok := p.flow.ControlKind(); ok && l.slots.Free() > 0 {
		p.addBare(kind)
	}
}

func (p *managed) addBare(kind wire.Kind) bool {
	s, ok := p.stageFrame(0, 0, false)
	if ok {
		p.addFrame(kind, 0, s, nil)
	}
	return ok
}
