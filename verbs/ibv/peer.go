//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// hopLimit is the one that datagrams to a single peer start with.
const hopLimit = 64

// ecnBits are the part of the traffic class that switches change on the way.
const ecnBits = 3

// route is what Peer.Route holds.
type route struct {
	gid                                             [16]byte
	qkey, flow                                      uint32
	lid                                             uint16
	port, gidIndex, hops, class, sl, pathBits, rate uint8
	global                                          uint8
}

func (r route) encode() (b [40]byte) {
	copy(b[:], r.gid[:])
	binary.BigEndian.PutUint32(b[16:], r.qkey)
	binary.BigEndian.PutUint32(b[20:], r.flow)
	binary.BigEndian.PutUint16(b[24:], r.lid)
	copy(b[26:], []byte{r.port, r.gidIndex, r.hops, r.class, r.sl, r.pathBits, r.rate, r.global})
	return b
}

func decodeRoute(b [40]byte) route {
	return route{
		[16]byte(b[:]), binary.BigEndian.Uint32(b[16:]), binary.BigEndian.Uint32(b[20:]), binary.BigEndian.Uint16(b[24:]),
		b[26], b[27], b[28], b[29], b[30], b[31], b[32], b[33],
	}
}

// peerOf reads the answer to a datagram request or a join.
func (d *device) peerOf(e *C.struct_rr_event, ip netip.Addr) verbs.Peer {
	a := &e.route
	r := route{
		gid: a.grh.dgid, qkey: uint32(e.qkey), flow: uint32(a.grh.flow_label), lid: uint16(a.dlid), port: uint8(a.port_num),
		gidIndex: uint8(a.grh.sgid_index), hops: uint8(a.grh.hop_limit), class: uint8(a.grh.traffic_class),
		sl: uint8(a.sl), pathBits: uint8(a.src_path_bits), rate: uint8(a.static_rate), global: uint8(a.is_global),
	}
	if d.info.Transport == verbs.RoCE && !ip.IsMulticast() {
		// These make a resolved peer equal to the same one as a sender.
		ip, r.flow, r.lid, r.hops, r.pathBits, r.rate = ip.WithZone(""), 0, 0, hopLimit, 0, 0
		r.class &^= ecnBits
	}
	return verbs.Peer{IP: ip, QP: uint32(e.qp), Route: r.encode()}
}

// source is what Completion.Source holds.
type source struct {
	qp           uint32
	lid          uint16
	sl, pathBits uint8
}

func (s source) pack() uint64 {
	return uint64(s.qp) | uint64(s.lid)<<32 | uint64(s.sl)<<48 | uint64(s.pathBits)<<56
}

func unpackSource(v uint64) source {
	return source{uint32(v), uint16(v >> 32), uint8(v >> 48), uint8(v >> 56)}
}

// Sender does the work of ibv_init_ah_from_wc, which makes system calls for
// each datagram and fails for one that was sent to a group.
func (p *pd) Sender(c verbs.Completion, header []byte, port int) (verbs.Peer, error) {
	d := p.device
	err := p.usableForDatagrams()
	if err != nil {
		return verbs.Peer{}, err
	}
	if c.Status != verbs.StatusOK || c.Op != verbs.OpReceive || len(header) < verbs.DatagramHeaderSize {
		return verbs.Peer{}, fmt.Errorf("a sender is known only from a received datagram and its header: %w", syscall.EINVAL)
	}
	h := [verbs.DatagramHeaderSize]byte(header)
	roce := d.info.Transport == verbs.RoCE
	if len(d.left) > 0 && (roce || c.Flags&verbs.HasRouting != 0) {
		to := parseRouting(h, roce).dst
		if d.left[attachment{c.QP, to}] != nil {
			return verbs.Peer{}, fmt.Errorf("the queue pair has left the group %v: %w", to, syscall.EADDRNOTAVAIL)
		}
	}
	peer, ok := d.ports.sender(c, h, port)
	if !ok {
		d.ports.gids = queryGIDs(d.context, d.ports.gidRoom)
		peer, ok = d.ports.sender(c, h, port)
		if !ok {
			return verbs.Peer{}, fmt.Errorf("port %d of %s has no address from which to answer %v: %w",
				port, d.info.Name, peer.IP, syscall.EADDRNOTAVAIL)
		}
	}
	return peer, nil
}

