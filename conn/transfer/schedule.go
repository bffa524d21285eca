package transfer

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

const (
	// turnSize is how much of a batch starts before the next has its turn. Shorter
	// batches thus start in order, and a long one cannot shut them out.
	turnSize   = 8 << 20
	tickPeriod = 100 * time.Millisecond
)

// onLoop handles an event of a connection, and starts whatever that allows.
func (c *Client) onLoop(handle func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	unfinished := len(c.transfers)
	handle()
	if c.dispatch(); len(c.transfers) < unfinished {
		c.reactor.Yield()
	}
}

func (c *Client) enqueue(t *Transfer) {
	t.queued, c.ready = true, append(c.ready, t)
}

// dispatch gives slices to the least loaded connection until all are full.
func (c *Client) dispatch() {
	var idle uint64
	for len(c.fences) == 0 && len(c.ready) > 0 {
		var best *connection
		for k := range c.liveConnections {
			if idle&(1<<k.index) == 0 && !k.quota.full() && (best == nil || k.quota.before(&best.quota)) {
				best = k
			}
		}
		if best == nil {
			break
		}
		if t := c.nextFor(best); t != nil {
			best.start(t)
		} else {
			idle |= 1 << best.index
		}
	}
	c.notices.send(c)
	c.closeFinished()
}

// nextFor returns the transfer whose turn it is, of those that a connection can serve.
func (c *Client) nextFor(k *connection) *Transfer {
	for len(c.ready) > 0 && (!c.ready[0].hasWork() || c.ready[0].turn >= turnSize) {
		t := c.ready[0]
		t.turn, t.queued, c.ready[0], c.ready = 0, false, nil, c.ready[1:]
		if t.hasWork() {
			c.enqueue(t)
		}
	}
	for _, t := range c.ready {
		if t.hasWork() && k.serves(t) {
			return t
		}
	}
	return nil
}

func (t *Transfer) hasWork() bool { return t.err == nil && len(t.plan) > 0 }

func (k *connection) serves(t *Transfer) bool {
	way := k.routes[t.remote.handle]
	return way != nil && way.rights&t.right() != 0 && k.takes(t)
}

func (c *Client) keepTicking() {
	if c.ticker == nil && c.closed == nil {
		c.ticker = time.AfterFunc(tickPeriod, c.tick)
	}
}

// tick enforces the time limits. They add up ticks, not the clock, so that a process
// which was stopped blames no link for it.
func (c *Client) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ticker = nil
	for _, r := range c.remotes {
		if r.serial != 0 {
			continue
		}
		if c.keepTicking(); c.firstLive() != nil {
			continue
		}
		if r.blocked += tickPeriod; r.blocked >= c.cfg.OutageTimeout {
			r.end(c.outage(r))
		}
	}
	for t := range c.transfers {
		c.keepTicking()
		t.tick()
	}
	c.dispatch()
}

var errLingering = errors.New("ended to take back the memory of a batch that had failed or been cancelled")

func (t *Transfer) tick() {
	c := t.remote.client
	if t.inFlight == 0 && !t.hasLink() {
		if t.blocked += tickPeriod; t.blocked >= c.cfg.OutageTimeout {
			t.giveUp(c.outage(t.remote))
		}
		return
	}
	if t.err == nil {
		return
	}
	if t.failedFor += tickPeriod; t.failedFor < grace {
		return
	}
	if t.inFlight == 0 {
		// It waits for the answer to its notice.
		t.giveUp(t.err)
	}
	for _, l := range c.links {
		if k := l.current; k != nil && k.carries(t) {
			k.abort(errLingering)
		}
	}
}

// hasLink reports whether a transfer that waits is only waiting for its turn, or for
// the server.
func (t *Transfer) hasLink() bool {
	c := t.remote.client
	if t.notice != nil && t.notice.queued {
		return c.firstLive() != nil
	}
	for k := range c.liveConnections {
		if way := k.routes[t.remote.handle]; way != nil && (!way.answered || k.serves(t)) {
			return len(c.fences) == 0
		}
	}
	return false
}

// outage explains why no link reaches a region.
func (c *Client) outage(r *Remote) error {
	cause := c.linkErrors()
	if k := c.firstLive(); k != nil && len(c.fences) > 0 {
		cause = errors.New("the server has not confirmed the end of a dead connection")
	} else if k != nil && k.routes[r.handle] != nil {
		cause = fmt.Errorf("%s: %w", k.addr, cmp.Or(k.routes[r.handle].err, ErrDenied))
	}
	if cause == nil {
		return fmt.Errorf("%w for %v", ErrNoLink, c.cfg.OutageTimeout)
	}
	return fmt.Errorf("%w for %v: %w", ErrNoLink, c.cfg.OutageTimeout, cause)
}
