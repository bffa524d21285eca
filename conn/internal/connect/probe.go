package connect

import (
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect/destination"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

type destinationKey struct {
	target   address.Target
	source   address.Source
	resolver *net.Resolver
	raw      bool
}

// sharedDestination is what the dials to one place share.
type sharedDestination struct {
	destination.Destination[*Dialer]
	dials int
	// due is when the next probe starts, and failure what the last one found.
	due     time.Time
	failure Progress
}

func (d *Dialer) destinationKey() destinationKey {
	return destinationKey{d.target, d.source, d.cfg.Resolver, d.cfg.Raw != nil}
}

func (d *Dialer) joinDestination() {
	all, key := d.network.destinations, d.destinationKey()
	if all[key] == nil {
		all[key] = &sharedDestination{}
	}
	d.destination = all[key]
	d.destination.dials++
}

func (d *Dialer) leaveDestination() {
	dest := d.destination
	if next, ok := dest.Leave(d); ok && next.waiting() {
		next.timer.Reset(dest.due.Sub(d.network.loop.Now()))
	}
	if dest.dials--; dest.dials == 0 {
		delete(d.network.destinations, d.destinationKey())
	}
}

// shareFailure makes d the probe, next due after its delay, or else a follower. A
// probe's failure counts as an attempt of each follower.
func (d *Dialer) shareFailure() {
	dest := d.destination
	if d.follows = !dest.Failed(d); d.follows {
		return
	}
	dest.due, dest.failure = d.network.loop.Now().Add(d.delay), d.progress
	loop.Each(d.network.loop, dest.Followers(), func(follower *Dialer) {
		if !follower.waiting() {
			return
		}
		follower.learnOfFailure(1)
		if _, err := follower.redial.Next(); err != nil {
			follower.owner.Fire(fsm.Fail, dest.failure.Cause)
		}
	})
}

func (d *Dialer) learnOfFailure(attempts int) {
	p := d.destination.failure
	p.Attempts = d.progress.Attempts + attempts
	d.setProgress(p)
}

// awaitProbe waits to be woken or to take over the probe. Its deadline, which only
// looks again, is past the time by which the probe must have had an answer.
func (d *Dialer) awaitProbe() {
	d.timer.Reset(max(0, d.destination.due.Sub(d.network.loop.Now())) + 3*d.cfg.HandshakeTimeout)
}

// shareSuccess sends off the dials that waited for a destination that answers.
func (d *Dialer) shareSuccess() {
	loop.Each(d.network.loop, d.destination.Reached(d), func(waiter *Dialer) {
		if waiter.waiting() {
			waiter.timer.Reset(0)
		}
	})
}
