package fabric

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Port mirrors the public type.
type Port struct {
	Network    string
	MTU, Speed int
}

// AddPort gives the node a device without an IP address, and returns its GID.
func (n *Node) AddPort(p Port) netip.Addr {
	n.fabric.ports[p.Network]++
	d := n.addDevice(netip.Addr{}, p)
	return d.address.GID
}

// newAddress numbers the ports of each network from 1, so two networks have the same addresses.
func (d *device) newAddress(p Port) verbs.PortAddress {
	f := d.fabric
	number := f.ports[p.Network]
	a := verbs.PortAddress{Device: d.name, Port: 1, Kind: verbs.AddressRoCEv2, GID: d.addr, MTU: p.MTU, Speed: p.Speed}
	if !d.addr.IsValid() {
		a.GID = netip.AddrFrom16([16]byte{0: 0xfe, 1: 0x80, 14: byte(number >> 8), 15: byte(number)})
	}
	if d.node.transport == verbs.InfiniBand {
		a.Kind, a.LID = verbs.AddressInfiniBand, uint16(number)
	}
	return a
}

// PortAddresses implements [verbs.Pairer].
func (s *stack) PortAddresses() (all []verbs.PortAddress) {
	for _, d := range s.node.devices() {
		if !d.down && !s.node.isIWARP() {
			all = append(all, d.address)
		}
	}
	return all
}

// NewPairedID implements [verbs.Pairer].
func (s *stack) NewPairedID(local verbs.PortAddress) (verbs.PairedID, error) {
	devices := s.node.devices()
	at := slices.IndexFunc(devices, func(d *device) bool { return d.address == local })
	if at < 0 {
		return nil, errGone
	}
	i := s.node.newID()
	s.own(i)
	i.stage, i.device = unpaired, devices[at]
	return pairedID{i}, nil
}

type pairedID struct{ *id }

func (i pairedID) ConnectQP(p verbs.PairedParams, done func(error)) {
	var err error
	i.stack.host.Offload(verbs.LaneDial, func() { err = i.connect(p) }, func() { done(err) })
}

func (i pairedID) connect(p verbs.PairedParams) error {
	switch {
	case i.closed, i.device.gone:
		return errGone
	case i.qp == nil || i.stage != unpaired:
		return i.node.fabric.misuse("ConnectQP needs a QP that is not connected: %w", syscall.EINVAL)
	case i.qp.state == verbs.QPFailed:
		return fmt.Errorf("the QP has failed: %w", syscall.EINVAL)
	}
	i.stage, i.qp.paired, i.qp.state = paired, &p, verbs.QPReady
	to := i.device.neighbour(p.Remote)
	i.qp.out, i.qp.back = &pipe{from: i.device, to: to, mtu: p.MTU}, &pipe{from: i.device, to: to, mtu: p.MTU}
	return nil
}

// neighbour returns the device that has an address on d's own network, or one that has gone.
func (d *device) neighbour(a verbs.PortAddress) *device {
	for _, other := range d.fabric.devices {
		if other.network == d.network && other.node.transport == d.node.transport && other.has(a) {
			return other
		}
	}
	return &device{fabric: d.fabric, node: d.node, gone: true}
}

func (d *device) has(a verbs.PortAddress) bool {
	if a.Kind == verbs.AddressInfiniBand {
		return d.address.LID == a.LID
	}
	return d.address.GID == a.GID
}

// deliver gives a request to the QP that it is addressed to, or reports false to have it sent
// again. As on an adapter, only the sender's address and sequence number are checked.
func (q *qp) deliver(r *request) bool {
	if q.paired == nil {
		return q.id.peer.qp.serve(q, r)
	}
	far := q.out.to
	at := slices.IndexFunc(far.qps, func(other *qp) bool { return other.number == q.paired.RemoteQP })
	if at >= 0 {
		target := far.qps[at]
		if target.paired != nil && q.has(target.paired.Remote) && target.paired.RemotePSN == q.paired.PSN {
			return target.serve(q, r)
		}
		if target.state == verbs.QPReady {
			q.fabric.Strays = append(q.fabric.Strays, append(bytes.Clone(r.data), gather(r.Segments)...))
		}
	}
	return true
}
