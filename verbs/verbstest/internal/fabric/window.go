package fabric

import "github.com/rdmareactor/rdmareactor/verbs"

// window is a type 2 memory window. It is bound while it has a region.
type window struct {
	object
	pd       *pd
	firstKey uint32

	region  *region
	qp      *qp
	key     uint32
	binding verbs.Binding
}

func (p *pd) AllocWindow(result func(verbs.Window, error)) { result(p.allocWindow()) }

func (p *pd) allocWindow() (verbs.Window, error) {
	err := p.usable("AllocWindow")
	if err != nil {
		return nil, err
	}
	if !p.can.Windows {
		return nil, unsupported("memory windows")
	}
	w := &window{object: object{handle: p.handle, kind: "window"}, pd: p, firstKey: p.newKey()}
	w.open(&p.fabric.Live.Windows)
	p.windows[w.firstKey>>8] = w
	p.users++
	return w, nil
}

func (w *window) Key() uint32 { return w.firstKey }

func (w *window) Close(result func(error)) { result(w.destroy()) }

func (w *window) destroy() error {
	err := w.close(&w.fabric.Live.Windows)
	if err != nil {
		return err
	}
	if w.region != nil {
		w.unbind()
	}
	delete(w.windows, w.firstKey>>8)
	w.pd.users--
	return nil
}

func (w *window) unbind() {
	w.region.users--
	w.qp.windowsBound--
	w.region, w.qp = nil, nil
}

func (q *qp) bind(key uint32, b verbs.Binding) bool {
	w, _ := b.Window.(*window)
	r, _ := b.Region.(*region)
	var fault string
	switch {
	case w == nil || r == nil || w.closed || r.closed || w.pd != q.pd || r.pd != q.pd:
		fault = "a window or region that is closed or of another PD"
	case w.region != nil:
		fault = "a window that is bound already"
	case key>>8 != w.firstKey>>8:
		fault = "a key that is not the window's"
	case r.access&verbs.BindWindows == 0, b.Access&writeRights != 0 && r.access&verbs.LocalWrite == 0:
		fault = "a region that lacks the rights"
	case b.Offset < 0 || b.Length < 0 || b.Length > len(r.mem)-b.Offset:
		fault = "a range outside the region"
	default:
		w.region, w.qp, w.key, w.binding = r, q, key, b
		r.users++
		q.windowsBound++
		return true
	}
	_ = q.fabric.misuse("OpBind names %s", fault)
	return false
}

func (q *qp) windowAt(key uint32) *window {
	w := q.windows[key>>8]
	if w != nil && w.qp == q && w.key == key {
		return w
	}
	return nil
}

func (q *qp) invalidate(key uint32) bool {
	w := q.windowAt(key)
	if w != nil {
		w.unbind()
	}
	return w != nil
}

// reach returns the memory that a peer's request names, if it has been lent.
func (q *qp) reach(key uint32, addr uint64, size int, need verbs.Access) ([]byte, bool) {
	if size == 0 {
		return nil, true
	}
	var lent verbs.Binding
	r := q.regions[key]
	w := q.windowAt(key)
	if w != nil {
		r, lent = w.region, w.binding
	} else if r != nil && r.pd == q.pd {
		lent = verbs.Binding{Length: len(r.mem), Access: r.access}
	}
	if lent.Access&need == 0 || size > lent.Length {
		return nil, false
	}
	offset := addr - r.Addr() - uint64(lent.Offset)
	if offset > uint64(lent.Length-size) {
		return nil, false
	}
	return r.mem[lent.Offset+int(offset):][:size], true
}
