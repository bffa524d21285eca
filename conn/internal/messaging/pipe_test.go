package messaging_test

import (
	"errors"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

var errCut = errors.New("the path failed")

// pipe is one end's path, in memory. It fails the test if its contract is broken.
type pipe struct {
	end *end
	// Each transfer takes delay. The pipe carries rate bytes a second, or with zero
	// any number. While it is silent nothing arrives.
	delay  time.Duration
	rate   int
	silent bool
	freeAt time.Duration

	credits, held, pins int
	reserved            []byte
	status              path.Status
	mustTell, gone      bool
	// Transfers wait in committed until Flush.
	committed []transfer
	inFlight  fifo.Queue[transfer]

	// exposed holds the lent parts by their keys, and loans the messages in order.
	exposed  map[uint32][]byte
	lastKey  uint32
	loans    fifo.Queue[loan]
	fetching int
	// frames counts the data frames, and direct those that were reserved ahead.
	frames, direct int
	ahead          bool
}

type transfer struct {
	due    time.Duration
	size   int
	arrive func()
	op     *path.Op
}

type loan struct {
	op   *path.Op
	keys []uint32
}

func (p *pipe) Reserve(size int) []byte {
	if p.reserved != nil {
		p.end.fatalf("reserved twice")
	}
	if p.ahead = size == path.Ahead; p.ahead || size > p.end.terms.frameBody {
		size = p.end.terms.frameBody
	}
	if p.credits > 0 && !p.gone {
		p.reserved = make([]byte, 0, size)
	}
	return p.reserved
}

func (p *pipe) Cancel() { p.reserved = nil }

func (p *pipe) Commit(kind wire.Kind, body []byte) {
	if p.reserved == nil || len(body) > cap(p.reserved) || (len(body) > 0 && &body[0] != &p.reserved[:1][0]) {
		p.end.fatalf("committed %d bytes that are not the reservation", len(body))
	}
	if p.frames++; p.ahead {
		p.direct++
	}
	p.reserved, p.credits = nil, p.credits-1
	p.queueFrame(kind, func() []byte { return body }, len(body))
}

// queueFrame reads the body only on arrival, as a device reads gathered memory late.
func (p *pipe) queueFrame(kind wire.Kind, body func() []byte, size int) {
	status, peer := p.status, p.end.peer
	p.mustTell = false
	p.committed = append(p.committed, transfer{size: size, arrive: func() {
		if peer.ended || peer.failure != nil {
			return
		}
		f := path.Frame{Kind: kind, Status: status, Body: body()}
		if kind.IsData() {
			f.Buffer.Bytes = f.Body
			peer.pipe.held++
		}
		if err := peer.session.Frame(&f); err != nil {
			peer.Failed(cause.Protocol(err))
		}
	}})
}

func (p *pipe) Announce(status path.Status) { p.status, p.mustTell = status, true }

func (p *pipe) Flush(path.Hints) bool {
	if p.mustTell {
		p.queueFrame(wire.Update, func() []byte { return nil }, 0)
	}
	for _, t := range p.committed {
		if p.freeAt = max(p.freeAt, p.end.world.now); p.rate > 0 {
			p.freeAt += time.Duration(t.size) * time.Second / time.Duration(p.rate)
		}
		t.due = p.freeAt + p.delay
		p.inFlight.Push(t)
	}
	p.committed = nil
	return p.inFlight.Len() == 0 && p.loans.Len() == 0
}

// carry finishes the oldest transfer, if it is due.
func (p *pipe) carry() bool {
	if len(p.committed) > 0 {
		p.end.fatalf("left frames without a Flush")
	}
	if p.silent || p.inFlight.Len() == 0 || p.inFlight.Front().due > p.end.world.now {
		return false
	}
	t := p.inFlight.Pop()
	if t.arrive(); t.op != nil {
		t.op.Unref(nil)
	}
	// A completion comes only where something waits for it.
	p.end.scheduled = p.end.scheduled || t.op != nil || p.end.closing
	return true
}

func (p *pipe) Release(buffer path.Buffer) {
	if p.held--; p.held < 0 {
		p.end.fatalf("released a frame twice")
	}
	clear(buffer.Bytes)
	p.end.peer.pipe.credits++
	p.end.peer.session.Writable()
}

func (p *pipe) Tick(time.Duration) (bool, error) { return false, nil }

func (p *pipe) MayPin(_ path.Buffer, pinned int) path.Memory {
	if 2*(pinned+1) > p.end.terms.window {
		return nil
	}
	return p
}

func (p *pipe) Pin()   { p.pins++ }
func (p *pipe) Unpin() { p.pins-- }

// destroy drops what is under way, and disconnects a peer that can hear it.
func (p *pipe) destroy(failure error) {
	for p.gone = true; p.inFlight.Len() > 0; {
		if t := p.inFlight.Pop(); t.op != nil {
			t.op.Unref(failure)
		}
	}
	for p.exposed = nil; p.loans.Len() > 0; {
		p.loans.Pop().op.Unref(failure)
	}
	if peer := p.end.peer; !p.silent && !peer.ended && !peer.session.EndedCleanly() {
		peer.Failed(cause.ErrPeerDisconnected)
	}
}

// oneSidedPipe is a pipe that gathers, lends and fetches.
type oneSidedPipe struct{ *pipe }

var _ path.OneSided = oneSidedPipe{}

func (oneSidedPipe) Resume()               {}
func (oneSidedPipe) Reading() bool         { return false }
func (oneSidedPipe) Post(*path.Op) bool    { return true }
func (oneSidedPipe) Prepare(*path.Op) bool { return true }

func (p oneSidedPipe) CommitOp(kind wire.Kind, body []byte, op *path.Op, gather int) {
	parts, size := [][]byte{body}, len(body)
	for op.Posted < op.Size && len(parts) < p.end.terms.segments && gather > 0 {
		s := op.TakeSlice(gather)
		parts, size, gather = append(parts, s.Bytes()), size+s.Length, gather-s.Length
	}
	if size > p.end.terms.frameBody {
		p.end.fatalf("committed a frame of %d bytes", size)
	}
	p.Commit(kind, body)
	p.committed = p.committed[:len(p.committed)-1]
	p.queueFrame(kind, func() (all []byte) {
		for _, part := range parts {
			all = append(all, part...)
		}
		return all
	}, size)
	if op.Posted == op.Size {
		p.committed[len(p.committed)-1].op = op.Ref()
	}
}

func (p oneSidedPipe) CanExpose([]path.Slice) (bool, error) {
	if p.end.world.random.IntN(10) == 0 {
		return false, errors.New("the memory cannot be registered")
	}
	return true, nil
}

func (p oneSidedPipe) Expose(op *path.Op, parts []path.Slice, to []wire.Piece) []wire.Piece {
	if p.exposed == nil {
		p.exposed = map[uint32][]byte{}
	}
	l := loan{op: op.Ref()}
	for _, part := range parts {
		p.lastKey++
		p.exposed[p.lastKey], l.keys = part.Bytes(), append(l.keys, p.lastKey)
		to = append(to, wire.Piece{Key: p.lastKey, Length: uint32(part.Length)})
	}
	p.loans.Push(l)
	return to
}

func (p oneSidedPipe) Withdraw() {
	l := p.loans.Pop()
	for _, key := range l.keys {
		delete(p.exposed, key)
	}
	l.op.Unref(nil)
}

func (p oneSidedPipe) Fetch(from wire.Piece, into *bulk.Buffer, offset int, by path.Fetcher) int {
	if p.fetching == 3 {
		return 0
	}
	p.fetching++
	sink, peer := into.Bytes[offset:], p.end.peer
	sink = sink[:min(len(sink), int(from.Length), 4*p.end.terms.frameBody)]
	p.committed = append(p.committed, transfer{size: len(sink), arrive: func() {
		source, lent := peer.pipe.exposed[from.Key]
		if !lent && !peer.ended {
			p.end.fatalf("read memory that is not lent")
		}
		if p.fetching--; !lent || p.end.failure != nil {
			p.end.Failed(cause.ErrPeerDisconnected)
			return
		}
		by.Fetched(copy(sink, source[from.Addr:]))
		p.end.session.Writable()
	}})
	return len(sink)
}
