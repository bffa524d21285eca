package datagram

import (
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/internal/retry"
)

// delays spaces out the attempts to get back a device or a group.
type delays struct {
	schedule backoff.BackOff
	// since is when the last attempt succeeded, if it did.
	since time.Time
}

// next reports false when the attempts are used up.
func (d *delays) next(e *Endpoint) (delay time.Duration, ok bool) {
	l := e.home.loop
	if !d.since.IsZero() && l.Now().Sub(d.since) >= healthyAfter {
		d.schedule = nil
	}
	d.since = time.Time{}
	// The schedule may be the application's.
	defer e.survivePanic()
	switch {
	case d.schedule != nil:
	case e.cfg.Backoff != nil:
		d.schedule = e.cfg.Backoff()
	default:
		d.schedule = retry.Redial(l.Random())
	}
	delay = d.schedule.NextBackOff()
	return delay, delay != backoff.Stop
}
