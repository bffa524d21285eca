package iwarp

import (
	"math/rand/v2"
	"unsafe"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// domain is a protection domain.
type domain struct {
	stack *stack
	users int
}

func (d *domain) Register(mem []byte, access verbs.Access, done func(verbs.MR, error)) {
	mr, err := d.register(mem, access)
	d.stack.host.Defer(func() { done(mr, err) })
}

func (d *domain) register(mem []byte, access verbs.Access) (verbs.MR, error) {
	switch {
	case len(mem) == 0:
		return nil, invalid("cannot register an empty region")
	case access&verbs.RemoteAtomic != 0:
		return nil, unsupported("atomics")
	case access&verbs.RemoteWrite != 0 && access&verbs.LocalWrite == 0:
		return nil, invalid("RemoteWrite needs LocalWrite")
	}
	// Peers learn the offset in the page and nothing else of our address space.
	const pageSize = 4096
	base := (1+rand.Uint64N(1<<34))*pageSize + uint64(addressOf(mem)%pageSize)
	r := &region{grant{domain: d, mem: mem, base: base, access: access}}
	err := d.stack.keys.add(&r.grant)
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (d *domain) AllocWindow(result func(verbs.Window, error)) { result(d.allocWindow()) }

func (d *domain) allocWindow() (verbs.Window, error) {
	w := &window{grant: grant{domain: d, isWindow: true}}
	err := d.stack.keys.add(&w.grant)
	if err != nil {
		return nil, err
	}
	w.firstKey = w.key
	return w, nil
}

func (d *domain) Close(result func(error)) { result(d.destroy()) }

func (d *domain) destroy() error {
	if d.users > 0 {
		return busy("PD", d.users)
	}
	return nil
}

// covers reports whether every segment lies in a region with the given rights.
func (d *domain) covers(segments []verbs.Segment, need verbs.Access) bool {
	for i := range segments {
		b := segments[i].Bytes
		if len(b) == 0 {
			continue
		}
		g := d.stack.keys.find(segments[i].Key)
		if g == nil || g.isWindow || g.domain != d || g.access&need != need {
			return false
		}
		if len(b) > len(g.mem) || addressOf(b)-addressOf(g.mem) > uintptr(len(g.mem)-len(b)) {
			return false
		}
	}
	return true
}

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

type region struct{ grant }

func (r *region) LocalKey() uint32  { return r.key }
func (r *region) RemoteKey() uint32 { return r.key }
func (r *region) Addr() uint64      { return r.base }

func (r *region) Close(done func(error)) {
	var err error
	if r.windows > 0 {
		err = busy("region", r.windows)
	} else {
		r.domain.stack.keys.remove(&r.grant)
	}
	r.domain.stack.host.Defer(func() { done(err) })
}

type window struct {
	grant
	firstKey uint32
}

func (w *window) Key() uint32 { return w.firstKey }

func (w *window) Close(result func(error)) { result(w.destroy()) }

func (w *window) destroy() error {
	w.unbind()
	w.domain.stack.keys.remove(&w.grant)
	return nil
}

func (g *grant) unbind() {
	if g.parent != nil {
		g.parent.windows--
		g.parent, g.qp, g.mem, g.access = nil, nil, nil, 0
	}
}

// bind carries out OpBind, and reports whether it was allowed.
func (q *streamQP) bind(b *verbs.Binding, key uint32) bool {
	w, isWindow := b.Window.(*window)
	r, isRegion := b.Region.(*region)
	switch {
	case !isWindow || !isRegion || w.closed || r.closed,
		w.domain != q.domain || r.domain != q.domain,
		w.parent != nil || key>>tagBits != w.key>>tagBits,
		r.access&verbs.BindWindows == 0 || b.Access&^remoteRights != 0,
		b.Access&verbs.RemoteWrite != 0 && r.access&verbs.LocalWrite == 0,
		b.Offset < 0 || b.Length < 0 || b.Length > len(r.mem)-b.Offset:
		return false
	}
	w.key, w.access, w.parent, w.qp = key, b.Access, &r.grant, q
	w.mem, w.base = r.mem[b.Offset:][:b.Length], r.base+uint64(b.Offset)
	r.windows++
	return true
}

// invalidate unbinds a window, and reports whether that was allowed. A peer can
// reach only those of its own connection.
func (q *streamQP) invalidate(key uint32, byPeer bool) bool {
	g := q.stack.keys.find(key)
	if g == nil || g.parent == nil || g.domain != q.domain || byPeer && g.qp != q {
		return false
	}
	g.unbind()
	return true
}
