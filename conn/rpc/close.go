package rpc

import (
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
	c.host.Loop().Post(c.redialTimer.Stop)
	if c.dialling != nil {
		_ = c.dialling.Close()
	}
	c.announceLocked()
	for cc := range c.conns {
		cc.markRetiredLocked()
	}
	c.sweepLocked(c.unfinished, func(step func()) {
		c.emptyQueuesLocked(cause, step)
		for cc := range c.conns {
			for flow := range cc.mux.Calls() {
				flow.Owner.(*call).abandonLocked(cause)
				step()
			}
			_ = cc.conn.Close()
		}
	})
	go func() {
		c.pending.Wait()
		close(c.done)
		c.host.Loop().Post(c.member.leave)
	}()
}

func (c *Client) sweepLocked(n int, work func(step func())) { sweepLocked(&c.mu, &c.pending, n, work) }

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
