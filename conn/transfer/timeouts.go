package transfer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

const tickPeriod = 25 * time.Millisecond

func (c *Client) keepTicking() {
	if c.ticker == nil && c.closed == nil && len(c.transfers)+c.awaited+len(c.listings) > 0 {
		c.ticker = time.AfterFunc(tickPeriod, func() {
			c.telemetry.engine.Loop().Post(func() { c.onLoop(c.tick) })
		})
	}
}

// tick enforces the time limits. They add up ticks of the loop, not the clock, so that a
// process which was stopped blames no link for it.
func (c *Client) tick() {
	c.ticker = nil
	if c.preferred() == nil {
		c.tickWithoutLink()
	}
	for t := range c.transfers {
		t.tick()
	}
	c.progressed = false
	for k := range c.liveConnections {
		k.checkLate()
	}
}

func (c *Client) tickWithoutLink() {
	outage := c.outage(nil)
	for b := range c.opening {
		b.blocked += tickPeriod
		if b.blocked >= c.cfg.OutageTimeout && b.remote.call != nil {
			b.end(outage)
		}
	}
	for _, l := range slices.Clone(c.listings) {
		l.blocked += tickPeriod
		if l.blocked >= c.cfg.OutageTimeout {
			c.endListing(l, outage)
		}
	}
}

var errLingering = errors.New("ended to take back the memory of a batch that had failed or been cancelled")

func (t *Transfer) tick() {
	c := t.remote.client
	if t.inFlight == 0 && !t.hasLink() {
		t.blocked += tickPeriod
		if t.blocked >= c.cfg.OutageTimeout {
			t.giveUp(c.outage(t.binding))
		}
		return
	}
	// A batch that waits for its turn has recovered with the others.
	if c.progressed {
		t.blocked = 0
	}
	if t.err == nil {
		return
	}
	t.failedFor += tickPeriod
	if t.failedFor < grace {
		return
	}
	if t.inFlight == 0 {
		// It waits for the answer to its notice.
		t.giveUp(t.err)
	}
	for _, l := range c.links {
		if l.current != nil && l.current.carries(t) {
			l.current.abort(errLingering)
		}
	}
}

// hasLink reports whether a transfer that waits is only waiting for its turn, or for
// the server.
func (t *Transfer) hasLink() bool {
	c := t.remote.client
	for k := range c.liveConnections {
		if t.notice != nil && t.notice.queued {
			return true
		}
		if k.mayServe(t) {
			return len(c.fences) == 0
		}
	}
	return false
}

// outage explains why no link works, or none reaches a binding.
func (c *Client) outage(b *binding) error {
	cause, k := c.linkErrors(), c.preferred()
	switch {
	case k == nil:
	case len(c.fences) > 0:
		cause = errors.New("the server has not confirmed the end of a dead connection")
	case k.routes[b.handle] != nil:
		cause = fmt.Errorf("%s: %w", k.addr, cmp.Or(k.routes[b.handle].err, ErrDenied))
	}
	if cause == nil {
		return fmt.Errorf("%w for %v", ErrNoLink, c.cfg.OutageTimeout)
	}
	return fmt.Errorf("%w for %v: %w", ErrNoLink, c.cfg.OutageTimeout, cause)
}
