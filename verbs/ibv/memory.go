//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"fmt"
	"maps"
	"runtime"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type pd struct {
	device *device
	c      *C.struct_ibv_pd
	// children counts what was made from the PD, or is being made on a worker.
	children int
	// closingAddresses destroys each closed handle that may still exist.
	closingAddresses map[*address]func() error
}

func (d *device) AllocPD(done func(verbs.PD, error)) {
	d.allocPD().later(d.stack, verbs.LaneMemory, done)
}

func (d *device) allocPD() creation[verbs.PD] {
	err := d.usable()
	if err != nil {
		return refused[verbs.PD](err)
	}
	p, name := &pd{device: d, closingAddresses: map[*address]func() error{}}, d.info.Name
	d.users++
	return creation[verbs.PD]{object: p, slowCall: slowCall{
		work: func() (errno error) {
			p.c, errno = C.ibv_alloc_pd(d.context)
			if p.c == nil {
				return failed("allocate a protection domain on "+name, cause(errno))
			}
			return nil
		},
		finish: func(err error) {
			if err != nil {
				d.release()
				return
			}
			d.pds++
			if d.removed {
				// The news came when there was no PD to tell of it.
				d.stack.host.Defer(func() { d.raise(verbs.DeviceEvent{Kind: verbs.DeviceRemoved}) })
			}
		},
	}}
}

func (p *pd) usable() error {
	if p.c == nil {
		return errClosed
	}
	return p.device.usable()
}

func (p *pd) Close(done func(error)) {
	p.destroy().later(p.device.stack, verbs.LaneTeardown, done)
}

func (p *pd) destroy() slowCall {
	if p.children > 0 {
		return slowCall{refusal: fmt.Errorf("the protection domain still has %d objects: %w", p.children, syscall.EBUSY)}
	}
	addresses := maps.Clone(p.closingAddresses)
	deallocate := func(c *C.struct_ibv_pd) C.int {
		for _, destroy := range addresses {
			_ = destroy()
		}
		return C.ibv_dealloc_pd(c)
	}
	return destruction(&p.c, "protection domain", deallocate, func() {
		p.device.pds--
		p.device.release()
	})
}

// destruction destroys the object in *slot, which is nil from now on unless that fails.
func destruction[T any](slot **T, what string, destroy func(*T) C.int, gone func()) slowCall {
	c := *slot
	if c == nil {
		return slowCall{refusal: errClosed}
	}
	*slot = nil
	return slowCall{
		work: func() error { return destroyed(what, destroy(c)) },
		finish: func(err error) {
			if err != nil {
				*slot = c
				return
			}
			gone()
		},
	}
}

// child counts the object that work makes as one of the PD's.
func child[T any](p *pd, object T, work func() error) creation[T] {
	err := p.usable()
	if err != nil {
		return refused[T](err)
	}
	p.children++
	return creation[T]{object: object, slowCall: slowCall{work: work, finish: func(err error) {
		if err != nil {
			p.releaseChild()
		}
	}}}
}

func (p *pd) releaseChild() { p.children-- }

var accessFlags = [...]struct {
	right verbs.Access
	flag  C.uint
}{
	{verbs.LocalWrite, C.IBV_ACCESS_LOCAL_WRITE},
	{verbs.RemoteRead, C.IBV_ACCESS_REMOTE_READ},
	{verbs.RemoteWrite, C.IBV_ACCESS_REMOTE_WRITE},
	{verbs.RemoteAtomic, C.IBV_ACCESS_REMOTE_ATOMIC},
	{verbs.BindWindows, C.IBV_ACCESS_MW_BIND},
	{verbs.RelaxedOrdering, C.IBV_ACCESS_RELAXED_ORDERING},
}

func encodeAccess(access verbs.Access) (flags C.uint) {
	for _, entry := range accessFlags {
		if access&entry.right != 0 {
			flags |= entry.flag
		}
	}
	return flags
}

