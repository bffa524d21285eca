//go:build ibverbs && cgo && linux

package ibv

// #cgo noescape rr_notified
// #cgo nocallback rr_notified
// #include "control.h"
// #include "work.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// device is a stack's own context on a device. The context that librdmacm puts
// in an id would not do: all loops would share its event descriptor, and a
// rescan on any thread can close it.
type device struct {
	stack   *stack
	context *C.struct_ibv_context
	description
	siw      bool
	nodePath string
	node     os.FileInfo
	// invalidated holds the completion flags that tell of an invalidated key.
	invalidated C.uint32_t

	completions *C.struct_ibv_comp_channel
	watches     []verbs.Watch
	cqs         map[uintptr]*cq
	srqs        map[uintptr]*srq
	qps         map[uintptr]*qp
	// left holds the groups whose datagrams may still arrive after Leave.
	left map[attachment]*group

	// users counts the ids, PDs, CQs and inventories, which keep the context open.
	users, pds int
	// lost is set by removal and by a fatal error.
	lost, removed bool
}

// deviceOf returns the stack's view of the device that c is bound to.
func (s *stack) deviceOf(c *C.struct_rdma_cm_id) (*device, error) {
	d := s.devices[c.verbs.device]
	if d != nil {
		return d, nil
	}
	// The device is newer than the last scan, and the caller cannot wait.
	d, err := s.openDevice(c.verbs.device)
	if err == nil {
		err = s.install(d)
	}
	return d, err
}

// openDevice may run on a worker.
func (s *stack) openDevice(dev *C.struct_ibv_device) (*device, error) {
	d := &device{
		stack: s, nodePath: C.GoString(&dev.dev_path[0]), invalidated: C.IBV_WC_WITH_INV,
		cqs: map[uintptr]*cq{}, srqs: map[uintptr]*srq{}, qps: map[uintptr]*qp{}, left: map[attachment]*group{},
	}
	d.node, _ = os.Stat(d.nodePath)
	var err error
	d.context, d.description, err = s.options.openContext(dev)
	if err != nil {
		return nil, err
	}
	d.siw = d.vendor == vendorSIW
	if d.vendor == vendorSoftRoCE {
		// It passes on the kernel's own bit, which means something else to us.
		d.invalidated |= C.IBV_WC_IP_CSUM_OK
	}
	d.completions, err = C.ibv_create_comp_channel(d.context)
	if d.completions == nil {
		C.ibv_close_device(d.context)
		return nil, failed("open a completion channel on "+d.info.Name, cause(err))
	}
	return d, nil
}

// install puts an opened device to use, or closes it.
func (s *stack) install(d *device) error {
	if s.closed || s.devices[d.context.device] != nil {
		d.close()
		return errClosed
	}
	err := d.startWatching()
	if err != nil {
		d.close()
		return failed("watch "+d.info.Name, err)
	}
	s.devices[d.context.device] = d
	s.rescanIfNeeded()
	return nil
}

func (d *device) startWatching() error {
	for fd, ready := range map[C.int]func(){d.completions.fd: d.fetchNotification, d.context.async_fd: d.fetchAsyncEvent} {
		watch, err := d.stack.watchFD(fd, ready)
		if err != nil {
			return err
		}
		d.watches = append(d.watches, watch)
	}
	return nil
}

func (d *device) stopWatching() {
	for _, watch := range d.watches {
		watch.Stop()
	}
	d.watches = nil
}

func (d *device) release() {
	d.users--
	d.closeIfUnused()
}

func (d *device) closeIfUnused() {
	if d.users == 0 && d.context != nil && (d.lost || d.stack.closed) {
		d.close()
	}
}

func (d *device) close() {
	d.stopWatching()
	context := d.context
	d.context, d.lost = nil, true
	if d.stack.devices[context.device] == d {
		delete(d.stack.devices, context.device)
	}
	d.stack.offload(verbs.LaneTeardown, func() {
		C.ibv_destroy_comp_channel(d.completions)
		C.ibv_close_device(context)
	}, nothing)
}

func (d *device) Info() verbs.DeviceInfo { return d.info }

func (d *device) iwarp() bool { return d.info.Transport == verbs.IWARP }

