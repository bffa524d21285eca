package conn

import (
	"errors"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	// assemblyLimit bounds one connection's undelivered large messages, unless
	// there is only one.
	assemblyLimit = 8 << 20
	// progressStep is what a large message must gain in each StallTimeout, and the
	// size of one Read.
	progressStep = 1 << 20
)

// Violations by the peer.
var (
	errFragment = errors.New("sent the fragments of a message out of turn")
	errLend     = errors.New("lent a message although Reads were not agreed")
)

// assemblies are a connection's large messages on their way in.
type assemblies struct {
	// filling is the split message whose fragments are arriving.
	filling *assembly
	// fetching holds the lent messages that have Reads left to post.
	fetching fifo.Queue[*assembly]
	// undelivered is the size of them all, and incomplete their number.
	undelivered, incomplete int
	lendsDone               uint8
	// gained counts the bytes, and slow the ticks, since the last progress.
	gained, slow int
	released     bool
}

// assembly is one large message.
type assembly struct {
	owner        *managed
	buffer       *bulk.Buffer
	size, filled int
	givenAway    bool

	// pieces is what is left to ask for, which lands from requested on.
	lent      bool
	pieces    []wire.Piece
	store     [wire.MaxPieces]wire.Piece
	requested int
	// If the buffer cannot be registered, Reads bounce through the pool.
	registering, bounces bool
}

var assemblyPool = sync.Pool{New: func() any { return new(assembly) }}

func (a *assembly) whole() bool { return a.filled == a.size }

// Wake implements budget.Claimant.
func (p *managed) Wake() { p.link.work.Schedule() }

// beginLarge reserves a message's whole size. A paused connection starts nothing,
// so that it never holds memory which others are waiting for.
func (p *managed) beginLarge(frame *arrival) (bool, error) {
	l, lent := p.link, frame.kind == wire.Lend
	large, err := wire.ParseLarge(frame.kind, frame.body, l.maxMessage)
	if err == nil && lent && !p.fetches() {
		err = errLend
	}
	if err != nil {
		return false, err
	}
	if !l.mayDeliver() || (lent && !l.sending) || (p.undelivered > 0 && p.undelivered+large.Size > assemblyLimit) || p.ready.Len() > maxWindow {
		l.home.reassembly.Withdraw(p)
		return false, nil
	}
	if !l.home.reassembly.Reserve(p, large.Size) {
		return false, nil
	}
	a := assemblyPool.Get().(*assembly)
	a.owner, a.buffer, a.size, a.lent = p, l.home.buffers.Get(large.Size), large.Size, lent
	p.undelivered += a.size
	p.incomplete++
	p.ready.Push(arrival{kind: frame.kind, assembly: a})
	if lent {
		a.pieces, a.requested = a.store[:large.Pieces()], len(large.Prefix)
		for i := range a.pieces {
			a.pieces[i] = large.Piece(i)
		}
		p.fetching.Push(a)
	} else {
		p.filling = a
	}
	return true, p.fill(a, large.Prefix)
}

func (p *managed) fill(a *assembly, part []byte) error {
	if len(part) > a.size-a.filled {
		return errOversized
	}
	p.advance(a, copy(a.buffer.Bytes[a.filled:], part))
	return nil
}

func (p *managed) advance(a *assembly, n int) {
	a.filled += n
	if p.gained += n; p.gained >= progressStep || a.whole() {
		p.gained, p.slow = 0, 0
	}
	if !a.whole() {
		return
	}
	// From here on the message is bounded by its connection alone.
	p.incomplete--
	p.link.home.reassembly.Release(a.size)
	p.link.countReceived(1, a.size)
	if !a.lent {
		p.filling = nil
		return
	}
	p.lendsDone++
	p.link.conn.messagesFetched.Add(1)
	p.tell()
}

func (p *managed) dropAssembly(a *assembly) {
	h := p.link.home
	if !a.whole() {
		h.reassembly.Release(a.size)
	}
	if !a.givenAway {
		h.buffers.Put(a.buffer)
	}
	if p.undelivered -= a.size; !a.registering {
		*a = assembly{}
		assemblyPool.Put(a)
	}
}

func (p *managed) watchAssemblies() {
	if p.incomplete == 0 {
		return
	}
	if p.slow++; p.link.lasted(p.slow, p.link.conn.cfg.StallTimeout) {
		p.link.stalled("a large message has been arriving at under 1 MiB")
	}
}

// postUrgent posts the Reads that fetch lent messages. They go before the backlog,
// which may itself be waiting for the peer.
func (p *managed) postUrgent() {
	l := p.link
	for p.fetching.Len() > 0 && l.reads < l.readDepth && l.hasRoom(1) {
		a := *p.fetching.Front()
		piece := &a.pieces[0]
		sink, keep, ok := p.sinkFor(a, min(int(piece.Length), progressStep))
		if !ok {
			return
		}
		l.reads++
		request := l.add(verbs.OpRead, 0, keep)
		request.Key, request.RemoteAddr, request.Segments = piece.Key, piece.Addr, append(request.Segments, sink)
		a.requested += keep.size
		piece.Addr += uint64(keep.size)
		if piece.Length -= uint32(keep.size); piece.Length == 0 {
			a.pieces = a.pieces[1:]
		}
		if len(a.pieces) == 0 {
			p.fetching.Pop()
		}
		if !a.bounces {
			// Each message is delivered when it is whole, not when the batch is.
			l.signalLast()
		}
	}
}

func (p *managed) sinkFor(a *assembly, n int) (sink verbs.Segment, keep held, ok bool) {
	l, d := p.link, p.link.qp.Device()
	if a.bounces {
		if sink, ok = l.qp.SendBuffer(); ok {
			sink.Bytes = sink.Bytes[:min(n, len(sink.Bytes))]
		}
		return sink, held{buffer: sink, waiter: a, size: len(sink.Bytes)}, ok
	}
	if reg := d.Registered(a.buffer.Region()); reg != nil {
		return verbs.Segment{Bytes: a.buffer.Bytes[a.requested : a.requested+n], Key: reg.LocalKey()}, held{waiter: a, size: n}, true
	}
	if !a.registering {
		a.registering = true
		d.Register(a.buffer.Region(), func(err error) {
			a.registering, a.bounces = false, err != nil
			l.work.Schedule()
		})
	}
	return sink, keep, false
}

func (a *assembly) completed(l *link, h held, failure error) {
	l.reads--
	if failure == nil {
		copy(a.buffer.Bytes[a.filled:], h.buffer.Bytes)
		a.owner.silent = 0
		a.owner.advance(a, h.size)
	}
}
