package fabric

import (
	"syscall"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

const writeRights = verbs.RemoteWrite | verbs.RemoteAtomic

type pd struct{ object }

func (h handle) AllocPD(result func(verbs.PD, error)) { result(h.allocPD()) }

func (h handle) allocPD() (verbs.PD, error) {
	if h.gone {
		return nil, errGone
	}
	p := &pd{object{handle: h, kind: "PD"}}
	p.open(&h.fabric.Live.PDs)
	h.stack.pds[h.device]++
	return p, nil
}

func (p *pd) Close(result func(error)) { result(p.destroy()) }

func (p *pd) destroy() error {
	err := p.close(&p.fabric.Live.PDs)
	if err == nil {
		p.stack.pds[p.device]--
	}
	return err
}

func (*pd) CreateAddress(_ verbs.Peer, result func(verbs.Address, error)) {
	result(nil, errNoDatagrams)
}

func (*pd) Sender(verbs.Completion, []byte, int) (verbs.Peer, error) {
	return verbs.Peer{}, errNoDatagrams
}

// region is registered memory. Its users are the windows bound to it.
type region struct {
	object
	pd     *pd
	mem    []byte
	access verbs.Access
	key    uint32
	// requests counts the segments of unfinished requests that lie in it.
	requests int
}

func (p *pd) Register(mem []byte, access verbs.Access, done func(verbs.MR, error)) {
	var (
		mr  verbs.MR
		err error
	)
	p.users++
	p.stack.host.Offload(verbs.LaneMemory, func() {
		mr, err = p.register(mem, access)
		if err != nil {
			p.users--
		}
	}, func() { done(mr, err) })
}

func (p *pd) register(mem []byte, access verbs.Access) (verbs.MR, error) {
	err := p.usable("Register")
	switch {
	case err != nil:
		return nil, err
	case access&verbs.BindWindows != 0 && !p.can.Windows, access&verbs.RemoteAtomic != 0 && !p.can.Atomics:
		return nil, unsupported("windows or atomics")
	case len(mem) == 0, access&writeRights != 0 && access&verbs.LocalWrite == 0:
		return nil, p.fabric.misuse("Register of no memory, or for remote writing without LocalWrite: %w", syscall.EINVAL)
	}
	r := &region{object: object{handle: p.handle, kind: "region"}, pd: p, mem: mem, access: access, key: p.newKey()}
	r.open(&p.fabric.Live.Regions)
	p.regions[r.key] = r
	return r, nil
}

func (r *region) LocalKey() uint32  { return r.key }
func (r *region) RemoteKey() uint32 { return r.key }

// Addr is made up, because real addresses differ from run to run.
func (r *region) Addr() uint64 { return uint64(r.key) << 28 }

func (r *region) Close(done func(error)) {
	var err error
	r.stack.host.Offload(verbs.LaneMemory, func() {
		err = r.close(&r.fabric.Live.Regions)
		if err != nil {
			return
		}
		if r.requests > 0 {
			_ = r.fabric.misuse("a region was closed while %d posted segments lay in it", r.requests)
		}
		delete(r.regions, r.key)
		r.pd.users--
	}, func() { done(err) })
}

func (r *region) contains(b []byte) bool {
	offset := uintptr(unsafe.Pointer(unsafe.SliceData(b))) - uintptr(unsafe.Pointer(unsafe.SliceData(r.mem)))
	return len(b) <= len(r.mem) && offset <= uintptr(len(r.mem)-len(b))
}

// pin adds change to the requests of the regions that the segments name.
func (p *pd) pin(segments []verbs.Segment, change int) {
	for _, s := range segments {
		r := p.regions[s.Key]
		if r != nil {
			r.requests += change
		}
	}
}

// allows reports whether the device may use the segments, now.
func (p *pd) allows(segments []verbs.Segment, need verbs.Access) bool {
	for _, s := range segments {
		r := p.regions[s.Key]
		if len(s.Bytes) > 0 && (r == nil || r.pd != p || need&^r.access != 0 || !r.contains(s.Bytes)) {
			_ = p.fabric.misuse("a segment of %d bytes is not in a region with the key %#x and the rights %#x", len(s.Bytes), s.Key, need)
			return false
		}
	}
	return true
}

func sizeOf(segments []verbs.Segment) (size int) {
	for _, s := range segments {
		size += len(s.Bytes)
	}
	return size
}

func gather(segments []verbs.Segment) []byte {
	if len(segments) == 1 {
		return segments[0].Bytes
	}
	data := make([]byte, 0, sizeOf(segments))
	for _, s := range segments {
		data = append(data, s.Bytes...)
	}
	return data
}

func scatter(segments []verbs.Segment, data []byte) {
	for _, s := range segments {
		data = data[copy(s.Bytes, data):]
	}
}
