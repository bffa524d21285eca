//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"sync"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

func (id *cmID) Bind(local netip.AddrPort) error {
	stateErr := id.available()
	if stateErr != nil {
		return stateErr
	}
	addr, loopback := local.Addr().Unmap(), netip.Addr{}
	if addr.IsLoopback() {
		if id.service == verbs.Datagram {
			return fmt.Errorf("bind %v: RDMA devices have no loopback for datagrams; use a device's own address: %w",
				local, syscall.EADDRNOTAVAIL)
		}
		loopback, addr = addr, wildcardOf(addr)
	}
	var err error
	if addr == netip.IPv6Unspecified() {
		err = id.bindBothFamilies(local.Port())
	} else {
		err = id.bind(id.c, netip.AddrPortFrom(addr, local.Port()))
	}
	if err != nil {
		return failed("bind "+local.String(), err)
	}
	id.loopback = loopback
	return id.locate()
}

func (id *cmID) bindBothFamilies(port uint16) error {
	err := setOption(id.c, C.RDMA_OPTION_ID_AFONLY, int32(1))
	if err != nil {
		return err
	}
	ipv4ID, err := id.stack.createID(id.service)
	if err != nil {
		return err
	}
	err = id.bind(ipv4ID, netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	if err == nil {
		port = decodeSockaddr(C.rdma_get_local_addr(ipv4ID)).Port()
		err = id.bind(id.c, netip.AddrPortFrom(netip.IPv6Unspecified(), port))
	}
	if err != nil {
		C.rdma_destroy_id(ipv4ID)
		return err
	}
	id.ipv4ID, id.stack.ids[ipv4ID] = ipv4ID, id
	return nil
}

func (id *cmID) bind(c *C.struct_rdma_cm_id, local netip.AddrPort) error {
	bindTo := func(to netip.AddrPort) error { return bindAddr(c, to) }
	if local.Port() == 0 && id.withPortForSIW(local.Addr(), bindTo) {
		return nil
	}
	err := bindTo(local)
	if !errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.ENODEV) {
		return err
	}
	// The kernel also says EADDRNOTAVAIL when the port clashes with a wildcard.
	if local.Port() != 0 && id.stack.canBind(c.ps, local.Addr()) {
		return syscall.EADDRINUSE
	}
	return failed("no RDMA device has that address", err)
}

func bindAddr(c *C.struct_rdma_cm_id, local netip.AddrPort) error {
	sa, err := encodeSockaddr(local)
	if err != nil {
		return err
	}
	result, errno := C.rr_bind_addr(c, sa)
	return check(result, errno)
}

func (s *stack) canBind(space C.enum_rdma_port_space, addr netip.Addr) bool {
	probe, err := s.createCMID(space)
	if err != nil {
		return false
	}
	defer C.rdma_destroy_id(probe)
	return bindAddr(probe, netip.AddrPortFrom(addr, 0)) == nil
}

func (id *cmID) Listen(backlog int, done func(error)) { id.later(id.listen(backlog), done) }

func (id *cmID) listen(backlog int) slowCall {
	err := id.available()
	if err != nil {
		return slowCall{refusal: err}
	}
	local := id.path.Local
	if !local.IsValid() {
		return slowCall{refusal: fmt.Errorf("listen: the id is not bound: %w", syscall.EINVAL)}
	}
	if id.device != nil {
		err := id.onDevice()
		if err != nil {
			return slowCall{refusal: err}
		}
	}
	return slowCall{
		work: func() error {
			// Binding has met the device, so this need not hold up the thread of discovery.h.
			for _, c := range id.kernelIDs() {
				result, errno := C.rdma_listen(c, C.int(clamp(backlog, 0, math.MaxInt32)))
				err := check(result, errno)
				if err != nil {
					return failed("listen on "+local.String(), err)
				}
			}
			return nil
		},
		finish: func(err error) {
			if err != nil || id.closed.Load() {
				return
			}
			if id.device != nil {
				id.stack.listeners[id] = struct{}{}
			}
			if id.service == verbs.Reliable {
				id.guardSockets(backlog)
			}
		},
	}
}

