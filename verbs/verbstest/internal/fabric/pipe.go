package fabric

import (
	"time"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// A packet that its receiver is not ready for is offered again. The pause grows,
// which keeps a long stall cheap to simulate.
const (
	firstPause = 640 * time.Microsecond
	maxPause   = 200 * time.Millisecond
)

// pipe carries packets from one device to another, in order. While there is no
// way through they wait, as retransmission would have it.
type pipe struct {
	from, to *device
	// A packet acts on its receiver, and reports whether it was taken.
	packets fifo.Queue[func() bool]
	pause   time.Duration
}

func (p *pipe) send(arrive func()) { p.offer(func() bool { arrive(); return true }) }

func (p *pipe) offer(packet func() bool) {
	if p.packets.Push(packet); p.packets.Len() == 1 {
		p.from.fabric.soon(p.deliver)
	}
}

func (p *pipe) deliver() {
	f := p.from.fabric
	switch {
	case p.from.gone || p.to.gone:
	case !p.from.reaches(p.to):
		f.stalled = append(f.stalled, p)
	case !(*p.packets.Front())():
		p.pause = min(max(firstPause, 2*p.pause), maxPause)
		f.after(p.pause, p.deliver)
	default:
		p.packets.Pop()
		if p.pause = 0; p.packets.Len() > 0 {
			f.after(f.latency()/4, p.deliver)
		}
	}
}

// SetCut cuts or mends the link between two nodes.
func (f *Fabric) SetCut(a, b *Node, cut bool) {
	f.cuts[[2]*Node{a, b}], f.cuts[[2]*Node{b, a}] = cut, cut
	f.retryStalled()
}

func (f *Fabric) retryStalled() {
	for _, p := range f.stalled {
		f.soon(p.deliver)
	}
	f.stalled = nil
}

func (d *device) reaches(other *device) bool {
	return other != nil && !d.gone && !other.gone && !d.down && !other.down &&
		d.node.transport == other.node.transport && !d.fabric.cuts[[2]*Node{d.node, other.node}]
}
