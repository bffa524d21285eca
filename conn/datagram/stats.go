package datagram

import (
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// dropCheckPeriod is how stale the provider's count of drops can be.
const dropCheckPeriod = time.Second

// Stats counts an endpoint's datagrams since it was opened.
type Stats struct {
	// Sent datagrams have left the device, which does not mean that they arrived.
	Sent, Received uint64
	// SendDrops were taken by Send and never left: the peer could not be reached,
	// or the device was lost, or the endpoint closed.
	SendDrops uint64
	// ReceiveDrops arrived and were not delivered. Those that found no receive are
	// counted by the embedded provider, up to a second late, and by no other.
	ReceiveDrops uint64
	// Backlog is the number of datagrams that wait for the device now, and Handles
	// the number of address handles that exist.
	Backlog, Handles int
}

type counts struct {
	sent, received, sendDrops, receiveDrops atomic.Uint64
	handles                                 atomic.Int64
}

// Stats returns the endpoint's counts.
func (e *Endpoint) Stats() Stats {
	var s Stats
	e.addStats(&s)
	rdmaSide := e.rdmaSide.Load()
	if rdmaSide != nil {
		rdmaSide.addStats(&s)
	}
	return s
}

func (e *Endpoint) addStats(s *Stats) {
	e.mu.Lock()
	defer e.mu.Unlock()
	c := &e.counts
	s.Sent, s.Received = s.Sent+c.sent.Load(), s.Received+c.received.Load()
	s.SendDrops, s.ReceiveDrops = s.SendDrops+c.sendDrops.Load(), s.ReceiveDrops+c.receiveDrops.Load()
	s.Backlog, s.Handles = s.Backlog+e.backlog.size, s.Handles+int(c.handles.Load())
}

func (e *Endpoint) countDrops(direction *atomic.Uint64, n uint64) {
	direction.Add(n)
	e.host.Metrics().DatagramDrops += int64(n)
}

// watchDrops follows the provider's count, which can cost system calls to read.
func (l *link) watchDrops() (stop func()) {
	counter, ok := l.qp.QP.(verbs.DropCounter)
	if !ok {
		return func() {}
	}
	var (
		e     = l.endpoint
		seen  uint64
		timer verbs.Timer
	)
	check := func() {
		now := max(seen, counter.Drops())
		e.countDrops(&e.counts.receiveDrops, now-seen)
		seen = now
	}
	timer = e.host.loop.NewTimer(func() {
		check()
		timer.Reset(dropCheckPeriod)
	})
	timer.Reset(dropCheckPeriod)
	return func() {
		timer.Stop()
		check()
	}
}
