package fabric

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Node is a machine. It is the provider, and the simulator, of its loops.
type Node struct {
	fabric    *Fabric
	transport verbs.Transport
	frozen    bool
	stacks    []*stack
	// bound holds the IDs that have a port.
	bound    []*id
	lastPort uint16
	added    int
}

// AddNode returns a machine without devices.
func (f *Fabric) AddNode(transport verbs.Transport) *Node {
	return &Node{fabric: f, transport: transport}
}

// SetFrozen stops or resumes the node's loops. Its devices go on.
func (n *Node) SetFrozen(frozen bool) { n.frozen = frozen }

// Name implements [verbs.Provider].
func (*Node) Name() string { return "fabric" }

// Open implements [verbs.Provider].
func (n *Node) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	if len(n.devices()) == 0 {
		return nil, fmt.Errorf("the simulated node has %w; call AddDevice", verbs.ErrNoDevice)
	}
	if n.isIWARP() {
		return socketStack{newStack(n, host, sink)}, nil
	}
	return newStack(n, host, sink), nil
}

// Simulator implements [loop.Simulated].
func (n *Node) Simulator() loop.Simulator { return simulator{n} }

type simulator struct{ *Node }

func (s simulator) Now() time.Time                { return s.fabric.now }
func (s simulator) Go(worker func())              { s.fabric.soon(worker) }
func (s simulator) RunUntil(finished func() bool) { s.fabric.RunUntil(Forever, finished) }

// Sleep lets time pass inside a step, as a call that blocks its loop does.
func (s simulator) Sleep(d time.Duration) { s.fabric.now = s.fabric.now.Add(d) }

func (s simulator) Attach(l *loop.Loop) *rand.Rand {
	f := s.fabric
	f.loops = append(f.loops, attached{l, s.Node})
	f.Live.Loops++
	return rand.New(rand.NewPCG(f.random.Uint64(), f.random.Uint64()))
}

func (s simulator) AfterFunc(ctx context.Context, fn func()) (stop func() bool) {
	w := &watch{ctx, fn}
	s.fabric.watches = append(s.fabric.watches, w)
	return func() bool {
		waiting := w.ctx != nil
		w.ctx = nil
		return waiting
	}
}

func (n *Node) isIWARP() bool { return n.transport == verbs.IWARP }

func (n *Node) devices() []*device {
	return slices.DeleteFunc(slices.Clone(n.fabric.devices), func(d *device) bool { return d.node != n })
}

// findDevice returns the device at addr that is iWARP if the node is, and otherwise is not.
func (n *Node) findDevice(addr netip.Addr) *device {
	for _, d := range n.fabric.devices {
		if d.addr == addr.Unmap() && d.node.isIWARP() == n.isIWARP() {
			return d
		}
	}
	return nil
}

func (n *Node) deviceAt(addr netip.Addr) *device {
	d := n.findDevice(addr)
	if d != nil && d.node == n {
		return d
	}
	return nil
}

// routeTo picks the device to dial from: the destination itself, or else the one
// whose address shares the longest prefix with it.
func (n *Node) routeTo(dst netip.Addr) *device {
	devices := n.devices()
	for bits := dst.BitLen(); bits >= 0; bits-- {
		for _, d := range devices {
			if netip.PrefixFrom(dst, bits).Contains(d.addr) {
				return d
			}
		}
	}
	return nil
}
