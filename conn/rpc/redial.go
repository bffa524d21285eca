package rpc

import (
	"context"
	"errors"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/retry"
)

// connect starts a link. If it cannot, the client ends.
func (c *Client) connect() error {
	c.mu.Lock()
	err := c.ended
	if err == nil {
		l := c.newLink()
		var started *conn.Conn
		if started, err = conn.Start(context.Background(), c.reactor, c.addr, l.config(true)); err == nil {
			l.adoptLocked(started)
		}
	}
	c.mu.Unlock()
	if err != nil {
		c.end(err)
	}
	return err
}

// redial is for the loop. It always waits, so that no server can make us spin.
func (c *Client) redial(why error, afresh bool) {
	if c.delays == nil {
		if c.delays, afresh = retry.Redial(c.host.Loop().Random()), true; c.cfg.Conn.Backoff != nil {
			c.delays = c.cfg.Conn.Backoff()
		}
	}
	if afresh {
		c.delays.Reset()
	}
	delay := c.delays.NextBackOff()
	if delay == backoff.Stop {
		// Calls that the server is finishing must not be failed, so one dial is left.
		if delay = 0; !errors.Is(why, errGoingAway) {
			c.end(why)
			return
		}
	}
	timer := c.host.Loop().NewTimer(func() { _ = c.connect() })
	timer.Reset(delay)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopRedial = func() { c.host.Loop().Post(timer.Stop) }
}
