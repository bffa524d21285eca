package fabric

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Statuses hold Linux's numbers on every system.
const (
	statusReset    = -104
	statusTimedOut = -110
	statusRefused  = -111
)

const (
	firstFreePort, freePorts = 32768, 28232
	// resolveTimeout is how long it takes to learn that no neighbour answers.
	resolveTimeout = time.Second
)

// stage is where an ID stands.
type stage string

const (
	idle            stage = "idle"
	listening       stage = "listening"
	resolving       stage = "resolving"
	addrResolved    stage = "resolved"
	routeResolved   stage = "routed"
	connecting      stage = "connecting"
	requested       stage = "requested"
	abandoned       stage = "abandoned by its dialler"
	accepted        stage = "accepted"
	established     stage = "established"
	disconnecting   stage = "disconnecting"
	owingDisconnect stage = "disconnected by its peer"
	ended           stage = "ended"
	unpaired        stage = "waiting to be paired"
	paired          stage = "paired"
)

type id struct {
	node          *Node
	stack         *stack
	stage         stage
	closed        bool
	device        *device
	local, remote netip.AddrPort
	options       verbs.IDOptions
	qp            *qp

	// backlog is the room left for requests that have not been reported.
	backlog    int
	unreported []*ticket
	params     verbs.ConnParams
	peer       *id
	// out carries the connection manager's messages to the peer.
	out *pipe
	// socket is set if the ID carries bytes. hijackedFrom is the stack that is yet to close it.
	socket       *socket
	hijackedFrom *stack
}

func (n *Node) newID() *id {
	n.fabric.Live.IDs++
	return &id{node: n, stage: idle}
}

// expect checks that a call suits the ID's stage.
func (i *id) expect(call string, stages ...stage) error {
	switch {
	case i.closed || i.stack == nil:
		return i.node.fabric.misuse("%s on a closed or detached ID", call)
	case i.device != nil && i.device.gone:
		return errGone
	case len(stages) > 0 && !slices.Contains(stages, i.stage):
		return i.node.fabric.misuse("%s on an ID that is %s: %w", call, i.stage, syscall.EINVAL)
	}
	return nil
}

func (i *id) raise(ev verbs.Event) {
	s := i.stack
	ev.ID = i
	if s == nil {
		return
	}
	s.cmEvents.push(func() {
		if !i.closed && i.stack == s {
			s.sink.CMEvent(ev)
		}
	})
}

func (i *id) SetOptions(options verbs.IDOptions) error {
	i.options = options
	return i.expect("SetOptions", idle, resolving, addrResolved, requested, abandoned)
}

func (i *id) Path() verbs.Path {
	path := verbs.Path{Local: i.local, Remote: i.remote}
	if i.device != nil {
		path.Device, path.Port, path.MTU = handle{i.stack, i.device}, 1, mtu
	}
	return path
}

func (i *id) Bind(addr netip.AddrPort) error {
	err := i.expect("Bind", idle)
	if err != nil {
		return err
	}
	if i.local.IsValid() {
		return i.node.fabric.misuse("an ID was bound twice: %w", syscall.EINVAL)
	}
	n, ip, port := i.node, addr.Addr().Unmap(), addr.Port()
	d := n.deviceAt(ip)
	if d == nil && !ip.IsUnspecified() {
		return fmt.Errorf("bind to %v: %w", addr, syscall.EADDRNOTAVAIL)
	}
	for tries := 0; addr.Port() == 0 && tries < freePorts && (port == 0 || n.taken(ip, port)); tries++ {
		n.lastPort = (n.lastPort + 1) % freePorts
		port = firstFreePort + n.lastPort
	}
	if n.taken(ip, port) {
		return fmt.Errorf("bind to %v: %w", addr, syscall.EADDRINUSE)
	}
	i.device, i.local, n.bound = d, netip.AddrPortFrom(ip, port), append(n.bound, i)
	return nil
}

func (n *Node) taken(ip netip.Addr, port uint16) bool {
	return slices.ContainsFunc(n.bound, func(other *id) bool {
		return other.local.Port() == port && (ip.IsUnspecified() || other.device == nil || other.local.Addr() == ip)
	})
}

