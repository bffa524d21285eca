package conn

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// Window is memory lent to the peer of one connection, and to nobody else. The
// loan ends when it is revoked, by either side, or with its connection or region.
// Its methods may be called from any goroutine.
type Window struct {
	link       *link
	slice      Slice
	access     Access
	descriptor Descriptor
	done       chan struct{}
	revoked    atomic.Bool

	// The loop alone uses these.
	aperture *aperture
	then     []func()
	ended    bool
}

// Descriptor is what the peer needs to use the window.
func (w *Window) Descriptor() Descriptor { return w.descriptor }

// Done is closed when the peer can no longer reach the memory.
func (w *Window) Done() <-chan struct{} { return w.done }

// Revoke ends the loan and waits for Done. A peer that is still using the window
// loses its connection.
func (w *Window) Revoke(ctx context.Context) error {
	w.RevokeFunc(nil)
	return w.link.home.loop.Await(ctx, w.done)
}

// RevokeFunc is Revoke without the wait. It calls done, if not nil, when the loan
// has ended: on the loop, or at once if the reactor has ended.
func (w *Window) RevokeFunc(done func()) {
	if w.revoked.Swap(true) && done == nil {
		return
	}
	if !w.link.home.loop.Post(func() { w.revoke(done) }) && done != nil {
		done()
	}
}

func (w *Window) revoke(done func()) {
	if done != nil {
		w.then = append(w.then, done)
	}
	if w.ended {
		w.notify()
	} else if w.aperture != nil {
		w.link.revoke(w.aperture)
	}
}

func (w *Window) end() {
	w.ended, w.aperture = true, nil
	w.slice.region.RemoveLoan(loan{w})
	w.slice.region.Drop()
	close(w.done)
	w.link.home.loop.Yield()
	w.notify()
}

func (w *Window) notify() {
	then := w.then
	w.then = nil
	for _, done := range then {
		w.link.conn.call(func(*Conn) { done() })
	}
}

// loan is a window as its region sees it.
type loan struct{ window *Window }

func (l loan) Recall() { l.window.RevokeFunc(nil) }

// Lend binds a window on a slice, with remote rights that its region need not
// have; to lend for writing, the region needs LocalWrite. A connection has up to
// 1024 at a time. A device without windows, and on rdma-core a read-only mapping,
// give an error that wraps errors.ErrUnsupported.
func (c *Conn) Lend(ctx context.Context, s Slice, access Access) (*Window, error) {
	w := &wait{done: make(chan struct{})}
	var window *Window
	err := c.await(ctx, w, func() (err error) {
		window, err = c.lend(s, access, w, func(_ *Window, err error) { w.finish(err) })
		return err
	})
	if inFlight, ok := errors.AsType[*InFlightError](err); ok {
		// Nobody has been told the key, so the memory is not at risk.
		window.RevokeFunc(nil)
		err = inFlight.Err
	}
	if err != nil {
		return nil, err
	}
	return window, nil
}

// LendFunc is Lend without the wait. Unless it returns an error, done gets the
// result on the loop.
func (c *Conn) LendFunc(s Slice, access Access, done func(*Window, error)) error {
	_, err := c.lend(s, access, nil, done)
	return err
}

func (c *Conn) lend(s Slice, access Access, w *wait, done func(*Window, error)) (*Window, error) {
	if access == 0 || access&^remoteRights != 0 {
		return nil, invalid("a window needs RemoteRead, RemoteWrite or RemoteAtomic, and nothing else")
	}
	var need Access
	if access&writeRights != 0 {
		need = LocalWrite
	}
	window := &Window{slice: s, access: access, done: make(chan struct{})}
	return window, c.postOnSlice(opLend, s, need, func(l *link, o *op) {
		window.link, o.window, o.wait = l, window, w
		o.Done = func(err error) {
			if err != nil {
				done(nil, err)
			} else {
				done(window, nil)
			}
		}
	})
}

// Describe returns the descriptor by which this connection's peer can use the
// remote rights of a slice's region. Its key opens the whole region, until that is
// released or the device is lost; after a reconnection, describe it again.
func (c *Conn) Describe(ctx context.Context, s Slice) (Descriptor, error) {
	w := &wait{done: make(chan struct{})}
	var descriptor Descriptor
	err := c.await(ctx, w, func() error {
		return c.describe(s, w, func(d Descriptor, err error) {
			descriptor = d
			w.finish(err)
		})
	})
	if err != nil {
		return Descriptor{}, err
	}
	return descriptor, nil
}

// DescribeFunc is Describe without the wait. Unless it returns an error, done gets
// the result on the loop.
func (c *Conn) DescribeFunc(s Slice, done func(Descriptor, error)) error {
	return c.describe(s, nil, done)
}

func (c *Conn) describe(s Slice, w *wait, done func(Descriptor, error)) error {
	if s.region != nil && s.region.Access()&verbs.Access(remoteRights) == 0 {
		return invalid("the region has no remote right; register it with one, or use Lend")
	}
	var descriptor Descriptor
	return c.postOnSlice(opDescribe, s, 0, func(_ *link, o *op) {
		o.wait = w
		o.describe = func(d Descriptor) { descriptor = d }
		o.Done = func(err error) { done(descriptor, err) }
	})
}

// postOnSlice queues one of the package's own kinds of op.
func (c *Conn) postOnSlice(kind OpKind, s Slice, need Access, fill func(*link, *op)) error {
	if err := s.check(need); err != nil {
		return err
	}
	l, err := c.linkFor(nil)
	switch {
	case err != nil:
		return err
	case s.length == 0:
		return invalid("the slice is empty")
	case kind == opLend && !l.device.Capabilities.Windows:
		return unsupported(l, "memory windows")
	case !s.region.Acquire():
		return errReleased
	}
	o := opPool.Get().(*op)
	o.Kind, o.Local, o.charge, o.refs = kind, append(o.Local, s), opCharge, 1
	fill(l, o)
	if err = c.enqueue(l, o); err != nil {
		c.home.recycle(o)
	}
	return err
}
