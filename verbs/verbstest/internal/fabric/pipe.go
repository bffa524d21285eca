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
	packets  fifo.Queue[packet]
	pause    time.Duration
	// mtu, if not zero, is the largest payload of one packet.
	mtu int
}

type packet struct {
	// arrive acts on the receiver, and reports whether the packet was taken.
	arrive func() bool
	size   int
	// due is when it gets there, after the link's delay and losses.
	due time.Time
}

// Conditions mirrors the public type.
type Conditions struct {
	Delay     time.Duration
	Loss      float64
	BlackHole int
}

// A lost packet is sent again after firstResend, and then at doubling intervals, as by TCP.
const firstResend = 200 * time.Millisecond

func (p *pipe) send(arrive func()) {
	p.offer(func() bool {
		arrive()
		return true
	})
}

func (p *pipe) offer(arrive func() bool) { p.carry(0, arrive) }

// carry is offer for a packet with a payload.
func (p *pipe) carry(size int, arrive func() bool) {
	f, link := p.from.fabric, p.conditions()
	due := f.now.Add(link.Delay)
	for resend := firstResend; link.Loss > 0 && f.random.Float64() < link.Loss; resend = min(2*resend, time.Minute) {
		due = due.Add(resend)
	}
	if p.mtu > 0 {
		size = min(size, p.mtu)
	}
	p.packets.Push(packet{arrive, size, due})
	if p.packets.Len() == 1 {
		f.soon(p.deliver)
	}
}

func (p *pipe) conditions() Conditions {
	return p.from.fabric.conditions[[2]*Node{p.from.node, p.to.node}]
}

func (p *pipe) deliver() {
	f, next, hole := p.from.fabric, *p.packets.Front(), p.conditions().BlackHole
	switch {
	case p.from.gone || p.to.gone:
	case next.due.After(f.now):
		f.after(next.due.Sub(f.now), p.deliver)
	case !p.from.reaches(p.to), hole > 0 && next.size > hole:
		f.stalled = append(f.stalled, p)
	case !next.arrive():
		p.pause = min(max(firstPause, 2*p.pause), maxPause)
		f.after(p.pause, p.deliver)
	default:
		p.packets.Pop()
		p.pause = 0
		if p.packets.Len() > 0 {
			f.after(f.latency()/4, p.deliver)
		}
	}
}

// SetCut cuts or mends the link between two nodes.
func (f *Fabric) SetCut(a, b *Node, cut bool) {
	f.cuts[[2]*Node{a, b}], f.cuts[[2]*Node{b, a}] = cut, cut
	f.retryStalled()
}

// SetConditions changes the link between two nodes, for the packets that follow.
func (f *Fabric) SetConditions(a, b *Node, c Conditions) {
	f.conditions[[2]*Node{a, b}], f.conditions[[2]*Node{b, a}] = c, c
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
