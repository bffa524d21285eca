package transfer

import (
	"errors"
	"time"
)

// This file keeps a bad link from slowing down what the good ones could do without it.

const (
	// A link that was ended for being late is on probation, for a time that grows each
	// time until it has behaved for maxProbation.
	minProbation    = time.Second
	maxProbation    = 64 * time.Second
	probationGrowth = 4
	// A link that is too slow to help is measured again after this many times the delay
	// that doing so causes.
	remeasureFactor = 50
	// negligibleDelay is lost in the noise of measuring.
	negligibleDelay = 2 * time.Millisecond
)

var errLate = errors.New("ended because its slices were late while another link was idle")

// suspect reports whether the link is to be used only where no other can be.
func (k *connection) suspect(now time.Time) bool {
	return k.abandoned > 0 || now.Before(k.probationEnds)
}

// wouldDelay reports whether the other links would finish sooner without this one's help.
func (k *connection) wouldDelay(t *Transfer, now time.Time) bool {
	for other := range k.client.liveConnections {
		if other == k || other.suspect(now) || !other.mayServe(t) {
			continue
		}
		if k.suspect(now) {
			return true
		}
		if other.quota.rate() == 0 || k.quota.rate() == 0 || k.quota.rate() > other.quota.rate()/2 {
			continue
		}
		mine := k.quota.timeFor(int64(k.quota.used) + min(int64(k.quota.sliceSize()), t.total))
		fresh := now.Sub(k.quota.landedAt) < min(remeasureFactor*mine, maxProbation)
		if fresh && mine > 2*other.quota.timeFor(k.client.unmoved)+negligibleDelay {
			return true
		}
	}
	return false
}

// checkLate moves the slices of a connection that an idle one would long have finished.
// The idle one must first get an answer, or it may be the server that is slow.
func (k *connection) checkLate() {
	var oldest *slice
	for _, s := range k.slices {
		s.age += tickPeriod
		if !s.abandoned && !s.transfer.rescued && (s.awaitsAck || !s.loading) && (oldest == nil || s.age > oldest.age) {
			oldest = s
		}
	}
	idle := k.idleRival(oldest)
	switch {
	case idle == nil:
		k.lateSince = 0
	case k.lateSince != 0 && idle.ponged > k.lateSince:
		k.rescue()
	default:
		if k.lateSince == 0 {
			k.lateSince = k.client.serial
		}
		idle.ping()
	}
}

// idleRival returns a connection for which the slice is late, or nil.
func (k *connection) idleRival(s *slice) *connection {
	// An abort would count as a failure of a drain.
	if s == nil || k.leaving || k.client.draining {
		return nil
	}
	now := time.Now()
	for other := range k.client.liveConnections {
		if len(other.slices) > 0 || other.suspect(now) || !other.mayServe(s.transfer) {
			continue
		}
		if s.age > 2*queueDelay+3*other.quota.roundTrip()+other.quota.timeFor(int64(k.quota.used+k.loading)) {
			return other
		}
	}
	return nil
}

func (k *connection) ping() {
	if k.pinged == k.ponged {
		k.pinged = k.client.nextSerial()
		k.send(message{kind: kindSync, id: k.pinged})
	}
}

// rescue takes back the connection's slices. If any has memory at stake, at either end,
// only the end of the connection makes that safe.
func (k *connection) rescue() {
	k.lateSince = 0
	for _, s := range k.slices {
		if !s.onlyAsks() {
			k.client.telemetry.logger().Warn("transfer link is late, so its work moves to another", "remote", k.addr)
			k.putOnProbation()
			k.abort(errLate)
			return
		}
	}
	for _, s := range k.slices {
		if !s.abandoned {
			k.abandon(s)
		}
	}
}

// onlyAsks reports whether a slice can be given up by ignoring its answer.
func (s *slice) onlyAsks() bool { return s.loading || (s.copied && !s.transfer.write) }

func (k *connection) abandon(s *slice) {
	t := s.transfer
	s.abandoned, t.rescued = true, true
	k.abandoned++
	t.inFlight--
	t.retry(s)
	t.advance()
}

func (l *link) putOnProbation() {
	now := time.Now()
	if now.Sub(l.probationEnds) > maxProbation {
		l.probation = 0
	}
	l.probation = min(max(minProbation, probationGrowth*l.probation), maxProbation)
	l.probationEnds = now.Add(l.probation)
}
