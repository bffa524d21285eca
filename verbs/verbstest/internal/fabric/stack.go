package fabric

import (
	"errors"
	"fmt"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

var errNoDatagrams = unsupported("datagrams")

func unsupported(what string) error {
	return fmt.Errorf("the simulated device has no %s: %w", what, errors.ErrUnsupported)
}

// stack is one loop's use of a node.
type stack struct {
	node *Node
	host verbs.Host
	sink verbs.Sink
	// As with real descriptors, there is no order between these, or with a CQ.
	cmEvents, deviceEvents *channel

	ids     []*id
	pds     map[*device]int
	objects int
	closed  bool
}

func newStack(n *Node, host verbs.Host, sink verbs.Sink) *stack {
	s := &stack{node: n, host: host, sink: sink, pds: map[*device]int{}}
	s.cmEvents, s.deviceEvents = s.newChannel(), s.newChannel()
	n.stacks = append(n.stacks, s)
	n.fabric.Live.Stacks++
	return s
}

func (s *stack) Devices(result func([]verbs.DeviceInfo, error)) { result(s.listDevices()) }

func (s *stack) listDevices() ([]verbs.DeviceInfo, error) {
	var all []verbs.DeviceInfo
	for _, d := range s.node.devices() {
		all = append(all, d.info())
	}
	return all, nil
}

func (s *stack) NewID(service verbs.Service) (verbs.ID, error) {
	if s.closed {
		return nil, s.node.fabric.misuse("NewID on a closed stack")
	}
	if service != verbs.Reliable {
		return nil, errNoDatagrams
	}
	i := s.node.newID()
	s.own(i)
	return i, nil
}

func (s *stack) own(i *id) { i.stack, s.ids = s, append(s.ids, i) }

func (s *stack) Adopt(t verbs.Ticket) (verbs.ID, error) {
	request, ok := t.(*ticket)
	if !ok || request.id == nil || request.id.node != s.node || s.closed {
		t.Discard()
		return nil, s.node.fabric.misuse("Adopt needs an open stack and an unused ticket of the same node")
	}
	if request.id.device.gone {
		t.Discard()
		return nil, errGone
	}
	i := request.id
	request.id = nil
	s.own(i)
	return i, nil
}

// ticket is a request that belongs to no stack.
type ticket struct{ id *id }

func (t *ticket) Discard() {
	if t.id != nil {
		t.id.destroy()
		t.id = nil
	}
}

func (s *stack) Close(done func()) {
	f := s.node.fabric
	if s.closed || len(s.ids)+s.objects > 0 {
		_ = f.misuse("a stack was closed twice, or with %d IDs and %d other objects open", len(s.ids), s.objects)
	}
	if !s.closed {
		f.Live.Stacks--
	}
	s.closed, s.node.stacks = true, without(s.node.stacks, s)
	s.host.Defer(done)
}

// channel hands events to the loop, in order and a little late.
type channel struct {
	stack   *stack
	timer   verbs.Timer
	pending fifo.Queue[func()]
}

func (s *stack) newChannel() *channel {
	c := &channel{stack: s}
	c.timer = s.host.NewTimer(c.drain)
	return c
}

func (c *channel) push(deliver func()) {
	c.pending.Push(deliver)
	if c.pending.Len() == 1 {
		c.timer.Reset(c.stack.node.fabric.latency())
	}
}

func (c *channel) drain() {
	for c.pending.Len() > 0 && !c.stack.closed {
		c.pending.Pop()()
	}
}
