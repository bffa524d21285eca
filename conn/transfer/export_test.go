package transfer

import (
	"errors"
	"time"
)

// BreakLink ends a link's connection as a failure would.
func (c *Client) BreakLink(i int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	k := c.links[i].current
	if k != nil {
		k.abort(errors.New("broken by the test"))
	}
}

// EndProbation lets every link work again, however late it has been.
func (c *Client) EndProbation() {
	c.locked(func() {
		for _, l := range c.links {
			l.probationEnds = time.Time{}
			if l.current != nil {
				l.current.quota.landedAt = time.Time{}
			}
		}
	})
}

// AddOutage counts a time without a link against every batch.
func (c *Client) AddOutage(d time.Duration) {
	c.locked(func() {
		for t := range c.transfers {
			t.blocked += d
		}
	})
}

// Considered counts the batches that the next event would have the links look at.
func (c *Client) Considered() (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for k := range c.liveConnections {
		n += k.queues.fresh.Len() + k.queues.resumed.Len()
	}
	return n
}

// Grants counts the regions that connections have open.
func (s *Server) Grants() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.grants
}

// ForgetIdleClients does to every client without a link what too many others would.
// It reports whether there was one.
func (s *Server) ForgetIdleClients() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.idle.Purge()
	return s.idle.Len() > 0
}