func (d *device) usable() error {
	if d.lost || d.stack.closed {
		return fmt.Errorf("%s is gone: %w", d.info.Name, syscall.ENODEV)
	}
	return nil
}

func (d *device) lacks(what string) error {
	return fmt.Errorf("%s has no %s: %w", d.info.Name, what, errors.ErrUnsupported)
}

// destroyed judges the result of destroying an object. An adapter that was torn
// from the process says EIO, and has destroyed everything already.
func destroyed(what string, result C.int) error {
	err := check(result, nil)
	if !errors.Is(err, syscall.EIO) {
		return failed("destroy the "+what, err)
	}
	return nil
}

// fetchNotification takes one event. The watch fires again if there are more,
// which saves the read that would find none.
func (d *device) fetchNotification() {
	result := C.rr_notified(d.completions)
	if result < 0 {
		d.readFailed(syscall.Errno(-result))
	} else {
		q := d.cqs[uintptr(result)]
		if q != nil {
			q.wake()
		}
	}
}

// readFailed keeps a descriptor that fails for good from spinning the loop.
func (d *device) readFailed(err error) {
	if !transient(err) {
		d.stopWatching()
		d.fail()
	}
}

func transient(err error) bool {
	return errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.EINTR)
}

func (d *device) fail() {
	if !d.lost {
		d.lost = true
		d.raise(verbs.DeviceEvent{Kind: verbs.DeviceFatal})
		d.closeIfUnused()
	}
}

func (d *device) raise(e verbs.DeviceEvent) {
	if (d.pds > 0 || e.CQ != nil) && !d.stack.closed {
		e.Device = d
		d.stack.sink.DeviceEvent(e)
	}
}

var (
	portEvents = map[C.int]verbs.DeviceEventKind{
		C.IBV_EVENT_PORT_ERR: verbs.PortDown, C.IBV_EVENT_PORT_ACTIVE: verbs.PortUp,
		C.IBV_EVENT_GID_CHANGE: verbs.AddressChanged, C.IBV_EVENT_LID_CHANGE: verbs.AddressChanged,
	}
	srqEvents = map[C.int]verbs.DeviceEventKind{
		C.IBV_EVENT_SRQ_ERR: verbs.SRQError, C.IBV_EVENT_SRQ_LIMIT_REACHED: verbs.SRQLimit,
	}
	qpEvents = map[C.int]verbs.DeviceEventKind{
		C.IBV_EVENT_QP_FATAL: verbs.QPFatal, C.IBV_EVENT_QP_ACCESS_ERR: verbs.QPAccessError,
		C.IBV_EVENT_QP_REQ_ERR: verbs.QPRequestError, C.IBV_EVENT_QP_LAST_WQE_REACHED: verbs.QPLastWQE,
	}
)

func (d *device) fetchAsyncEvent() {
	var e C.struct_rr_async
	result, errno := C.rr_next_async(d.context, &e)
	err := check(result, errno)
	if err != nil {
		d.readFailed(err)
		return
	}
	queue := uintptr(e.queue)
	portKind, ofPort := portEvents[e.kind]
	srqKind, ofSRQ := srqEvents[e.kind]
	qpKind, ofQP := qpEvents[e.kind]
	q := d.qps[queue]
	switch {
	case ofPort:
		d.ports.gids = nil
		d.stack.refresh()
		d.raise(verbs.DeviceEvent{Kind: portKind, Port: int(e.port)})
	case ofSRQ && d.srqs[queue] != nil && d.srqs[queue].c != nil:
		d.raise(verbs.DeviceEvent{Kind: srqKind, SRQ: d.srqs[queue]})
	case ofQP && q != nil:
		q.noteFailure()
		d.raise(verbs.DeviceEvent{Kind: qpKind, QP: q})
	case e.kind == C.IBV_EVENT_COMM_EST && q != nil:
		q.id.NoteEarlyReceive()
	case e.kind == C.IBV_EVENT_CQ_ERR && d.cqs[queue] != nil && d.cqs[queue].c != nil:
		d.raise(verbs.DeviceEvent{Kind: verbs.CQError, CQ: d.cqs[queue]})
	case e.kind == C.IBV_EVENT_DEVICE_FATAL:
		d.fail()
	}
}
