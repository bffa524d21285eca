package conn

import (
	"context"
	"errors"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/endpoint"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Window is memory lent to the peer of one connection, and to nobody else. The
// loan ends when it is revoked, by either side, or with its connection or region.
// Its methods may be called from any goroutine.
type Window struct {
	conn *Conn
	loan endpoint.Window
	done chan struct{}
	// part is set if the slice is registered for this loan alone.
	part *device.Region

	// The loop alone uses these.
	waiters []func()
	ended   bool
}

// Descriptor is what the peer needs to use the window.
func (w *Window) Descriptor() Descriptor { return Descriptor(w.loan.Descriptor) }

// Done is closed when the peer can no longer reach the memory.
func (w *Window) Done() <-chan struct{} { return w.done }

// Revoke ends the loan and waits for Done. A peer that is still using the window
// loses its connection.
func (w *Window) Revoke(ctx context.Context) error {
	w.RevokeFunc(nil)
	return w.conn.shared.loop.Await(ctx, w.done)
}

// RevokeFunc is Revoke without the wait. It calls done, if not nil, when the loan
// has ended: on the loop, or at once if the reactor has ended.
func (w *Window) RevokeFunc(done func()) {
	if w.loan.Unwanted.Swap(true) && done == nil {
		return
	}
	if !w.conn.shared.loop.Post(func() { w.revoke(done) }) && done != nil {
		done()
	}
}

func (w *Window) revoke(done func()) {
	if done != nil {
		w.waiters = append(w.waiters, done)
	}
	if w.ended {
		w.notify()
	} else if w.loan.Revoke != nil {
		w.loan.Revoke()
	}
}

func (w *Window) end() {
	w.ended = true
	w.releasePart()
	close(w.done)
	w.conn.shared.loop.Yield()
	w.notify()
}

func (w *Window) releasePart() {
	if w.part != nil {
		w.part.Release()
	}
}

func (w *Window) notify() {
	for _, done := range w.waiters {
		w.conn.backlog.Later(func(error) { done() }, nil)
	}
	w.waiters = nil
}

// revoker is a window as its region sees it.
type revoker struct{ window *Window }

func (r revoker) Revoke() { r.window.RevokeFunc(nil) }

// Lend binds a window on a slice, with remote rights that its region need not
// have; to lend for writing, the region needs LocalWrite. A connection has up to
// 1024 at a time. A device without windows, and on rdma-core a read-only mapping,
// give an error that wraps errors.ErrUnsupported.
func (c *Conn) Lend(ctx context.Context, s Slice, access Access) (*Window, error) {
	var window *Window
	err := c.await(ctx, func(claim *endpoint.Claim, done func(error)) (err error) {
		window, err = c.lend(s, access, claim, func(_ *Window, err error) { done(err) })
		return err
	})
	inFlight, ok := errors.AsType[*InFlightError](err)
	if ok {
		// Nobody has been told the key, so the memory is not at risk.
		window.RevokeFunc(nil)
		err = inFlight.Err
	}
	if err != nil {
		if window != nil {
			window.releasePart()
		}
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

func (c *Conn) lend(s Slice, access Access, claim *endpoint.Claim, done func(*Window, error)) (*Window, error) {
	if access == 0 || access&^remoteRights != 0 {
		return nil, cause.Invalid("a window needs RemoteRead, RemoteWrite or RemoteAtomic, and nothing else")
	}
	c.memoryExposed.Store(true)
	w := &Window{conn: c, done: make(chan struct{})}
	w.loan.Access, w.loan.Loan, w.loan.Ended = verbs.Access(access), revoker{w}, w.end
	if c.Info().Capabilities.UncheckedWindowBounds && s.isPart() {
		w.part = s.region.Part(s.offset, s.length)
		if w.part == nil {
			return nil, cause.ErrReleased
		}
		s = Slice{w.part, 0, s.length}
	}
	o := endpoint.NewOp(endpoint.Lend)
	o.Local, o.Window, o.Claim = appendSlices(o.Local, []Slice{s}), &w.loan, claim
	o.Done = func(err error) {
		if err != nil {
			w.releasePart()
			done(nil, err)
		} else {
			done(w, nil)
		}
	}
	err := c.backlog.Post(endpoint.Request{Op: o})
	if err != nil {
		w.releasePart()
	}
	return w, err
}

// Describe returns the descriptor by which this connection's peer can use the
// remote rights of a slice's region. Its key opens the whole region, until that is
// released or the device is lost; after a reconnection, describe it again.
func (c *Conn) Describe(ctx context.Context, s Slice) (Descriptor, error) {
	var descriptor Descriptor
	err := c.await(ctx, func(claim *endpoint.Claim, done func(error)) error {
		return c.describe(s, claim, func(d Descriptor, err error) {
			descriptor = d
			done(err)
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

func (c *Conn) describe(s Slice, claim *endpoint.Claim, done func(Descriptor, error)) error {
	if s.region != nil && s.region.Access()&verbs.Access(remoteRights) == 0 {
		return cause.Invalid("the region has no remote right; register it with one, or use Lend")
	}
	c.memoryExposed.Store(true)
	o, result := endpoint.NewOp(endpoint.Describe), new(endpoint.Descriptor)
	o.Local, o.Result, o.Claim = appendSlices(o.Local, []Slice{s}), result, claim
	o.Done = func(err error) { done(Descriptor(*result), err) }
	return c.backlog.Post(endpoint.Request{Op: o})
}
