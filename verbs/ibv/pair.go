//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"cmp"
	"fmt"
	"maps"
	"math/bits"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// portAddress has the indexes by which a QP names an address and its partition.
type portAddress struct {
	verbs.PortAddress
	gidIndex, pkeyIndex int
}

// pairedID uses an id that is never bound, for its order of calls and its QP.
type pairedID struct{ *cmID }

// addressesOf lists those of a device that the settings allow. It can sleep in the driver.
func (p Provider) addressesOf(context *C.struct_ibv_context, of ports) (all []portAddress) {
	for i, port := range of.infos {
		if !port.Active || port.Excluded {
			continue
		}
		attr, first := of.attrs[i], len(all)
		a := portAddress{PortAddress: verbs.PortAddress{
			Device: C.GoString(&context.device.name[0]), Port: port.Number, MTU: port.MTU,
			Speed: speedOf(int(attr.active_width), int(attr.active_speed)),
		}}
		infiniBand := attr.link_layer != C.IBV_LINK_LAYER_ETHERNET
		if infiniBand {
			a.LID, a.NeedsGID = uint16(attr.lid), attr.flags&C.IBV_QPF_GRH_REQUIRED != 0
			a.pkeyIndex = p.partitionIndex(context, port.Number)
		}
		for _, g := range of.gids {
			a.Kind, a.GID, a.gidIndex = g.kind(infiniBand), netip.AddrFrom16(g.value).Unmap(), g.index
			wanted := g.port == port.Number && a.pkeyIndex >= 0 && (p.GIDIndex == nil || *p.GIDIndex == g.index)
			if wanted && !a.GID.IsLoopback() && !a.GID.IsUnspecified() {
				all = append(all, a)
			}
		}
		slices.SortStableFunc(all[first:], func(a, b portAddress) int { return cmp.Compare(b.Kind, a.Kind) })
	}
	return all
}

func (g gid) kind(infiniBand bool) verbs.AddressKind {
	switch {
	case infiniBand:
		return verbs.AddressInfiniBand
	case g.routable:
		return verbs.AddressRoCEv2
	}
	return verbs.AddressRoCEv1
}

// partitionIndex prefers full membership, and is negative if the port is no member.
func (p Provider) partitionIndex(context *C.struct_ibv_context, port int) int {
	if p.Partition == 0 {
		return 0
	}
	index := C.rr_pkey_index(context, C.uint8_t(port), C.uint16_t(p.Partition|fullMember))
	if index < 0 {
		index = C.rr_pkey_index(context, C.uint8_t(port), C.uint16_t(p.Partition&^fullMember))
	}
	return int(index)
}

// speedOf decodes the two fields of ibv_port_attr, each of which has one bit set, into Gbit/s.
func speedOf(width, speed int) int {
	lanes := [...]int{0, 1, 4, 8, 12, 2}
	perLane := [...]int{0, 2, 4, 8, 10, 14, 25, 50, 100}
	return lanes[min(bits.Len(uint(width)), len(lanes)-1)] * perLane[min(bits.Len(uint(speed)), len(perLane)-1)]
}

// pairable lists the devices in the order of their names.
func (s *stack) pairable() []*device {
	devices := slices.SortedFunc(maps.Values(s.devices), func(a, b *device) int { return cmp.Compare(a.info.Name, b.info.Name) })
	return slices.DeleteFunc(devices, func(d *device) bool { return d.iwarp() || d.info.Unusable != "" || d.usable() != nil })
}

// PortAddresses implements [verbs.Pairer].
func (s *stack) PortAddresses() (all []verbs.PortAddress) {
	for _, d := range s.pairable() {
		for _, a := range d.ports.addresses {
			all = append(all, a.PortAddress)
		}
	}
	return all
}

