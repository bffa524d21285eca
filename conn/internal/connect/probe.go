package connect

import (
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/connect/destination"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/address"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// The dials to a place that is down share their attempts, and each keeps its own
// schedule. One that is due takes another's recent failure as its own, or waits for
// an attempt that is under way, or else probes. A success wakes them all.
const (
	// freshFailure is the age up to which a failure is always recent.
	freshFailure = 100 * time.Millisecond
	// probeWait is the age up to which a probe is waited for.
	probeWait = 500 * time.Millisecond
)

// dialTarget is where a dial goes.
type dialTarget struct {
	name     string
	source   address.Source
	resolver *net.Resolver
}

func (d *Dialer) dialTarget() dialTarget { return dialTarget{d.Name, d.source, d.cfg.Resolver} }

// destinationKey adds the settings that decide how an attempt ends.
type destinationKey struct {
	dialTarget
	handshakeTimeout time.Duration
	options          verbs.IDOptions
	raw, reconnect   bool
}

func (d *Dialer) destinationKey() destinationKey {
	return destinationKey{d.dialTarget(), d.cfg.HandshakeTimeout, d.cfg.Options, d.cfg.Raw != nil, d.cfg.Reconnect}
}

// sharedDestination is what the dials to one place share.
type sharedDestination struct {
	destination.Destination[*Dialer]
	dials int
	// probe is the dial whose attempt is under way, since probing.
	probe   *Dialer
	probing time.Time
	// failures counts them, and the other two describe the last.
	failures int
	failedAt time.Time
	failure  Progress
}

// sharing is a dial's own part of that.
type sharing struct {
	destination *sharedDestination
	// due is when its next attempt is, and tolerance how much older a failure may be
	// to count as that attempt. seen is the last failure that it knows of.
	due       time.Time
	tolerance time.Duration
	seen      int
	// awaitsProbe means that it is past due.
	awaitsProbe bool
}

// joinDestination reports whether the dial may try at once.
func (d *Dialer) joinDestination() bool {
	all, key := d.network.destinations, d.destinationKey()
	if all[key] == nil {
		all[key] = &sharedDestination{}
	}
	dest := all[key]
	dest.dials++
	d.destination = dest
	if d.cfg.NoRetry || !dest.Down() {
		return true
	}
	// A failure from before the dial began is never its own.
	d.seen, d.due, d.tolerance = dest.failures, dest.failedAt.Add(freshFailure), freshFailure
	dest.Failed(d)
	d.learnOfFailure(0)
	now := d.network.loop.Now()
	if d.due.Before(now) {
		d.due = now
		return d.takeProbe()
	}
	return false
}

func (d *Dialer) leaveDestination() {
	dest := d.destination
	dest.Leave(d)
	d.endProbe()
	dest.dials--
	if dest.dials == 0 {
		delete(d.network.destinations, d.destinationKey())
	}
}

// takeProbe reports false if another dial's attempt is worth waiting for.
func (d *Dialer) takeProbe() bool {
	dest, now := d.destination, d.network.loop.Now()
	if dest.probe != nil && now.Sub(dest.probing) < probeWait {
		return false
	}
	dest.probe, dest.probing = d, now
	return true
}

func (d *Dialer) endProbe() {
	dest := d.destination
	if dest.probe == d {
		dest.probe = nil
		d.wakeOverdue()
	}
}

func (d *Dialer) wakeOverdue() {
	loop.Each(d.network.loop, d.destination.All(), func(other *Dialer) {
		if other.awaitsProbe && other.waiting() {
			other.timer.Reset(0)
		}
	})
}

// planNext sets the next attempt by the dial's own schedule, if that goes on.
func (d *Dialer) planNext(from time.Time) bool {
	delay, err := d.redial.Next()
	d.due, d.tolerance, d.seen = from.Add(delay), max(freshFailure, delay/2), d.destination.failures
	return err == nil
}

func (d *Dialer) delayOver() {
	dest, now := d.destination, d.network.loop.Now()
	d.awaitsProbe = false
	switch {
	case !d.waiting():
	case !dest.Down():
		d.owner.Fire(fsm.Dial, nil)
	case dest.failures != d.seen && d.due.Sub(dest.failedAt) <= d.tolerance:
		d.learnOfFailure(1)
		if dest.failedAt.After(d.due) {
			d.due = dest.failedAt
		}
		if !d.planNext(d.due) {
			d.owner.Fire(fsm.Fail, dest.failure.Cause)
			return
		}
		dest.Failed(d)
		d.timer.Reset(d.due.Sub(now))
	case d.takeProbe():
		d.owner.Fire(fsm.Dial, nil)
	default:
		dest.Failed(d)
		d.awaitsProbe = true
		d.timer.Reset(dest.probing.Add(probeWait).Sub(now))
	}
}

// shareFailure tells the other dials of a failure that they would meet too.
func (d *Dialer) shareFailure() {
	dest := d.destination
	dest.Failed(d)
	dest.failures, dest.failedAt, dest.failure = dest.failures+1, d.network.loop.Now(), d.progress
	d.endProbe()
}

func (d *Dialer) learnOfFailure(attempts int) {
	p := d.destination.failure
	p.Attempts = d.progress.Attempts + attempts
	d.setProgress(p)
}

// shareSuccess sends off the dials that waited for a destination that answers.
func (d *Dialer) shareSuccess() {
	d.destination.probe = nil
	loop.Each(d.network.loop, d.destination.Reached(d), func(waiter *Dialer) {
		if waiter.waiting() {
			waiter.timer.Reset(0)
		}
	})
}
