//go:build poll_opt

package loop

// With this tag, epoll events hold pointers of gnet's.
const eventsHoldDescriptors = false

func (p *poller) poll() error { return p.net.Polling() }
