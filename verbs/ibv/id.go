//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// cmID is a connection-manager id.
type cmID struct {
	stack   *stack
	c       *C.struct_rdma_cm_id
	service verbs.Service
	device  *device
	path    verbs.Path
	qp      *qp
	stage   stage
	groups  map[netip.Addr]*group
	// paired is the address of an id whose QP is connected without the connection manager.
	paired *portAddress

	// ipv4ID listens on IPv4 for an id on the IPv6 wildcard. siw would hand
	// the kernel mapped addresses, for which it finds no device.
	ipv4ID *C.struct_rdma_cm_id
	// loopback is the address asked for, if the id listens for this machine alone.
	loopback netip.Addr
	// sockets are those that siw has for a listener, whose backlog a substitute needs.
	sockets []*siwSocket
	backlog int
	// The Read depths of a request, or those that we dialled with.
	initiatorDepth, responderResources int

	typeOfService uint8
	// notified means that the kernel has been told of an early message.
	notified bool
	// refusedByKernel means that the sink has been given errCredentials.
	refusedByKernel bool

	// calls wait for the one that is on a worker, and events for them all.
	calls   []idCall
	calling bool
	events  []*C.struct_rr_event
	// closed is also read by calls that were waiting for a worker.
	closed atomic.Bool
}

// stage is how far the handshake has come.
type stage uint8

const (
	idle stage = iota
	routed
	requested
	connecting
	accepting
	established
	ended
)

// kernelIDs returns the id, and its ipv4ID if it has one.
func (id *cmID) kernelIDs() []*C.struct_rdma_cm_id {
	if id.ipv4ID == nil {
		return []*C.struct_rdma_cm_id{id.c}
	}
	return []*C.struct_rdma_cm_id{id.c, id.ipv4ID}
}

// available reports why the loop cannot call the library for this id.
func (id *cmID) available() error {
	switch {
	case id.closed.Load():
		return errClosed
	case id.busy():
		return fmt.Errorf("an earlier step of the id is still under way: %w", syscall.EALREADY)
	}
	return nil
}

func (id *cmID) onDevice() error {
	switch {
	case id.closed.Load():
		return errClosed
	case id.device == nil:
		return fmt.Errorf("the id has no device yet (resolve it, or bind it to a device's own address): %w", syscall.EINVAL)
	case id.service == verbs.Datagram && !id.device.info.Capabilities.Datagrams:
		return id.device.lacks("datagrams")
	case id.device.info.Unusable != "":
		return fmt.Errorf("cannot use %s: %s: %w", id.device.info.Name, id.device.info.Unusable, errors.ErrUnsupported)
	case id.portExcluded():
		return fmt.Errorf("cannot use port %d of %s: %s: %w", id.path.Port, id.device.info.Name, id.stack.options.whyExcluded(), errors.ErrUnsupported)
	}
	return id.device.usable()
}

func (id *cmID) portExcluded() bool {
	return slices.ContainsFunc(id.device.info.Ports, func(port verbs.PortInfo) bool { return port.Number == id.path.Port && port.Excluded })
}

// checkPartition is for an id that has a route, or is a request.
func (id *cmID) checkPartition() error {
	if id.device == nil || id.device.info.Transport != verbs.InfiniBand {
		return nil
	}
	return id.stack.options.checkPartition(uint16(C.rr_pkey(id.c)))
}

// locate reads the id's addresses and device from the library.
func (id *cmID) locate() error {
	c := id.c
	id.path.Local, id.path.Remote = decodeSockaddr(C.rdma_get_local_addr(c)), decodeSockaddr(C.rdma_get_peer_addr(c))
	if id.loopback.IsValid() {
		id.path.Local = netip.AddrPortFrom(id.loopback, id.path.Local.Port())
	}
	if c.verbs == nil {
		return nil
	}
	if id.device == nil {
		d, err := id.stack.deviceOf(c)
		if err != nil {
			return err
		}
		d.users++
		id.device, id.path.Device = d, d
	}
	id.path.Port = int(c.port_num)
	if id.stage == requested && id.device.info.Transport == verbs.RoCE {
		id.path.Remote = addrOfGID(C.rr_gids(c).dgid, id.path.Remote)
	}
	ports := id.device.info.Ports
	if id.path.Port >= 1 && id.path.Port <= len(ports) {
		id.path.MTU = ports[id.path.Port-1].MTU
	}
	if id.service == verbs.Reliable && c.route.num_paths > 0 && !id.device.iwarp() {
		id.path.MTU = mtuBytes(int(c.route.path_rec.mtu))
	}
	return nil
}

func (id *cmID) Path() verbs.Path { return id.path }

func (id *cmID) SetOptions(options verbs.IDOptions) error {
	err := id.available()
	if err != nil {
		return err
	}
	const maxACKTimeout = 31
	if options.ACKTimeout > maxACKTimeout {
		return fmt.Errorf("ACK timeout %d is over %d: %w", options.ACKTimeout, maxACKTimeout, syscall.EINVAL)
	}
	if options.TypeOfService != 0 {
		err := setOption(id.c, C.RDMA_OPTION_ID_TOS, options.TypeOfService)
		if err != nil {
			return failed("set the type of service", err)
		}
		id.typeOfService = options.TypeOfService
	}
	if options.ACKTimeout == 0 || id.service == verbs.Datagram {
		return nil
	}
	err = setOption(id.c, C.RDMA_OPTION_ID_ACK_TIMEOUT, options.ACKTimeout)
	if errors.Is(err, syscall.ENOSYS) {
		// Before Linux 5.1 the kernel's own is all there is.
		return nil
	}
	return failed("set the ACK timeout", err)
}

func setOption[T uint8 | int32](c *C.struct_rdma_cm_id, option C.int, value T) error {
	at, size := unsafe.Pointer(&value), C.size_t(unsafe.Sizeof(value))
	result, errno := C.rdma_set_option(c, C.RDMA_OPTION_ID, option, at, size)
	return check(result, errno)
}

// untrack stops the id's events.
func (id *cmID) untrack() {
	id.closed.Store(true)
	id.events = nil
	delete(id.stack.ids, id.c)
	delete(id.stack.ids, id.ipv4ID)
	delete(id.stack.listeners, id)
	delete(id.stack.guarded, id)
	q := id.qp
	if q != nil {
		q.closed = true
		delete(id.device.qps, key(q.c))
	}
}

func (id *cmID) release() {
	if id.qp != nil {
		id.qp.release()
	}
	if id.device != nil {
		id.device.release()
	}
}

func (id *cmID) Close(done func()) {
	if id.closed.Load() {
		id.offload(verbs.LaneTeardown, nothing, done)
		return
	}
	id.untrack()
	sound := id.releaseSockets()
	var err error
	id.offload(verbs.LaneTeardown, func() {
		for _, g := range id.groups {
			_ = g.leave(id.c, id.qp.c)
		}
		// The id goes first: on iWARP it holds the QP until its connect has ended.
		for _, c := range sound {
			C.rdma_destroy_id(c)
		}
		if id.qp != nil {
			err = destroyed("queue pair", C.ibv_destroy_qp(id.qp.c))
		}
	}, func() {
		if err != nil {
			id.stack.host.Logger().Error("a queue pair was leaked", "device", id.device.info.Name, "error", err)
		}
		id.release()
		done()
	})
}
