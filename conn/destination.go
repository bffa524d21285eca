package conn

import (
	"net"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn/internal/redial"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
)

// follow, as a dialer's delay, means waiting for another's probe.
const follow time.Duration = -2

type destinationKey struct {
	target   address.Target
	source   address.Source
	resolver *net.Resolver
	raw      bool
}

// destination is what the dials to one place share.
type destination struct {
	redial.Destination[*dialer]
	dials int
	// due is when the next probe starts, and failure what the last one found.
	due     time.Time
	failure DialError
}

func (d *dialer) destinationKey() destinationKey {
	return destinationKey{d.target, d.source, d.conn.cfg.Resolver, d.conn.cfg.Raw != nil}
}

func (d *dialer) joinDestination() {
	all, key := d.conn.home.destinations, d.destinationKey()
	if all[key] == nil {
		all[key] = &destination{}
	}
	d.destination = all[key]
	d.destination.dials++
}

func (d *dialer) leaveDestination() {
	dest := d.destination
	if heir, ok := dest.Leave(d); ok && heir.conn.current.In(fsm.Backoff) {
		heir.conn.timer.Reset(dest.due.Sub(d.conn.home.loop.Now()))
	}
	if dest.dials--; dest.dials == 0 {
		delete(d.conn.home.destinations, d.destinationKey())
	}
}

// shareFailure makes d the probe, next due after delay, or else a follower. A
// probe's failure counts as an attempt of each follower.
func (d *dialer) shareFailure(delay time.Duration) {
	dest := d.destination
	if !dest.Failed(d) {
		d.delay = follow
		return
	}
	dest.due, dest.failure = d.conn.home.loop.Now().Add(delay), d.progress
	for _, follower := range dest.Followers() {
		follower.learnOfFailure(1)
		if follower.nextDelay() == backoff.Stop {
			follower.conn.fail(dest.failure.Cause)
		}
	}
}

func (d *dialer) learnOfFailure(attempts int) {
	failure := d.destination.failure
	d.report(failure.State, failure.Device, failure.Cause)
	d.conn.mu.Lock()
	defer d.conn.mu.Unlock()
	d.progress.Attempts += attempts
}

// awaitProbe waits to be woken or to inherit the probe. Its deadline, which only
// looks again, is past the time by which the probe must have had an answer.
func (d *dialer) awaitProbe() {
	c := d.conn
	c.timer.Reset(max(0, d.destination.due.Sub(c.home.loop.Now())) + 3*c.cfg.HandshakeTimeout)
}

// shareSuccess sends off the dials that waited for a destination that answers.
func (d *dialer) shareSuccess() {
	for _, waiter := range d.destination.Reached(d) {
		if waiter.conn.current.In(fsm.Backoff) {
			waiter.conn.timer.Reset(0)
		}
	}
}
