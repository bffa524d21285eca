package endpoint

import (
	"errors"
	"time"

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

	credits, held  int
	reserved       []byte
	status         path.Status
	mustTell, gone bool
	// Transfers wait in committed until Flush.
	committed []transfer
	inFlight  fifo.Queue[transfer]
}

type transfer struct {
	due    time.Duration
	size   int
	arrive func()
}

func (p *pipe) Reserve(size int) []byte {
	if p.reserved != nil {
		p.end.fatalf("reserved twice")
	}
	size = min(size, p.end.terms.frameBody)
	if p.credits > 0 && !p.gone {
		p.reserved = make([]byte, 0, size)
	}
	return p.reserved
}

func (p *pipe) Send(kind wire.Kind, body []byte) bool {
	frame := p.Reserve(len(body))
	if frame != nil {
		p.Commit(kind, append(frame, body...))
	}
	return frame != nil
}

func (p *pipe) Cancel() { p.reserved = nil }

func (p *pipe) Commit(kind wire.Kind, body []byte) {
	if p.reserved == nil || len(body) > cap(p.reserved) || (len(body) > 0 && &body[0] != &p.reserved[:1][0]) {
		p.end.fatalf("committed %d bytes that are not the reservation", len(body))
	}
	p.reserved, p.credits = nil, p.credits-1
	p.queueFrame(kind, body)
}

func (p *pipe) queueFrame(kind wire.Kind, body []byte) {
	status, peer := p.status, p.end.peer
	p.mustTell = false
	p.committed = append(p.committed, transfer{size: len(body), arrive: func() {
		if peer.ending || peer.failure != nil {
			return
		}
		f := path.Frame{Kind: kind, Status: status, Body: body}
		if kind.IsData() {
			f.Buffer.Bytes = f.Body
			peer.pipe.held++
		}
		err := peer.endpoint.Frame(&f)
		if err != nil {
			peer.Lost(cause.Protocol(err))
		}
	}})
}

func (p *pipe) Announce(status path.Status) { p.status, p.mustTell = status, true }

func (p *pipe) Flush(path.Hints) bool {
	if p.mustTell {
		p.queueFrame(wire.Update, nil)
	}
	for _, t := range p.committed {
		p.freeAt = max(p.freeAt, p.end.world.now)
		if p.rate > 0 {
			p.freeAt += time.Duration(t.size) * time.Second / time.Duration(p.rate)
		}
		t.due = p.freeAt + p.delay
		p.inFlight.Push(t)
	}
	p.committed = nil
	return p.inFlight.Len() == 0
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
	t.arrive()
	// A completion comes only where something waits for it.
	p.end.scheduled = p.end.scheduled || p.end.closing
	return true
}

func (p *pipe) Release(buffer path.Buffer) {
	p.held--
	if p.held < 0 {
		p.end.fatalf("released a frame twice")
	}
	clear(buffer.Bytes)
	p.end.peer.pipe.credits++
	p.end.peer.endpoint.Writable()
}

func (p *pipe) Tick(time.Duration) (bool, error) { return false, nil }

// destroy drops what is under way, and disconnects a peer that can hear it.
func (p *pipe) destroy() {
	p.gone, p.inFlight = true, fifo.Queue[transfer]{}
	peer := p.end.peer
	if !p.silent && !peer.ending && !peer.endpoint.EndedCleanly() {
		peer.Lost(cause.ErrPeerDisconnected)
	}
}
