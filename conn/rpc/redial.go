package rpc

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/connect"
)

// minHurry spaces out the attempts that calls bring forward, and is the longest that an
// attempt may have taken for a call to wait for the next.
const minHurry = time.Second

// connect makes one attempt at a connection, whose failure is then an event that waiting calls
// can be told of. If it cannot, the client ends.
func (c *Client) connect() error {
	c.mu.Lock()
	err := c.ended
	if err == nil {
		c.resting, c.attempted = false, time.Now()
		c.dialling, err = conn.Start(context.Background(), c.reactor, c.addr, c.newClientConn().config())
	}
	if err == nil {
		started := c.dialling
		c.pending.Go(func() { <-started.Done() })
	}
	c.mu.Unlock()
	if err != nil {
		c.end(err)
	}
	return err
}

// dialFailed waits for a name, an address or a device to appear, as a dial with Reconnect does.
func (c *Client) dialFailed(_ *conn.Conn, err *conn.DialError) {
	c.mu.Lock()
	ended := c.ended != nil
	c.dialling, c.dialError, c.slowToFail = nil, err, time.Since(c.attempted) > minHurry
	// A call is not failed for an attempt that began before it.
	c.hurrying = c.hurrying && c.hurried.After(c.attempted)
	c.announceLocked()
	c.mu.Unlock()
	rejected, isRejection := errors.AsType[*conn.RejectedError](err)
	switch {
	case ended:
	case err.Stop != nil, isRejection && rejected.Final, connect.OnFailure(err, conn.ErrProtocol, conn.ErrInvalid) == connect.GiveUp:
		c.end(err)
	default:
		c.redial(err)
	}
}

// redial is for the loop. It always waits, so that no server can make us spin.
func (c *Client) redial(why error) {
	goingAway := errors.Is(why, errGoingAway)
	if goingAway {
		c.delays.Reset()
	}
	delay, err := c.delays.Next()
	if errors.Is(err, conn.ErrPanic) {
		why = err
	}
	// Calls that the server is finishing must not be failed, so one dial is left.
	if err != nil && !goingAway {
		c.end(why)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.hurrying {
		delay = 0
	}
	if c.ended == nil {
		c.resting = true
		c.redialTimer.Reset(delay)
	}
}

// hurry brings the next attempt forward for a call that would otherwise fail because of an
// old one. The application's own Backoff is left as it is.
func (c *Client) hurry() {
	c.mu.Lock()
	defer c.mu.Unlock()
	down := c.ready == nil && (c.resting || c.dialError != nil)
	tooSoon := !c.hurried.IsZero() && (c.slowToFail || time.Since(c.hurried) < minHurry)
	if !down || tooSoon || c.cfg.Conn.Backoff != nil {
		return
	}
	c.hurrying, c.hurried = true, time.Now()
	c.announceLocked()
	c.host.Loop().Post(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.resting && c.ended == nil {
			c.redialTimer.Reset(0)
		}
	})
}

func (c *Client) notReadyLocked() error {
	return fmt.Errorf("%w: %s", ErrNotReady, c.whyNotReadyLocked().Error())
}

// whyNotReadyLocked wraps the last attempt's error. Calls get only its text, because it may
// match errors that mean other things for them.
func (c *Client) whyNotReadyLocked() error {
	switch {
	case c.lost == nil && c.dialError == nil:
		return errors.New(c.addr + " has not answered yet")
	case c.lost == nil:
		return fmt.Errorf("connecting to %s; the last attempt failed: %w", c.addr, c.dialError)
	case c.dialError == nil:
		return fmt.Errorf("reconnecting to %s after: %s", c.addr, c.lost.Error())
	}
	return fmt.Errorf("reconnecting to %s after: %s; the last attempt failed: %w", c.addr, c.lost.Error(), c.dialError)
}
