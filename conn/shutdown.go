package conn

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// drain is a listener's graceful shutdown. Listener.mu guards it.
type drain struct {
	// finished is closed when the port is free and every connection has ended.
	finished chan struct{}
	waiters  []func()
	over     bool
}

// Shutdown closes the listener, closes its connections gracefully and waits for
// them to end. If ctx ends first, it aborts the rest and returns ctx's error.
func (ln *Listener) Shutdown(ctx context.Context) error {
	if err := ln.home.loop.Await(ctx, ln.beginDrain(nil)); err != nil {
		ln.abortAll(fmt.Errorf("%w: the listener's shutdown ended: %w", ErrCloseTimeout, err))
		return err
	}
	return nil
}

// ShutdownFunc is Shutdown without the wait. When every connection has ended it
// calls done, if not nil, with ErrCloseTimeout if some had to be aborted. That is
// usually on a loop, so done must not block.
func (ln *Listener) ShutdownFunc(timeout time.Duration, done func(error)) {
	var (
		mu      sync.Mutex
		outcome error
	)
	timer := ln.home.loop.NewTimer(func() {
		mu.Lock()
		outcome = ErrCloseTimeout
		mu.Unlock()
		ln.abortAll(ErrCloseTimeout)
	})
	ln.home.loop.Post(func() { timer.Reset(timeout) })
	ln.beginDrain(func() {
		mu.Lock()
		err := outcome
		mu.Unlock()
		report := func() {
			if done != nil {
				defer ln.survivePanic()
				done(err)
			}
		}
		if !ln.home.loop.Post(func() { timer.Stop(); report() }) {
			report()
		}
	})
}

func (ln *Listener) beginDrain(then func()) <-chan struct{} {
	ln.mu.Lock()
	if ln.drain == nil {
		ln.drain = &drain{finished: make(chan struct{})}
	}
	if then != nil {
		ln.drain.waiters = append(ln.drain.waiters, then)
	}
	finished := ln.drain.finished
	ln.mu.Unlock()
	_ = ln.Close()
	ln.mu.Lock()
	var open []*Conn
	for _, r := range ln.requestsLocked() {
		// Those still in their handshake are closed as they open.
		if r.established {
			open = append(open, r.conn)
		}
	}
	ln.mu.Unlock()
	for _, c := range open {
		_ = c.Close()
	}
	ln.checkDrained()
	return finished
}

func (ln *Listener) checkDrained() {
	select {
	case <-ln.done:
	default:
		return
	}
	ln.mu.Lock()
	d := ln.drain
	if d == nil || ln.conns.Len() > 0 {
		ln.mu.Unlock()
		return
	}
	if !d.over {
		d.over = true
		close(d.finished)
	}
	waiters := d.waiters
	d.waiters = nil
	ln.mu.Unlock()
	for _, then := range waiters {
		then()
	}
}

func (ln *Listener) abortAll(cause error) {
	ln.mu.Lock()
	requests := ln.requestsLocked()
	ln.mu.Unlock()
	for _, r := range requests {
		r.conn.abortWith(cause)
	}
}
