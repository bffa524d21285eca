package conn

// Drain implements engine.Drainer.
func (m member) Drain() { _ = m.Close() }

// Drain implements engine.Drainer.
func (m listenerMember) Drain() { _ = m.ln.Close() }

// LastDialError tells why the latest attempt to connect failed, while the
// connection is dialling. It is nil if none has failed since it was last open.
func (c *Conn) LastDialError() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.dialer == nil || c.refusal == nil || c.dialer.progress.Attempts == 0 {
		return nil
	}
	return c.dialer.progress.Cause
}
