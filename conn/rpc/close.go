package rpc

import (
	"runtime"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Close fails the unfinished calls with conn.ErrClosed, which cancels them on the
// server, and closes the connection. It does not wait.
func (c *Client) Close() error {
	c.end(conn.ErrClosed)
	return nil
}

// Done is closed when the client has ended and its connections are gone.
func (c *Client) Done() <-chan struct{} { return c.done }

func (c *Client) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended != nil {
		return
	}
	c.ended, c.ready = cause, nil
	c.unwatch()
	c.stopRedial()
	c.announceLocked()
	for l := range c.links {
		l.markRetiredLocked()
	}
	c.sweepLocked(c.unfinished, func(step func()) {
		for ; c.queue.Len() > 0; step() {
			c.queue.Front().Value.(*call).abandonLocked(cause)
		}
		for l := range c.links {
			for _, k := range l.calls {
				k.abandonLocked(cause)
				step()
			}
			_ = l.out.conn.Close()
		}
	})
	go func() {
		c.conns.Wait()
		// The callbacks of the calls above come first.
		c.host.post(func() { close(c.done) })
		c.host.Loop().Post(c.member.leave)
	}()
}

// sweepLocked runs work, which fails up to n calls and calls step after each. More
// than a few are left to a goroutine, in which step releases the lock at intervals.
func (c *Client) sweepLocked(n int, work func(step func())) {
	if n <= stepSize {
		work(func() {})
		return
	}
	c.conns.Go(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		steps := 0
		work(func() {
			if steps++; steps%stepSize == 0 {
				c.mu.Unlock()
				runtime.Gosched()
				c.mu.Lock()
			}
		})
	})
}

// failQueueLocked fails the queued calls that do not wait for the next link.
func (c *Client) failQueueLocked() {
	cause := c.notReadyLocked()
	c.sweepLocked(c.queue.Len(), func(step func()) {
		for k := range c.failFast {
			if c.ready != nil {
				return
			}
			k.abandonLocked(cause)
			step()
		}
		for ; c.draining && c.ready == nil && c.queue.Len() > 0; step() {
			c.queue.Front().Value.(*call).abandonLocked(reactor.ErrClosed)
		}
	})
}

// drain takes no new calls, and ends the client when the others have finished.
func (c *Client) drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended != nil {
		return
	}
	c.draining = true
	c.announceLocked()
	c.endIfDrainedLocked()
	if c.ready == nil {
		c.failQueueLocked()
	}
}

func (c *Client) endIfDrainedLocked() {
	if c.draining && c.unfinished == 0 {
		c.host.Loop().Post(func() { c.end(reactor.ErrClosed) })
	}
}
