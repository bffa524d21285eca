package fabric

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	mtu       = 1024
	maxInline = 220
)

var errGone = fmt.Errorf("the device has been removed: %w", syscall.ENODEV)

// device is an adapter with one port and at most one IP address.
type device struct {
	fabric *Fabric
	node   *Node
	name   string
	addr   netip.Addr
	// address is the port's own on its network.
	address    verbs.PortAddress
	network    string
	limits     verbs.Limits
	can        verbs.Capabilities
	down, gone bool

	qps  []*qp
	cqs  []*cq
	srqs []*srq
	// Regions are found by their keys, and windows by their keys' upper 24 bits.
	regions map[uint32]*region
	windows map[uint32]*window
	lastKey uint32
}

// AddDevice gives the node a device at an address that no other has.
func (n *Node) AddDevice(addr netip.Addr) error {
	addr = addr.Unmap()
	if !addr.IsValid() || addr.IsUnspecified() || n.findDevice(addr) != nil {
		return fmt.Errorf("cannot add a device at %v: use a specific address that no other device has", addr)
	}
	n.fabric.ports[""]++
	n.addDevice(addr, Port{MTU: mtu})
	return nil
}

func (n *Node) addDevice(addr netip.Addr, port Port) *device {
	d := &device{
		fabric: n.fabric, node: n, name: fmt.Sprint("sim", n.added), addr: addr, network: port.Network,
		regions: map[uint32]*region{}, windows: map[uint32]*window{},
		limits: verbs.Limits{
			QPs: 1 << 16, QueueDepth: 1 << 13, CQDepth: 1 << 15, SRQDepth: 1 << 13, Segments: 6, ReadSegments: 6,
			InitiatorDepth: 16, ResponderResources: 16, MessageSize: 1 << 30, CompletionVectors: 2,
			ConnectData: 56, AcceptData: 196, RejectData: 148,
		},
		can: verbs.Capabilities{
			SRQ: true, Windows: true, SendInvalidate: true, Immediate: true, Atomics: true, SolicitedArming: true,
			RNRRetry: true, LastWQE: true,
		},
	}
	if n.isIWARP() {
		d.can = verbs.Capabilities{SRQ: true}
		d.limits.ReadSegments, d.limits.ConnectData, d.limits.AcceptData, d.limits.RejectData = 1, 252, 252, 252
	}
	n.added++
	d.address = d.newAddress(port)
	n.fabric.devices = append(n.fabric.devices, d)
	return d
}

func (d *device) info() verbs.DeviceInfo {
	port := verbs.PortInfo{Number: 1, Active: !d.down, MTU: d.address.MTU}
	if d.addr.IsValid() {
		port.Addrs = []netip.Addr{d.addr}
	}
	return verbs.DeviceInfo{Name: d.name, Transport: d.node.transport, Limits: d.limits, Capabilities: d.can, Ports: []verbs.PortInfo{port}}
}

// Raise makes an event happen to the node's device at addr.
func (n *Node) Raise(addr netip.Addr, kind verbs.DeviceEventKind) error {
	devices := n.devices()
	at := slices.IndexFunc(devices, func(d *device) bool { return d.address.GID == addr.Unmap() })
	if at < 0 {
		return fmt.Errorf("the node has no device at %v", addr)
	}
	d := devices[at]
	switch kind {
	case verbs.DeviceRemoved:
		d.remove()
	case verbs.DeviceFatal:
		d.announce(kind)
		d.remove()
		fresh := n.addDevice(d.addr, Port{Network: d.network})
		d.address.Device = fresh.name
		fresh.address = d.address
	case verbs.PortDown, verbs.PortUp:
		d.down = kind == verbs.PortDown
		d.announce(kind)
		d.fabric.retryStalled()
	case verbs.AddressChanged:
		d.announce(kind)
		d.tellIDs(verbs.EventAddrChange)
	case verbs.CQError:
		pick(d.fabric, d.cqs, (*cq).fail)
	case verbs.SRQError:
		pick(d.fabric, d.srqs, (*srq).fail)
	case verbs.QPFatal, verbs.QPAccessError, verbs.QPRequestError:
		pick(d.fabric, d.qps, func(q *qp) { q.failWith(kind) })
	default:
		return fmt.Errorf("cannot raise %q, which only follows from the use of a queue", kind)
	}
	return nil
}

func pick[T any](f *Fabric, from []T, act func(T)) {
	if len(from) > 0 {
		act(from[f.random.IntN(len(from))])
	}
}

// remove stops the device dead: it flushes nothing, and tells no peer.
func (d *device) remove() {
	d.gone = true
	d.fabric.devices = without(d.fabric.devices, d)
	d.announce(verbs.DeviceRemoved)
	d.tellIDs(verbs.EventDeviceRemoval)
}

func (d *device) announce(kind verbs.DeviceEventKind) {
	ev := verbs.DeviceEvent{Kind: kind}
	if kind == verbs.PortDown || kind == verbs.PortUp || kind == verbs.AddressChanged {
		ev.Port = 1
	}
	for _, s := range d.node.stacks {
		if s.pds[d] > 0 {
			handle{s, d}.raise(ev, nil)
		}
	}
}

func (d *device) tellIDs(kind verbs.EventKind) {
	for _, s := range d.node.stacks {
		for _, i := range s.ids {
			if i.device == d && i.socket == nil && i.stage != unpaired && i.stage != paired {
				i.raise(verbs.Event{Kind: kind})
			}
		}
	}
}

func (d *device) newKey() uint32 {
	d.lastKey++
	return d.lastKey << 8
}

func without[T comparable](all []T, one T) []T {
	return slices.DeleteFunc(all, func(other T) bool { return other == one })
}

// handle is a device as one stack sees it.
type handle struct {
	stack *stack
	*device
}

func (h handle) Info() verbs.DeviceInfo { return h.info() }

// raise queues a device event, which lapses if its subject is closed first.
func (h handle) raise(ev verbs.DeviceEvent, subject *object) {
	ev.Device = h
	h.stack.deviceEvents.push(func() {
		if subject == nil || !subject.closed {
			h.stack.sink.DeviceEvent(ev)
		}
	})
}

// object is what all that is made on a device has in common.
type object struct {
	handle
	kind   string
	closed bool
	// users counts what must be closed first.
	users int
}

// usable reports a call on a closed object, or one whose device has gone.
func (o *object) usable(call string) error {
	if o.closed {
		return o.fabric.misuse("%s on a closed %s", call, o.kind)
	}
	if o.gone {
		return errGone
	}
	return nil
}

func (o *object) open(live *int) {
	*live++
	o.stack.objects++
}

func (o *object) close(live *int) error {
	if o.closed {
		return o.fabric.misuse("a %s was closed twice", o.kind)
	}
	if o.users > 0 {
		return o.fabric.misuse("a %s was closed while in use: %w", o.kind, syscall.EBUSY)
	}
	o.closed = true
	*live--
	o.stack.objects--
	return nil
}
