//go:build poll_opt

package loop

func (p *poller) poll() error { return p.net.Polling() }