func (i *id) Listen(backlog int, result func(error)) { result(i.listen(backlog)) }

func (i *id) listen(backlog int) error {
	err := i.expect("Listen", idle)
	if err != nil {
		return err
	}
	if !i.local.IsValid() {
		return i.node.fabric.misuse("Listen before Bind: %w", syscall.EINVAL)
	}
	i.stage, i.backlog = listening, max(1, backlog)
	return nil
}

func (d *device) listenerAt(port uint16) *id {
	for _, i := range d.node.bound {
		spans := i.device == nil && (i.local.Addr().Is6() || d.addr.Is4())
		if i.stage == listening && i.local.Port() == port && (i.device == d || spans) {
			return i
		}
	}
	return nil
}

func (i *id) ResolveAddr(src netip.Addr, dst netip.AddrPort) error {
	err := i.expect("ResolveAddr", idle)
	if err != nil {
		return err
	}
	err = i.route(src, dst)
	if err == nil {
		i.resolve(addrResolved, verbs.EventAddrResolved, verbs.EventAddrError)
	}
	return err
}

// route binds the ID to the device that dials dst.
func (i *id) route(src netip.Addr, dst netip.AddrPort) error {
	i.remote = netip.AddrPortFrom(dst.Addr().Unmap(), dst.Port())
	if i.device == nil {
		if !src.IsValid() || src.IsUnspecified() {
			d := i.node.routeTo(i.remote.Addr())
			if d == nil {
				return fmt.Errorf("resolve %v: %w", dst, syscall.ENODEV)
			}
			src = d.addr
		}
		port := i.local.Port()
		i.local, i.node.bound = netip.AddrPort{}, without(i.node.bound, i)
		err := i.Bind(netip.AddrPortFrom(src, port))
		if err != nil {
			return err
		}
	}
	return nil
}

func (i *id) ResolveRoute() error {
	err := i.expect("ResolveRoute", addrResolved)
	if err == nil {
		i.resolve(routeResolved, verbs.EventRouteResolved, verbs.EventRouteError)
	}
	return err
}

func (i *id) resolve(next stage, success, failure verbs.EventKind) {
	f, ev, delay := i.node.fabric, verbs.Event{Kind: success}, i.node.fabric.latency()
	if !i.device.reaches(i.node.findDevice(i.remote.Addr())) {
		next, ev, delay = i.stage, verbs.Event{Kind: failure, Status: statusTimedOut}, resolveTimeout
	}
	i.stage = resolving
	f.after(delay, func() {
		if i.stage == resolving && !i.device.gone {
			i.stage = next
			i.raise(ev)
		}
	})
}

func (i *id) Detach() (verbs.Ticket, error) {
	err := i.expect("Detach", requested, abandoned)
	if err != nil {
		return nil, err
	}
	if i.qp != nil {
		return nil, i.node.fabric.misuse("Detach of a request that has a QP")
	}
	i.stack.ids, i.stack = without(i.stack.ids, i), nil
	return &ticket{i}, nil
}

func (*id) Join(netip.Addr) error  { return errNoDatagrams }
func (*id) Leave(netip.Addr) error { return errNoDatagrams }

// Close lets the QP work until a worker gets round to destroying it.
func (i *id) Close(done func()) {
	if i.hijackedFrom != nil {
		i.hijackedFrom.host.Defer(done)
		i.hijackedFrom = nil
		return
	}
	if i.closed || i.stack == nil {
		_ = i.node.fabric.misuse("Close of a closed or detached ID")
		return
	}
	i.closed = true
	i.stack.host.Offload(verbs.LaneTeardown, i.destroy, done)
}

func (i *id) destroy() {
	if i.qp != nil {
		i.qp.destroy()
	}
	i.hangUp()
	if i.stack != nil {
		i.stack.ids = without(i.stack.ids, i)
	}
	i.closed, i.node.bound = true, without(i.node.bound, i)
	i.node.fabric.Live.IDs--
}
