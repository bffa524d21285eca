//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// group is an id's membership of a multicast group. What changes in it belongs
// to the id's calls on workers.
type group struct {
	addr *C.struct_sockaddr
	// token names the membership in its events.
	token uintptr
	// destination is what the group's datagrams are addressed to. It is the loop's.
	destination      netip.Addr
	joined, attached bool
	gid              C.union_ibv_gid
	lid              C.uint16_t
}

// attachment is a queue pair's number and a group's destination.
type attachment struct {
	qp          uint32
	destination netip.Addr
}

// leftFor is how long a group's datagrams are dropped after the detach has returned,
// because their completions may still be in the CQ.
const leftFor = time.Second

var lastToken atomic.Uintptr

func (id *cmID) Join(addr netip.Addr) error {
	err := id.onDevice()
	if err != nil {
		return err
	}
	addr = addr.Unmap()
	switch {
	case !id.device.info.Capabilities.Multicast:
		return id.device.lacks("multicast")
	case id.service != verbs.Datagram || id.qp == nil:
		return fmt.Errorf("join %v: it needs a datagram id with a queue pair: %w", addr, syscall.EINVAL)
	case !addr.IsMulticast():
		return fmt.Errorf("join %v: not a multicast address: %w", addr, syscall.EINVAL)
	case id.groups[addr] != nil:
		return fmt.Errorf("join %v: joined already: %w", addr, syscall.EADDRINUSE)
	}
	sa, err := encodeSockaddr(netip.AddrPortFrom(addr, 0))
	if err != nil {
		return err
	}
	g := &group{addr: sa, token: lastToken.Add(1)}
	if id.groups == nil {
		id.groups = map[netip.Addr]*group{}
	}
	id.groups[addr] = g
	id.offload(verbs.LaneTeardown, func() {
		result, errno := C.rr_join(id.c, sa, C.uintptr_t(g.token))
		err = failed("join "+addr.String(), check(result, errno))
		g.joined = err == nil
	}, func() {
		if err != nil {
			id.deliverForGroup(failure(verbs.EventMulticastError, err), addr, g)
		}
	})
	return nil
}

func (id *cmID) deliverForGroup(e verbs.Event, addr netip.Addr, g *group) {
	e.Group = addr
	if id.groups[addr] == g {
		id.deliver(e)
	}
}

func (id *cmID) groupEvent(e verbs.Event, raw *C.struct_rr_event) {
	for addr, g := range id.groups {
		switch {
		case g.token != uintptr(raw.token):
			continue
		case e.Kind == verbs.EventMulticastJoin:
			e.Peer = id.device.peerOf(raw, addr)
			g.destination = netip.AddrFrom16(raw.route.grh.dgid).Unmap()
			delete(id.device.left, attachment{id.qp.Number(), g.destination})
			id.offload(verbs.LaneTeardown, func() {
				err := g.attach(id.qp.c, &raw.route)
				if err != nil {
					e = failure(verbs.EventMulticastError, err)
				}
			}, func() { id.deliverForGroup(e, addr, g) })
		default:
			id.deliverForGroup(e, addr, g)
		}
		return
	}
}

func (g *group) attach(queuePair *C.struct_ibv_qp, route *C.struct_ibv_ah_attr) error {
	if g.attached {
		return nil
	}
	g.gid, g.lid = route.grh.dgid, route.dlid
	gid := g.gid
	err := check(C.ibv_attach_mcast(queuePair, &gid, g.lid), nil)
	g.attached = err == nil
	return failed("attach to the group", err)
}

func (id *cmID) Leave(addr netip.Addr) error {
	if id.closed.Load() {
		return errClosed
	}
	g := id.groups[addr.Unmap()]
	if g == nil {
		return fmt.Errorf("leave %v: not joined: %w", addr, syscall.EADDRNOTAVAIL)
	}
	delete(id.groups, addr.Unmap())
	// The device delivers until a worker has detached the queue pair.
	left, key := id.device.left, attachment{id.qp.Number(), g.destination}
	left[key] = g
	var err error
	id.offload(verbs.LaneTeardown, func() { err = g.leave(id.c, id.qp.c) }, func() {
		id.stack.host.NewTimer(func() {
			if left[key] == g {
				delete(left, key)
			}
		}).Reset(leftFor)
		if err != nil && !id.device.lost {
			id.stack.host.Logger().Warn("cannot leave a multicast group", "group", addr, "error", err)
		}
	})
	return nil
}

func (g *group) leave(c *C.struct_rdma_cm_id, queuePair *C.struct_ibv_qp) error {
	if !g.joined {
		return nil
	}
	var detachErr error
	gid := g.gid
	if g.attached {
		detachErr = check(C.ibv_detach_mcast(queuePair, &gid, g.lid), nil)
	}
	result, errno := C.rdma_leave_multicast(c, g.addr)
	return errors.Join(detachErr, check(result, errno))
}