func (p Provider) allowedAccess(access verbs.Access) verbs.Access {
	if p.StrictOrdering {
		return access &^ verbs.RelaxedOrdering
	}
	return access
}

type mr struct {
	pd                  *pd
	c                   *C.struct_ibv_mr
	pinner              runtime.Pinner
	addr                uint64
	length              int
	localKey, remoteKey uint32
}

func (p *pd) Register(mem []byte, access verbs.Access, done func(verbs.MR, error)) {
	s := p.device.stack
	err := p.checkRegion(mem, access)
	if err != nil {
		s.host.Defer(func() { done(nil, err) })
		return
	}
	m := &mr{pd: p, addr: uint64(key(&mem[0])), length: len(mem)}
	m.pinner.Pin(&mem[0])
	p.children++
	flags := encodeAccess(s.options.allowedAccess(access))
	var errno error
	s.offload(verbs.LaneMemory, func() {
		p.device.numa.prefer(func() { m.c, errno = C.rr_register(p.c, C.uintptr_t(m.addr), C.size_t(m.length), flags) })
	}, func() {
		if m.c != nil {
			m.localKey, m.remoteKey = uint32(m.c.lkey), uint32(m.c.rkey)
			done(m, nil)
			return
		}
		m.release()
		step := fmt.Sprintf("register %d bytes on %s", m.length, p.device.info.Name)
		if errors.Is(errno, syscall.EFAULT) {
			step += " (all must be mapped, and writable for any right but reading)"
		}
		done(nil, pinFailed(step, errno))
	})
}

func (p *pd) checkRegion(mem []byte, access verbs.Access) error {
	can := p.device.info.Capabilities
	switch {
	case len(mem) == 0:
		return fmt.Errorf("cannot register an empty region: %w", syscall.EINVAL)
	case access&(verbs.RemoteWrite|verbs.RemoteAtomic) != 0 && access&verbs.LocalWrite == 0:
		return fmt.Errorf("remote writes and atomics need the right LocalWrite too: %w", syscall.EINVAL)
	case access&verbs.BindWindows != 0 && !can.Windows:
		return p.device.lacks("memory windows")
	case access&verbs.RemoteAtomic != 0 && !can.Atomics:
		return p.device.lacks("atomics")
	}
	return p.usable()
}

func (m *mr) LocalKey() uint32  { return m.localKey }
func (m *mr) RemoteKey() uint32 { return m.remoteKey }
func (m *mr) Addr() uint64      { return m.addr }

func (m *mr) Close(done func(error)) {
	deregister := func(c *C.struct_ibv_mr) C.int { return C.ibv_dereg_mr(c) }
	destruction(&m.c, "memory region (is a window still bound to it?)", deregister, m.release).later(m.pd.device.stack, verbs.LaneMemory, done)
}

func (m *mr) release() {
	m.pinner.Unpin()
	m.pd.children--
}

type window struct {
	pd  *pd
	c   *C.struct_ibv_mw
	key uint32
}

func (p *pd) AllocWindow(done func(verbs.Window, error)) {
	p.allocWindow().later(p.device.stack, verbs.LaneMemory, done)
}

func (p *pd) allocWindow() creation[verbs.Window] {
	if !p.device.info.Capabilities.Windows {
		return refused[verbs.Window](p.device.lacks("memory windows"))
	}
	w := &window{pd: p}
	return child[verbs.Window](p, w, func() (errno error) {
		w.c, errno = C.ibv_alloc_mw(p.c, C.IBV_MW_TYPE_2)
		if w.c == nil {
			return failed("allocate a memory window", cause(errno))
		}
		w.key = uint32(w.c.rkey)
		return nil
	})
}

func (w *window) Key() uint32 { return w.key }

func (w *window) Close(done func(error)) {
	w.destroy().later(w.pd.device.stack, verbs.LaneMemory, done)
}

func (w *window) destroy() slowCall {
	return destruction(&w.c, "memory window", func(c *C.struct_ibv_mw) C.int { return C.ibv_dealloc_mw(c) }, w.pd.releaseChild)
}
