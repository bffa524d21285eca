//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/internal/sysfs"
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

// listDevices describes each device through a context that it closes again.
func (p Provider) listDevices() ([]verbs.DeviceInfo, error) {
	return describeEach(func(dev *C.struct_ibv_device) (verbs.DeviceInfo, error) {
		context, d, err := p.openContext(dev)
		if err == nil {
			C.ibv_close_device(context)
		}
		return d.info, err
	})
}

func describeEach(describe func(*C.struct_ibv_device) (verbs.DeviceInfo, error)) ([]verbs.DeviceInfo, error) {
	err := load()
	if err != nil {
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
		info, err := describe(dev)
		if err != nil {
			failures = append(failures, err)
		} else {
			infos = append(infos, info)
		}
	}
	return infos, errors.Join(failures...)
}

// description is all that we ask a device about itself.
type description struct {
	info        verbs.DeviceInfo
	ports       ports
	vendor      uint32
	srqSegments int
	numa        numaNode
}

// Vendor numbers, for the few things that no attribute or probe can tell.
const (
	vendorSIW      = 0x626d74
	vendorSoftRoCE = 0xffffff
	vendorMellanox = 0x02c9
	vendorERDMA    = 0x1ded
	vendorBroadcom = 0x14e4
)

func (p Provider) openContext(dev *C.struct_ibv_device) (*C.struct_ibv_context, description, error) {
	name := C.GoString(&dev.name[0])
	context, errno := C.ibv_open_device(dev)
	if context == nil {
		return nil, description{}, fmt.Errorf("open %s (it needs read and write access to /dev/infiniband/%s): %w",
			name, C.GoString(&dev.dev_name[0]), cause(errno))
	}
	d, err := describe(context, name)
	if err != nil {
		C.ibv_close_device(context)
		return nil, d, failed("query "+name, err)
	}
	if p.exclude(name, d.info.Ports) {
		d.info.Unusable = p.whyExcluded()
	}
	d.ports.addresses = p.addressesOf(context, d.ports)
	if p.SkipSIW && d.vendor == vendorSIW {
		d.info.Unusable = siwSkipped
	}
	if lacksLocks(name) {
		d.info.Unusable = unlocked
	}
	return context, d, nil
}

func describe(context *C.struct_ibv_context, name string) (description, error) {
	var extended C.struct_ibv_device_attr_ex
	err := check(C.ibv_query_device_ex(context, nil, &extended), nil)
	if err != nil {
		return description{}, err
	}
	attr := &extended.orig_attr
	p, err := queryPorts(context, int(attr.phys_port_cnt))
	if err != nil {
		return description{}, err
	}
	info := verbs.DeviceInfo{Name: name, Transport: p.transport, Ports: p.infos, Unusable: p.unusable(), Limits: verbs.Limits{
		QPs: int(attr.max_qp), QueueDepth: int(attr.max_qp_wr), CQDepth: int(attr.max_cqe), SRQDepth: int(attr.max_srq_wr),
		Segments: int(attr.max_sge), ReadSegments: int(attr.max_sge_rd),
		InitiatorDepth:     min(int(attr.max_qp_init_rd_atom), maxReadDepth),
		ResponderResources: min(int(attr.max_qp_rd_atom), maxReadDepth),
		MessageSize:        p.messageSize, CompletionVectors: int(context.num_comp_vectors),
		ConnectData: ibConnectData, AcceptData: ibAcceptData, RejectData: ibRejectData,
	}}
	iwarp, siw := info.Transport == verbs.IWARP, attr.vendor_id == vendorSIW
	if iwarp {
		info.Limits.ConnectData, info.Limits.AcceptData, info.Limits.RejectData = iwarpData, iwarpData, iwarpData
	}
	if attr.vendor_id == vendorMellanox {
		// mlx5 refuses to post a larger bind.
		info.Limits.WindowSize = min(2<<30, math.MaxInt)
	}
	windows := !iwarp && attr.device_cap_flags&(C.IBV_DEVICE_MEM_WINDOW_TYPE_2A|C.IBV_DEVICE_MEM_WINDOW_TYPE_2B) != 0 &&
		canAllocWindow(context)
	info.Capabilities = verbs.Capabilities{
		// bnxt_re drops the completion of a shared receive that is flushed, and so loses its buffer.
		SRQ:             attr.max_srq > 0 && attr.vendor_id != vendorBroadcom,
		Windows:         windows,
		SendInvalidate:  windows,
		Immediate:       !iwarp,
		Atomics:         !iwarp && attr.atomic_cap != C.IBV_ATOMIC_NONE,
		SolicitedArming: !siw,
		FailsEmptyReads: siw,
		CQModeration:    extended.cq_mod_caps.max_cq_count > 0,
		Datagrams:       !iwarp,
		Multicast:       !iwarp && attr.max_mcast_grp > 0,
		RNRRetry:        !iwarp,
		LastWQE:         !iwarp,
		PolledProgress:  true,
		PinnedQueues:    !siw && attr.vendor_id != vendorSoftRoCE,
		// The answer to a Read is a tagged message, which adapters check like a Write.
		ReadNeedsRemoteWrite:  iwarp && !siw,
		DiallerSendsFirst:     iwarp,
		UncheckedWindowBounds: attr.vendor_id == vendorSoftRoCE,
	}
	node, attached := sysfs.Class(deviceClass).Device(name).NUMANode()
	if !attached {
		node = -1
	}
	return description{info, p, uint32(attr.vendor_id), int(attr.max_srq_sge), numaNode(node)}, nil
}

// canAllocWindow tries it, because bnxt_re's kernel driver claims windows that
// its library cannot make.
func canAllocWindow(context *C.struct_ibv_context) bool {
	pd := C.ibv_alloc_pd(context)
	if pd == nil {
		return false
	}
	defer C.ibv_dealloc_pd(pd)
	window := C.ibv_alloc_mw(pd, C.IBV_MW_TYPE_2)
	if window != nil {
		C.ibv_dealloc_mw(window)
	}
	return window != nil
}