// reportMovedListeners tells of each listener whose address is now on another
// device. The kernel leaves it on the old one, where no request comes.
func (s *stack) reportMovedListeners() {
	for id := range s.listeners {
		if id.damaged(id.c) {
			// It could not bind again, and its substitute follows the address.
			continue
		}
		addr := id.path.Local.Addr()
		for _, d := range s.devices {
			if d.ports.serves(addr) && !id.device.ports.serves(addr) {
				delete(s.listeners, id)
				id.deliver(verbs.Event{Kind: verbs.EventAddrChange})
				break
			}
		}
	}
}

// admit takes up a request, or refuses it and returns nil.
func (s *stack) admit(c *C.struct_rdma_cm_id, listener *cmID) *cmID {
	if listener == nil {
		s.offload(verbs.LaneTeardown, func() { refuse(c) }, func() {})
		return nil
	}
	id := s.track(c, listener.service)
	id.stage = requested
	err := cmp.Or(id.locate(), id.checkPartition())
	if err == nil && id.device != nil && id.portExcluded() {
		err = id.onDevice()
	}
	if err == nil && listener.loopback.IsValid() && !id.fromThisMachine() {
		err = errors.New("the listener is on a loopback address")
	}
	if err != nil {
		s.host.Logger().Debug("refused a connection request", "from", id.path.Remote, "error", err)
		id.reject(nil)
		id.Close(nothing)
		return nil
	}
	return id
}

func refuse(c *C.struct_rdma_cm_id) {
	C.rdma_reject(c, nil, 0)
	C.rdma_destroy_id(c)
}

// ticket is a request parked on a channel of its own, which nobody reads. So it
// depends on neither stack, and its events wait for the one that adopts it.
type ticket struct {
	used                               sync.Once
	c                                  *C.struct_rdma_cm_id
	channel                            *C.struct_rdma_event_channel
	service                            verbs.Service
	initiatorDepth, responderResources int
}

func (id *cmID) Detach() (verbs.Ticket, error) {
	err := id.unanswered()
	if err != nil {
		return nil, err
	}
	if id.qp != nil || id.busy() {
		return nil, fmt.Errorf("a request with a queue pair cannot move: %w", syscall.EINVAL)
	}
	channel, err := newChannel()
	if err != nil {
		return nil, err
	}
	err = migrate(id.c, channel)
	if err != nil {
		C.rdma_destroy_event_channel(channel)
		return nil, err
	}
	id.untrack()
	id.release()
	return &ticket{
		c: id.c, channel: channel, service: id.service,
		initiatorDepth: id.initiatorDepth, responderResources: id.responderResources,
	}, nil
}

// migrate does not wait, because every event is acknowledged as it is fetched.
func migrate(c *C.struct_rdma_cm_id, to *C.struct_rdma_event_channel) error {
	result, errno := C.rdma_migrate_id(c, to)
	return failed("move the request", check(result, errno))
}

func (t *ticket) Discard() { t.used.Do(t.refuse) }

func (t *ticket) refuse() {
	refuse(t.c)
	C.rdma_destroy_event_channel(t.channel)
}

func (s *stack) Adopt(from verbs.Ticket) (verbs.ID, error) {
	t, ours := from.(*ticket)
	if !ours {
		// The request may have come to a substitute.
		embedded, err := s.openEmbedded()
		if err == nil {
			return embedded.Adopt(from)
		}
		if from != nil {
			from.Discard()
		}
		return nil, err
	}
	err := fmt.Errorf("the ticket has been used: %w", syscall.EINVAL)
	t.used.Do(func() {
		err = errClosed
		if !s.closed {
			err = migrate(t.c, s.channel)
		}
		if err != nil {
			t.refuse()
		} else {
			C.rdma_destroy_event_channel(t.channel)
		}
	})
	if err != nil {
		return nil, err
	}
	id := s.track(t.c, t.service)
	id.stage, id.initiatorDepth, id.responderResources = requested, t.initiatorDepth, t.responderResources
	locateErr := id.locate()
	if locateErr != nil {
		id.Close(func() {})
		return nil, locateErr
	}
	return id, nil
}
