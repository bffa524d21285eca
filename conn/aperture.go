package conn

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	maxApertures = 1024
	// bindsPerAperture retires a window before the 8-bit tag of its key repeats.
	bindsPerAperture = 255
)

// aperture is a device's memory window, reused for one loan after another: to the
// application's Window, or of a large message's op.
type aperture struct {
	mw     verbs.Window
	key    uint32
	binds  int
	window *Window
	op     *op
	// revoking means queued or posted for invalidation, and void that the peer
	// got there first.
	revoking, void bool
	// fetched means that the peer has the message, whatever happens next.
	fetched bool
}

// apertures are a link's windows.
type apertures struct {
	all, spare  []*aperture
	revocations fifo.Queue[*aperture]
	// lending counts those that hold a message.
	lending int
}

// stockApertures makes sure of n spare windows.
func (l *link) stockApertures(n int) error {
	for len(l.spare) < n {
		if len(l.all) == maxApertures {
			return fmt.Errorf("%w: the connection has %d windows already; revoke some", verbs.ErrQueueFull, maxApertures)
		}
		mw, err := l.qp.Device().PD().AllocWindow()
		if err != nil {
			return fmt.Errorf("allocate a memory window: %w", err)
		}
		a := &aperture{mw: mw, key: mw.Key()}
		l.all, l.spare = append(l.all, a), append(l.spare, a)
	}
	return nil
}

// bind adds the request that opens a spare window on a registered slice.
func (l *link) bind(s Slice, access Access, flags verbs.SendFlags, keep held) (*aperture, Descriptor) {
	a := l.spare[len(l.spare)-1]
	l.spare = l.spare[:len(l.spare)-1]
	a.key, a.binds = a.key&^0xFF|(a.key+1)&0xFF, a.binds+1
	reg := l.qp.Device().Registered(s.region)
	binding := &l.home.batch.bindings[l.home.batch.n]
	*binding = verbs.Binding{Window: a.mw, Region: reg.MR, Offset: s.offset, Length: s.length, Access: verbs.Access(access)}
	request := l.add(verbs.OpBind, flags, keep)
	request.Key, request.Bind = a.key, binding
	return a, Descriptor{Addr: reg.Addr() + uint64(s.offset), Length: uint64(s.length), Key: a.key}
}

func (l *link) postBind(o *op) bool {
	w, region := o.window, o.Local[0].region
	if !l.qp.Device().Registered(region).Lendable {
		o.failure = fmt.Errorf("%s cannot put a window on a read-only mapping: %w", l.device.Name, errors.ErrUnsupported)
		return true
	}
	if o.failure = l.stockApertures(1); o.failure != nil {
		return true
	}
	if !l.hasRoom(1) || !l.begin(o) {
		return false
	}
	// The window outlives the op, and so takes its own hold on the region.
	if !region.Acquire() {
		o.failure = errReleased
		return true
	}
	w.aperture, w.descriptor = l.bind(w.slice, w.access, 0, held{waiter: o.ref()})
	w.aperture.window = w
	region.AddLoan(loan{w})
	if w.revoked.Load() {
		l.revoke(w.aperture)
	}
	return true
}

func (l *link) revoke(a *aperture) {
	if !a.revoking {
		a.revoking = true
		l.revocations.Push(a)
		l.work.Schedule()
	}
}

func (l *link) postRevocations() {
	for l.revocations.Len() > 0 && l.hasRoom(1) {
		if a := l.revocations.Pop(); a.void {
			l.unbound(a, nil)
		} else {
			l.add(verbs.OpInvalidate, 0, held{waiter: a}).Key = a.key
		}
	}
}

// peerInvalidated ends the loan that a Send with Invalidate named, before its
// message is delivered.
func (l *link) peerInvalidated(key uint32) {
	for _, a := range l.all {
		if a.key != key || a.window == nil {
			continue
		}
		if a.void = a.revoking; !a.void {
			l.unbound(a, nil)
		}
		return
	}
}

func (a *aperture) completed(l *link, _ held, failure error) { l.unbound(a, failure) }

func (l *link) unbound(a *aperture, failure error) {
	window, o := a.window, a.op
	if a.fetched {
		failure = nil
	}
	*a = aperture{mw: a.mw, key: a.key, binds: a.binds}
	switch {
	case a.mw == nil:
	case a.binds < bindsPerAperture:
		l.spare = append(l.spare, a)
	default:
		l.closeAperture(a)
		l.all = slices.DeleteFunc(l.all, func(other *aperture) bool { return other == a })
	}
	if window != nil {
		window.end()
	}
	if o != nil {
		l.lending--
		l.unref(o, failure)
	}
}

func (l *link) closeAperture(a *aperture) {
	if err := a.mw.Close(); err != nil {
		l.home.loop.Logger().Warn("close a memory window", "error", err)
	}
	a.mw = nil
}

func (l *link) closeApertures() {
	for _, a := range l.all {
		l.closeAperture(a)
	}
}

func (l *link) endApertures(failure error) {
	for _, a := range l.all {
		l.unbound(a, failure)
	}
	l.apertures = apertures{}
}
