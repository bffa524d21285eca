//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"net/netip"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// setClass gives a route from a local GID our traffic class. On RoCE the service level, which
// is the VLAN priority, follows from the class. It can sleep in the kernel.
func (q *qp) setClass(route *C.struct_ibv_ah_attr, local netip.Addr, class uint8) {
	route.grh.traffic_class = C.uint8_t(class)
	options := q.id.stack.options
	if options.ServiceLevel != nil || q.pd.device.info.Transport != verbs.RoCE {
		return
	}
	level, ok := serviceLevelOf(local, class)
	if ok {
		route.sl = C.uint8_t(level)
	}
}

// serviceLevelOf asks the kernel, which alone knows the interface's maps of priorities, by
// resolving a route from a local address to itself. That sends nothing.
func serviceLevelOf(local netip.Addr, class uint8) (level int, ok bool) {
	addr, err := encodeSockaddr(netip.AddrPortFrom(local, 0))
	if err != nil {
		return 0, false
	}
	// Without a channel, each call waits for its event.
	c := new(*C.struct_rdma_cm_id)
	if C.rdma_create_id(nil, c, nil, C.RDMA_PS_IB) != 0 {
		return 0, false
	}
	defer C.rdma_destroy_id(*c)
	// Binding is what meets the device, and so belongs to the thread of discovery.h.
	if C.rr_bind_addr(*c, addr) != 0 || setOption(*c, C.RDMA_OPTION_ID_TOS, class) != nil ||
		C.rdma_resolve_addr(*c, nil, addr, resolveMillis) != 0 || C.rdma_resolve_route(*c, resolveMillis) != 0 || (*c).route.num_paths == 0 {
		return 0, false
	}
	return int((*c).route.path_rec.sl), true
}