// NewPairedID implements [verbs.Pairer].
func (s *stack) NewPairedID(local verbs.PortAddress) (verbs.PairedID, error) {
	for _, d := range s.pairable() {
		i := slices.IndexFunc(d.ports.addresses, func(a portAddress) bool { return a.PortAddress == local })
		if i < 0 {
			continue
		}
		c, err := s.createID(verbs.Reliable)
		if err != nil {
			return nil, err
		}
		id := s.track(c, verbs.Reliable)
		d.users++
		id.device, id.paired = d, &d.ports.addresses[i]
		id.path = verbs.Path{Device: d, Port: local.Port, MTU: local.MTU}
		return pairedID{id}, nil
	}
	return nil, fmt.Errorf("%s port %d no longer has the %v: %w", local.Device, local.Port, local, syscall.EADDRNOTAVAIL)
}

// startPaired makes a new QP take receives.
func (q *qp) startPaired(local *portAddress) error {
	access := C.uint(C.IBV_ACCESS_REMOTE_READ | C.IBV_ACCESS_REMOTE_WRITE)
	if q.opcodes&(1<<verbs.OpFetchAdd) != 0 {
		access |= C.IBV_ACCESS_REMOTE_ATOMIC
	}
	return q.modify(&C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_INIT, pkey_index: C.uint16_t(local.pkeyIndex), port_num: C.uint8_t(local.Port), qp_access_flags: access,
	}, C.IBV_QP_STATE|C.IBV_QP_PKEY_INDEX|C.IBV_QP_PORT|C.IBV_QP_ACCESS_FLAGS)
}

func (id pairedID) ConnectQP(p verbs.PairedParams, done func(error)) {
	q, route := id.qp, id.route(p)
	err := errClosed
	id.offload(verbs.LaneDial, func() {
		if !id.closed.Load() && !q.abandoned.Load() {
			if p.TypeOfService != 0 && id.paired.Kind == verbs.AddressRoCEv2 {
				q.setClass(&route, id.paired.GID, p.TypeOfService)
			}
			err = q.connectPaired(p, route)
		}
	}, func() {
		q.ready, q.readDepth = err == nil, p.InitiatorDepth
		done(err)
	})
}

func (id pairedID) route(p verbs.PairedParams) C.struct_ibv_ah_attr {
	local := id.paired
	route := C.struct_ibv_ah_attr{dlid: C.uint16_t(p.Remote.LID), port_num: C.uint8_t(local.Port)}
	if local.Kind != verbs.AddressInfiniBand || local.NeedsGID || p.Remote.NeedsGID {
		route.is_global = 1
		route.grh = C.struct_ibv_global_route{
			dgid: p.Remote.GID.As16(), sgid_index: C.uint8_t(local.gidIndex), hop_limit: hopLimit, traffic_class: C.uint8_t(p.TypeOfService),
		}
	}
	id.stack.options.setServiceLevel(&route)
	return route
}

func (q *qp) connectPaired(p verbs.PairedParams, route C.struct_ibv_ah_attr) error {
	err := q.modify(&C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_RTR, ah_attr: route, path_mtu: C.enum_ibv_mtu(bits.Len(uint(p.MTU / mtuBytes(1)))),
		dest_qp_num: C.uint32_t(p.RemoteQP), rq_psn: C.uint32_t(p.RemotePSN),
		max_dest_rd_atomic: C.uint8_t(p.ResponderResources), min_rnr_timer: rnrTimer,
	}, C.IBV_QP_STATE|C.IBV_QP_AV|C.IBV_QP_PATH_MTU|C.IBV_QP_DEST_QPN|C.IBV_QP_RQ_PSN|C.IBV_QP_MAX_DEST_RD_ATOMIC|C.IBV_QP_MIN_RNR_TIMER)
	if err != nil {
		return err
	}
	return q.modify(&C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_RTS, sq_psn: C.uint32_t(p.PSN), max_rd_atomic: C.uint8_t(p.InitiatorDepth),
		timeout: C.uint8_t(p.ACKTimeout), retry_cnt: C.uint8_t(p.RetryCount), rnr_retry: C.uint8_t(p.RNRRetryCount),
	}, C.IBV_QP_STATE|C.IBV_QP_SQ_PSN|C.IBV_QP_MAX_QP_RD_ATOMIC|C.IBV_QP_TIMEOUT|C.IBV_QP_RETRY_CNT|C.IBV_QP_RNR_RETRY)
}
