//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Bytes of private data that fit beside the connection manager's own headers.
const (
	ibConnectData, ibAcceptData, ibRejectData = 56, 196, 148
	datagramRequestData, datagramAnswerData   = 180, 136
)

// iwarpData and MPA's 4 bytes must fit the 8-bit length that siw adds them in.
const iwarpData = 251

// maxReadDepth stays below 255, which asks librdmacm for the device's limit.
const maxReadDepth = 254

var errUnreachable = errors.New("libibverbs cannot reach it " +
	"(install ibverbs-providers, load the module ib_uverbs, and let a container have /dev/infiniband)")

func deviceList() (devices []*C.struct_ibv_device, free func()) {
	var count C.int
	list := C.rr_get_device_list(&count)
	if list == nil {
		return nil, func() {}
	}
	return unsafe.Slice(list, count), func() { C.ibv_free_device_list(list) }
}

func listDevices() ([]verbs.DeviceInfo, error) {
	if err := load(); err != nil {
		return nil, noneUsable(err)
	}
	devices, free := deviceList()
	defer free()
	if len(devices) == 0 {
		return nil, noneUsable(errUnreachable)
	}
	var (
		infos    []verbs.DeviceInfo
		failures []error
	)
	for _, dev := range devices {
		context, info, err := openContext(dev)
		if err != nil {
			failures = append(failures, err)
			continue
		}
		C.ibv_close_device(context)
		infos = append(infos, info)
	}
	return infos, errors.Join(failures...)
}

func openContext(dev *C.struct_ibv_device) (*C.struct_ibv_context, verbs.DeviceInfo, error) {
	name := C.GoString(&dev.name[0])
	context, errno := C.ibv_open_device(dev)
	if context == nil {
		return nil, verbs.DeviceInfo{}, fmt.Errorf("open %s (it needs read and write access to /dev/infiniband/%s): %w",
			name, C.GoString(&dev.dev_name[0]), cause(errno))
	}
	info, err := describe(context, name)
	if err != nil {
		C.ibv_close_device(context)
		return nil, info, failed("query "+name, err)
	}
	return context, info, nil
}

func describe(context *C.struct_ibv_context, name string) (verbs.DeviceInfo, error) {
	var extended C.struct_ibv_device_attr_ex
	if err := check(C.ibv_query_device_ex(context, nil, &extended), nil); err != nil {
		return verbs.DeviceInfo{}, err
	}
	attr := &extended.orig_attr
	info := verbs.DeviceInfo{Name: name, Transport: verbs.InfiniBand, Limits: verbs.Limits{
		QPs: int(attr.max_qp), QueueDepth: int(attr.max_qp_wr), CQDepth: int(attr.max_cqe), SRQDepth: int(attr.max_srq_wr),
		Segments: int(attr.max_sge), ReadSegments: int(attr.max_sge_rd),
		InitiatorDepth:     min(int(attr.max_qp_init_rd_atom), maxReadDepth),
		ResponderResources: min(int(attr.max_qp_rd_atom), maxReadDepth),
		MessageSize:        math.MaxInt32, CompletionVectors: int(context.num_comp_vectors),
		ConnectData: ibConnectData, AcceptData: ibAcceptData, RejectData: ibRejectData,
	}}
	if err := describePorts(context, int(attr.phys_port_cnt), &info); err != nil {
		return info, err
	}
	iwarp := info.Transport == verbs.IWARP
	if iwarp {
		info.Limits.ConnectData, info.Limits.AcceptData, info.Limits.RejectData = iwarpData, iwarpData, iwarpData
	}
	windows := !iwarp && attr.device_cap_flags&(C.IBV_DEVICE_MEM_WINDOW_TYPE_2A|C.IBV_DEVICE_MEM_WINDOW_TYPE_2B) != 0
	info.Capabilities = verbs.Capabilities{
		SRQ:             attr.max_srq > 0,
		Windows:         windows,
		SendInvalidate:  windows,
		Immediate:       !iwarp,
		Atomics:         !iwarp && attr.atomic_cap != C.IBV_ATOMIC_NONE,
		SolicitedArming: !madeBy(context, vendorSIW),
		CQResize:        canResize(context),
		CQModeration:    extended.cq_mod_caps.max_cq_count > 0,
		Datagrams:       !iwarp,
		Multicast:       !iwarp && attr.max_mcast_grp > 0,
		RNRRetry:        !iwarp,
		LastWQE:         !iwarp,
		PolledProgress:  true,
	}
	return info, nil
}