// sender reports false if none of the known GIDs can answer.
func (p *ports) sender(c verbs.Completion, header [verbs.DatagramHeaderSize]byte, port int) (verbs.Peer, bool) {
	from, roce := unpackSource(c.Source), p.transport == verbs.RoCE
	r := route{qkey: C.RDMA_UDP_QKEY, port: uint8(port)}
	byLID := func() verbs.Peer {
		ip := [16]byte{0: 0xfe, 1: 0x80, 14: byte(r.lid >> 8), 15: byte(r.lid)}
		return verbs.Peer{IP: netip.AddrFrom16(ip), QP: from.qp, Route: r.encode()}
	}
	if !roce {
		r.lid, r.sl, r.pathBits = from.lid, from.sl, from.pathBits
		if c.Flags&verbs.HasRouting == 0 {
			// Within a subnet there is no GID, so the LID has to name the sender.
			return byLID(), true
		}
	}
	h := parseRouting(header, roce)
	index, ok := h.replyFrom(p.gids, port)
	if ok && !roce && !p.sharedLID && h.dst.IsMulticast() && p.inSubnet(h.src, port) {
		// A group's datagram always has a GID, which the sender's direct ones lack.
		r.pathBits = 0
		return byLID(), true
	}
	r.gid, r.gidIndex, r.class, r.hops, r.global = h.src.As16(), uint8(index), h.class, hopLimit, 1
	if roce {
		r.class &^= ecnBits
	}
	return verbs.Peer{IP: h.src, QP: from.qp, Route: r.encode()}, ok
}

func (p *ports) inSubnet(addr netip.Addr, port int) bool {
	const prefixBits = 64
	return slices.ContainsFunc(p.gids, func(g gid) bool { return g.port == port && sharedBits(g.value, addr.As16()) >= prefixBits })
}

type address struct {
	pd       *pd
	c        *C.struct_ibv_ah
	qp, qkey uint32
}

func (p *pd) CreateAddress(peer verbs.Peer, done func(verbs.Address, error)) {
	p.createAddress(peer).later(p.device.stack, verbs.LaneDial, done)
}

func (p *pd) usableForDatagrams() error {
	if !p.device.info.Capabilities.Datagrams {
		return p.device.lacks("datagrams")
	}
	return p.usable()
}

func (p *pd) createAddress(peer verbs.Peer) creation[verbs.Address] {
	err := p.usableForDatagrams()
	if err != nil {
		return refused[verbs.Address](err)
	}
	r := decodeRoute(peer.Route)
	attr := C.struct_ibv_ah_attr{
		grh: C.struct_ibv_global_route{
			dgid: r.gid, flow_label: C.uint32_t(r.flow), sgid_index: C.uint8_t(r.gidIndex),
			hop_limit: C.uint8_t(r.hops), traffic_class: C.uint8_t(r.class),
		},
		dlid: C.uint16_t(r.lid), sl: C.uint8_t(r.sl), src_path_bits: C.uint8_t(r.pathBits),
		static_rate: C.uint8_t(r.rate), is_global: C.uint8_t(r.global), port_num: C.uint8_t(r.port),
	}
	if !peer.IP.IsMulticast() {
		// A group has a service level of its own.
		p.device.stack.options.setServiceLevel(&attr)
	}
	a := &address{pd: p, qp: peer.QP, qkey: r.qkey}
	return child[verbs.Address](p, a, func() (errno error) {
		a.c, errno = C.ibv_create_ah(p.c, &attr)
		if a.c == nil {
			return failed("make an address handle for "+peer.IP.String(), cause(errno))
		}
		return nil
	})
}

// Close leaves the destruction to a worker, since some adapters wait for firmware.
func (a *address) Close() error {
	p, c, s := a.pd, a.c, a.pd.device.stack
	if c == nil {
		return errClosed
	}
	a.c = nil
	p.releaseChild()
	destroy := sync.OnceValue(func() error { return destroyed("address handle", C.ibv_destroy_ah(c)) })
	p.closingAddresses[a] = destroy
	slowCall{work: destroy, finish: func(error) { delete(p.closingAddresses, a) }}.later(s, verbs.LaneTeardown, func(err error) {
		if err != nil {
			s.host.Logger().Error("an address handle was leaked", "error", err)
		}
	})
	return nil
}
