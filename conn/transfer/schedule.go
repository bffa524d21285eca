package transfer

import "time"

// turnSize is how much of a batch starts before the next has its turn. Shorter
// batches thus start in order, and a long one cannot shut them out.
const turnSize = 8 << 20

// locked changes the client's state, and starts whatever that allows. It reports whether
// a waiting goroutine was woken.
func (c *Client) locked(change func()) (woke bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.woke = false
	change()
	c.sendOpens()
	c.sendListings()
	c.dispatch()
	c.notices.send(c)
	c.closeFinished()
	c.keepTicking()
	return c.woke
}

// onLoop is locked for an event of the reactor.
func (c *Client) onLoop(handle func()) {
	if c.locked(handle) {
		c.reactor.Yield()
	}
}

// dispatch gives slices to the least loaded connection until all are full.
func (c *Client) dispatch() {
	var passed uint64
	for len(c.fences) == 0 && c.ready.Len() > 0 {
		var best *connection
		for k := range c.liveConnections {
			if passed&(1<<k.index) == 0 && !k.quota.full() && (best == nil || k.quota.before(&best.quota)) {
				best = k
			}
		}
		if best == nil {
			return
		}
		t := best.next()
		if t == nil {
			passed |= 1 << best.index
		} else {
			best.start(t)
		}
	}
}

// next returns the transfer whose turn it is, of those that the connection should serve.
func (k *connection) next() *Transfer {
	for t := k.first(); t != nil; t = k.first() {
		switch k.prepare(t) {
		case unserved:
			t.positions[k.index].leave()
		case unanswered:
			k.moveTo(&k.routes[t.binding.handle].waiting, t)
		case cold:
			k.moveTo(&k.queues.cold, t)
		case overloaded:
			return nil
		case ready:
			if k.wouldDelay(t, time.Now()) {
				return nil
			}
			return t
		}
	}
	return nil
}

// take removes a transfer's next slice, and ends its turn if that is over.
func (t *Transfer) take(s *slice, limit int) {
	c := t.remote.client
	s.ranges, s.size = t.plan.take(limit)
	t.inFlight++
	t.turn += s.cost()
	if len(t.plan) == 0 {
		c.dequeue(t)
	} else if t.turn >= turnSize {
		t.turn = 0
		c.enqueue(t)
	}
}

// preferred returns the best connection for messages that any would do for, or nil.
func (c *Client) preferred() (best *connection) {
	now := time.Now()
	for k := range c.liveConnections {
		if !k.leaving && !k.suspect(now) {
			return k
		}
		if best == nil || best.leaving {
			best = k
		}
	}
	return best
}