func describePorts(context *C.struct_ibv_context, count int, info *verbs.DeviceInfo) error {
	// Without interfaces a port is described all the same, as having no address.
	interfaces, _ := net.Interfaces()
	if context.device.transport_type == C.IBV_TRANSPORT_IWARP {
		info.Transport = verbs.IWARP
	}
	gids := queryGIDs(context)
	for number := 1; number <= count; number++ {
		attr, err := queryPort(context, number)
		if err != nil {
			return err
		}
		if info.Transport == verbs.InfiniBand && attr.link_layer == C.IBV_LINK_LAYER_ETHERNET {
			info.Transport = verbs.RoCE
		}
		info.Limits.MessageSize = int(min(uint32(info.Limits.MessageSize), uint32(attr.max_msg_sz)))
		port := verbs.PortInfo{Number: number, Active: attr.state == C.IBV_PORT_ACTIVE, MTU: mtuBytes(int(attr.active_mtu))}
		var names []string
		for _, ifc := range interfaces {
			if slices.ContainsFunc(gids, func(g gid) bool { return g.port == number && g.belongsTo(ifc, info.Transport) }) {
				names = append(names, ifc.Name)
				port.Addrs = append(port.Addrs, addrsOf(ifc)...)
			}
		}
		if len(names) == 1 {
			port.Interface = names[0]
		}
		info.Ports = append(info.Ports, port)
	}
	return nil
}

func queryPort(context *C.struct_ibv_context, port int) (C.struct_ibv_port_attr, error) {
	var attr C.struct_ibv_port_attr
	result, errno := C.rr_query_port(context, C.uint8_t(port), &attr)
	return attr, check(result, errno)
}

// mtuBytes decodes enum ibv_mtu.
func mtuBytes(code int) int { return 128 << code }

// The vendor numbers of the kernel's software devices.
const (
	vendorSIW      = 0x626d74
	vendorSoftRoCE = 0xffffff
)

func madeBy(context *C.struct_ibv_context, vendor C.uint32_t) bool {
	var attr C.struct_ibv_device_attr
	return C.ibv_query_device(context, &attr) == 0 && attr.vendor_id == vendor
}

// canResize tries it, because no attribute tells.
func canResize(context *C.struct_ibv_context) bool {
	probe := C.ibv_create_cq(context, 1, nil, nil, 0)
	if probe == nil {
		return false
	}
	defer C.ibv_destroy_cq(probe)
	return C.ibv_resize_cq(probe, probe.cqe+1) == 0
}

// gid is one of a port's addresses on the fabric.
type gid struct {
	value                [16]byte
	port, index, ifindex int
	routable             bool // RoCE v2
}

// queryGIDs returns no entry for a device that has gone.
func queryGIDs(context *C.struct_ibv_context) []gid {
	room := 1
	for port := 1; port <= math.MaxUint8; port++ {
		attr, err := queryPort(context, port)
		if err != nil {
			break
		}
		room += int(attr.gid_tbl_len)
	}
	entries := make([]C.struct_ibv_gid_entry, room)
	count := C.ibv_query_gid_table(context, &entries[0], C.size_t(room), 0)
	var gids []gid
	for _, e := range entries[:max(count, 0)] {
		gids = append(gids, gid{e.gid, int(e.port_num), int(e.gid_index), int(e.ndev_ifindex), e.gid_type == C.IBV_GID_TYPE_ROCE_V2})
	}
	return gids
}

func (g gid) belongsTo(ifc net.Interface, transport verbs.Transport) bool {
	const ipoibAddrLen = 20
	switch {
	case g.ifindex != 0:
		return g.ifindex == ifc.Index
	case transport == verbs.IWARP:
		return bytes.Equal(ifc.HardwareAddr, g.value[:6]) ||
			ifc.Flags&net.FlagLoopback != 0 && g.value == [16]byte{}
	}
	// An IPoIB interface's hardware address ends with its port's GUID.
	return len(ifc.HardwareAddr) == ipoibAddrLen && bytes.HasSuffix(ifc.HardwareAddr, g.value[8:])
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
