//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// stack is one loop's event channel, ids and device contexts.
type stack struct {
	options   Provider
	host      verbs.Host
	sink      verbs.Sink
	channel   *C.struct_rdma_event_channel
	watch     verbs.Watch
	ids       map[*C.struct_rdma_cm_id]*cmID
	devices   map[*C.struct_ibv_device]*device
	scanTimer verbs.Timer
	scratch   scratch
	// listeners are those bound to one device.
	listeners map[*cmID]struct{}

	// guarded are the listeners for which siw may have sockets.
	guarded         map[*cmID]struct{}
	checkingSockets bool
	// embedded is nil until a substitute, or a request that came to one, needs it.
	embedded    verbs.Stack
	substitutes map[verbs.ID]*cmID
	// keepChannel means that closing the channel would destroy a damaged id.
	keepChannel bool

	// cmDevices keeps librdmacm's own context and PD on each device. Without it the
	// library makes them inside whichever call binds the first id, which may be
	// fetching an event on the loop. It is nil if some device cannot be opened.
	cmDevices **C.struct_ibv_context
	// nodesChanged asks the next inventory to replace cmDevices.
	nodesChanged bool
	// nodes is what the last scan found.
	nodes             map[string]os.FileInfo
	awaitingInventory []func([]verbs.DeviceInfo, error)
	takingInventory   bool

	// offloaded counts the calls on workers, which Close waits for.
	offloaded int
	closed    bool
	onIdle    func()
}

func (p Provider) open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	s := &stack{
		options: p, host: host, sink: sink, nodes: deviceNodes(),
		ids: map[*C.struct_rdma_cm_id]*cmID{}, listeners: map[*cmID]struct{}{}, devices: map[*C.struct_ibv_device]*device{},
		guarded: map[*cmID]struct{}{}, substitutes: map[verbs.ID]*cmID{},
	}
	var err error
	s.channel, err = newChannel()
	if err != nil {
		return nil, noneUsable(err)
	}
	s.watch, err = s.watchFD(s.channel.fd, s.fetchEvents)
	if err != nil {
		C.rdma_destroy_event_channel(s.channel)
		return nil, err
	}
	// The loop has no connection yet that this could delay.
	first := s.inventory(new([]verbs.DeviceInfo))
	first.finish(first.work())
	s.scanTimer = host.NewTimer(s.scan)
	s.scanTimer.Reset(scanPeriod)
	s.rescanIfNeeded()
	return s, nil
}

func newChannel() (*C.struct_rdma_event_channel, error) {
	channel, errno := C.rr_create_event_channel()
	switch {
	case channel != nil:
		return channel, nil
	case errors.Is(errno, unix.EMFILE), errors.Is(errno, unix.ENFILE):
		return nil, failed("open the connection manager", errno)
	}
	return nil, failed("open the connection manager (it needs the module rdma_ucm, "+
		"and read and write access to /dev/infiniband/rdma_cm)", cause(errno))
}

func (s *stack) watchFD(fd C.int, ready func()) (verbs.Watch, error) {
	err := unix.SetNonblock(int(fd), true)
	if err != nil {
		return nil, err
	}
	return s.host.Watch(int(fd), verbs.Readable, func(verbs.Readiness) { ready() })
}

func (s *stack) offload(lane verbs.Lane, work, done func()) {
	s.offloaded++
	s.host.Offload(lane, work, func() {
		done()
		s.callFinished()
	})
}

func (s *stack) callFinished() {
	s.offloaded--
	s.closeIfIdle()
}

func (s *stack) NewID(service verbs.Service) (verbs.ID, error) {
	c, err := s.createID(service)
	if err != nil {
		return nil, err
	}
	return s.track(c, service), nil
}

func (s *stack) createID(service verbs.Service) (*C.struct_rdma_cm_id, error) {
	switch {
	case s.closed:
		return nil, errClosed
	case service == verbs.Reliable:
		return s.createCMID(C.RDMA_PS_TCP)
	case service == verbs.Datagram:
		return s.createCMID(C.RDMA_PS_UDP)
	}
	return nil, fmt.Errorf("service %d: %w", service, errors.ErrUnsupported)
}

func (s *stack) createCMID(space C.enum_rdma_port_space) (*C.struct_rdma_cm_id, error) {
	c := new(*C.struct_rdma_cm_id)
	result, errno := C.rdma_create_id(s.channel, c, nil, space)
	err := check(result, errno)
	if errors.Is(err, unix.EACCES) {
		return nil, errCredentials
	}
	return *c, failed("create a connection-manager id", err)
}

func (s *stack) track(c *C.struct_rdma_cm_id, service verbs.Service) *cmID {
	id := &cmID{stack: s, c: c, service: service}
	s.ids[c] = id
	return id
}

func (s *stack) Close(done func()) {
	if s.closed {
		s.host.Defer(done)
		return
	}
	s.closed = true
	s.scanTimer.Stop()
	for _, id := range s.ids {
		id.Close(func() {})
	}
	if s.embedded != nil {
		s.offloaded++
		s.embedded.Close(s.callFinished)
	}
	s.onIdle = done
	s.host.Defer(s.closeIfIdle)
}

func (s *stack) closeIfIdle() {
	if s.onIdle == nil || s.offloaded > 0 {
		return
	}
	for _, d := range s.devices {
		d.closeIfUnused()
	}
	if s.offloaded > 0 {
		return
	}
	done := s.onIdle
	s.onIdle = nil
	s.watch.Stop()
	s.scratch.free()
	for _, d := range s.devices {
		s.host.Logger().Warn("the provider was closed before its objects", "device", d.info.Name, "open", d.users)
		d.stopWatching()
	}
	s.host.Offload(verbs.LaneTeardown, func() {
		if !s.keepChannel {
			C.rdma_destroy_event_channel(s.channel)
		}
		freeCMDevices(s.cmDevices)
		if deviceVanished() {
			rescan()
		}
	}, done)
}
