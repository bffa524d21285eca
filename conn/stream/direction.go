package stream

import (
	"net"
	"os"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// direction is what reading and writing have in common: a deadline, and one
// caller at a time who waits for the loop.
type direction struct {
	// callMu is held for a whole call. A deadline or a close that ends that call
	// also ends the calls that wait for the lock.
	callMu sync.Mutex

	// mu guards the rest, and the struct that embeds this one.
	mu       sync.Mutex
	changed  sync.Cond
	deadline time.Time
	timer    *time.Timer
	closed   bool
	// assist is set for reading, which may wait on the connection's descriptor itself.
	assist *loop.Assist
}

// interruption returns why a call may not start or go on waiting, or nil.
func (d *direction) interruption() error {
	switch {
	case d.closed:
		return net.ErrClosed
	case !d.deadline.IsZero() && time.Until(d.deadline) <= 0:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// wait sleeps until something may have changed. The timer runs only meanwhile, so
// a deadline that is set and never needed costs nothing.
func (d *direction) wait() {
	if !d.deadline.IsZero() {
		if d.timer == nil {
			d.timer = time.AfterFunc(time.Until(d.deadline), d.wake)
		} else {
			d.timer.Reset(time.Until(d.deadline))
		}
		defer d.timer.Stop()
	}
	if d.assist == nil || !d.assist.Wait(&d.mu) {
		d.changed.Wait()
	}
}

// signal ends a wait. d.mu is held.
func (d *direction) signal() {
	d.changed.Signal()
	if d.assist != nil {
		d.assist.Signal()
	}
}

func (d *direction) wake() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.signal()
}

func (d *direction) setDeadline(t time.Time) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return net.ErrClosed
	}
	d.deadline = t
	d.signal()
	return nil
}
