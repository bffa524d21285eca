//go:build ibverbs && cgo && linux

package ibv

// #include "control.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"github.com/rdmareactor/rdmareactor/verbs"
)

type pd struct {
	device *device
	c      *C.struct_ibv_pd
	// children counts what was made from the PD, or is being made on a worker.
	children int
}

func (d *device) AllocPD() (verbs.PD, error) {
	if err := d.usable(); err != nil {
		return nil, err
	}
	c, errno := C.ibv_alloc_pd(d.context)
	if c == nil {
		return nil, failed("allocate a protection domain on "+d.info.Name, cause(errno))
	}
	d.users++
	d.pds++
	return &pd{device: d, c: c}, nil
}

func (p *pd) usable() error {
	if p.c == nil {
		return errClosed
	}
	return p.device.usable()
}

func (p *pd) Close() error {
	if p.c == nil {
		return errClosed
	}
	if p.children > 0 {
		return fmt.Errorf("the protection domain still has %d objects: %w", p.children, syscall.EBUSY)
	}
	if err := destroyed("protection domain", C.ibv_dealloc_pd(p.c)); err != nil {
		return err
	}
	p.c = nil
	p.device.pds--
	p.device.release()
	return nil
}

var accessFlags = [...]struct {
	right verbs.Access
	flag  C.uint
}{
	{verbs.LocalWrite, C.IBV_ACCESS_LOCAL_WRITE},
	{verbs.RemoteRead, C.IBV_ACCESS_REMOTE_READ},
	{verbs.RemoteWrite, C.IBV_ACCESS_REMOTE_WRITE},
	{verbs.RemoteAtomic, C.IBV_ACCESS_REMOTE_ATOMIC},
	{verbs.BindWindows, C.IBV_ACCESS_MW_BIND},
}

func encodeAccess(access verbs.Access) (flags C.uint) {
	for _, entry := range accessFlags {
		if access&entry.right != 0 {
			flags |= entry.flag
		}
	}
	return flags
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
	if err := p.checkRegion(mem, access); err != nil {
		s.host.Defer(func() { done(nil, err) })
		return
	}
	m := &mr{pd: p, addr: uint64(key(&mem[0])), length: len(mem)}
	m.pinner.Pin(&mem[0])
	p.children++
	var errno error
	s.offload(verbs.LaneMemory, func() {
		m.c, errno = C.rr_register(p.c, C.uintptr_t(m.addr), C.size_t(m.length), encodeAccess(access))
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
	switch can := p.device.info.Capabilities; {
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
	s, c := m.pd.device.stack, m.c
	if c == nil {
		s.host.Defer(func() { done(errClosed) })
		return
	}
	m.c = nil
	var err error
	s.offload(verbs.LaneMemory, func() {
		err = destroyed("memory region (is a window still bound to it?)", C.ibv_dereg_mr(c))
	}, func() {
		if err == nil {
			m.release()
		} else {
			m.c = c
		}
		done(err)
	})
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

func (p *pd) AllocWindow() (verbs.Window, error) {
	if !p.device.info.Capabilities.Windows {
		return nil, p.device.lacks("memory windows")
	}
	if err := p.usable(); err != nil {
		return nil, err
	}
	c, errno := C.ibv_alloc_mw(p.c, C.IBV_MW_TYPE_2)
	if c == nil {
		return nil, failed("allocate a memory window", cause(errno))
	}
	p.children++
	return &window{pd: p, c: c, key: uint32(c.rkey)}, nil
}

func (w *window) Key() uint32 { return w.key }

func (w *window) Close() error {
	if w.c == nil {
		return errClosed
	}
	if err := destroyed("memory window", C.ibv_dealloc_mw(w.c)); err != nil {
		return err
	}
	w.c = nil
	w.pd.children--
	return nil
}
