package transfer

import "errors"

// BreakLink ends a link's connection as a failure would.
func (c *Client) BreakLink(i int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if k := c.links[i].current; k != nil {
		k.abort(errors.New("broken by the test"))
	}
}

// ForgetIdleClients does to every client without a link what too many others would.
// It reports whether there was one.
func (s *Server) ForgetIdleClients() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.idle.Purge()
	return s.idle.Len() > 0
}
