//go:build !poll_opt

package loop

const eventsHoldDescriptors = true

func (p *poller) poll() error { return p.net.Polling(p.dispatch) }
