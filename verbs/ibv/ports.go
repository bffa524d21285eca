//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"bytes"
	"math"
	"net"
	"net/netip"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// otherTransport is that of a device, such as EFA, with a protocol of its own.
const otherTransport verbs.Transport = "other"

// ports is the part of a device's description that can change.
type ports struct {
	infos       []verbs.PortInfo
	transport   verbs.Transport
	messageSize int
	gids        []gid
	attrs       []C.struct_ibv_port_attr
	// addresses are those that pairing may use.
	addresses []portAddress
	// gidRoom is the size of all the GID tables together.
	gidRoom int
	// sharedLID means that a LID alone does not name a port, as on a virtual function.
	sharedLID bool
}

func queryPorts(context *C.struct_ibv_context, count int) (ports, error) {
	p := ports{transport: otherTransport, messageSize: math.MaxInt32}
	switch context.device.transport_type {
	case C.IBV_TRANSPORT_IB:
		p.transport = verbs.InfiniBand
	case C.IBV_TRANSPORT_IWARP:
		p.transport = verbs.IWARP
	}
	for number := 1; number <= count; number++ {
		attr, err := queryPort(context, number)
		if err != nil {
			return p, err
		}
		if p.transport == verbs.InfiniBand && attr.link_layer == C.IBV_LINK_LAYER_ETHERNET {
			p.transport = verbs.RoCE
		}
		p.messageSize = int(min(uint32(p.messageSize), uint32(attr.max_msg_sz)))
		p.attrs = append(p.attrs, attr)
		p.gidRoom += int(attr.gid_tbl_len)
		p.sharedLID = p.sharedLID || attr.flags&C.IBV_QPF_GRH_REQUIRED != 0
		p.infos = append(p.infos, verbs.PortInfo{Number: number, Active: attr.state == C.IBV_PORT_ACTIVE, MTU: mtuBytes(int(attr.active_mtu))})
	}
	p.gids = queryGIDs(context, p.gidRoom)
	// Without interfaces a port is described all the same, as having no address.
	interfaces, _ := net.Interfaces()
	for i := range p.infos {
		p.findInterfaces(&p.infos[i], interfaces)
	}
	return p, nil
}

func (p *ports) findInterfaces(port *verbs.PortInfo, interfaces []net.Interface) {
	var names []string
	for _, ifc := range interfaces {
		if slices.ContainsFunc(p.gids, func(g gid) bool { return g.port == port.Number && g.belongsTo(ifc, p.transport) }) {
			names = append(names, ifc.Name)
			port.Addrs = append(port.Addrs, addrsOf(ifc)...)
		}
	}
	if len(names) == 1 {
		port.Interface = names[0]
	}
}

func (p *ports) unusable() string {
	switch {
	case p.transport == otherTransport:
		return ownTransport
	case p.transport == verbs.RoCE && p.gidRoom == 0:
		return roceOff
	}
	return ""
}

func (p *ports) serves(addr netip.Addr) bool {
	return slices.ContainsFunc(p.infos, func(port verbs.PortInfo) bool { return slices.Contains(port.Addrs, addr) })
}

func queryPort(context *C.struct_ibv_context, port int) (C.struct_ibv_port_attr, error) {
	var attr C.struct_ibv_port_attr
	result, errno := C.rr_query_port(context, C.uint8_t(port), &attr)
	return attr, check(result, errno)
}

// mtuBytes decodes enum ibv_mtu.
func mtuBytes(code int) int { return 128 << code }

// gid is one of a port's addresses on the fabric.
type gid struct {
	value                [16]byte
	port, index, ifindex int
	routable             bool // RoCE v2
}

// queryGIDs reads the kernel's cache, and returns no entry for a device that has gone.
func queryGIDs(context *C.struct_ibv_context, room int) []gid {
	entries := make([]C.struct_ibv_gid_entry, room+1)
	count := C.ibv_query_gid_table(context, &entries[0], C.size_t(len(entries)), 0)
	var gids []gid
	for _, e := range entries[:max(count, 0)] {
		gids = append(gids, gid{e.gid, int(e.port_num), int(e.gid_index), int(e.ndev_ifindex), e.gid_type == C.IBV_GID_TYPE_ROCE_V2})
	}
	return gids
}

func (g gid) belongsTo(ifc net.Interface, transport verbs.Transport) bool {
	const ipoibAddrLen = 20
	switch {
	case transport == verbs.RoCE:
		// The index may be one of another network namespace.
		return g.ifindex == ifc.Index && g.derivesFrom(ifc)
	case g.ifindex != 0:
		return g.ifindex == ifc.Index
	case transport == verbs.IWARP:
		return bytes.Equal(ifc.HardwareAddr, g.value[:6]) ||
			ifc.Flags&net.FlagLoopback != 0 && g.value == [16]byte{}
	}
	// An IPoIB interface's hardware address ends with its port's GUID.
	return len(ifc.HardwareAddr) == ipoibAddrLen && bytes.HasSuffix(ifc.HardwareAddr, g.value[8:])
}

// derivesFrom reports whether a RoCE GID is one of the interface's addresses,
// or the default one that holds its MAC address.
func (g gid) derivesFrom(ifc net.Interface) bool {
	mac := ifc.HardwareAddr
	if len(mac) == 6 && [8]byte(g.value[8:]) == [8]byte{mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]} {
		return true
	}
	return slices.ContainsFunc(addrsOf(ifc), func(a netip.Addr) bool { return a.As16() == g.value })
}

func addrsOf(ifc net.Interface) []netip.Addr {
	var addrs []netip.Addr
	listed, _ := ifc.Addrs()
	for _, entry := range listed {
		prefix, err := netip.ParsePrefix(entry.String())
		if err != nil {
			continue
		}
		addr := prefix.Addr()
		if addr.IsLinkLocalUnicast() {
			addr = addr.WithZone(ifc.Name)
		}
		addrs = append(addrs, addr)
	}
	return addrs
}
