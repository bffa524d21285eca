package rpc

import (
	"context"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// Direct calls, which come one at a time, wake no other thread: the goroutine that
// waits for one sends and reads in the sleeping loop's place, as a loop.Guest.
const (
	// directStreak is how many small calls in a row must have been alone on a connection.
	// Otherwise it is better that the loop sends them together.
	directStreak = 8
	smallCall    = 16 << 10
)

// maxCallInterval keeps a server with slow handlers from reading directly, since its
// connection is not read while one of them runs.
var maxCallInterval = 500 * time.Microsecond

// streak counts the calls in a row that were small and alone. The lock of the client or
// the session guards it.
type streak struct {
	guest loop.Guest
	count int
	// waiting means that a goroutine is in guest.Wait.
	waiting bool
}

// note is for the delivery of a message.
func (s *streak) note(alone bool) {
	s.count = min(s.count+1, directStreak)
	if !alone {
		s.count = 0
	}
	s.guest.Delivered(alone)
}

func (s *streak) long() bool { return s.count == directStreak }

// directLink is a link's part.
type directLink struct {
	streak
	// alone is the call in flight, if no other has been beside it.
	alone *call
	// watched is the Done of the latest context, whose end wakes the waiting goroutine.
	watched <-chan struct{}
	unwatch func() bool
}

// approachLocked comes before a call is sent.
func (l *link) approachLocked(k *call) {
	d := &l.direct
	l.exposeLocked(k)
	if d.guest.Stopped() {
		return
	}
	d.alone = nil
	if l.client.unfinished == 0 && k.done == nil && k.loan == nil && len(k.body) <= smallCall && !d.waiting {
		d.alone = k
	}
	if d.alone == nil || !d.long() {
		d.guest.Recall()
		return
	}
	k.directOn, k.entered = l, d.guest.Enter()
}

// exposeLocked ends direct calls if k gives the application the connection, on which it
// may then start operations.
func (l *link) exposeLocked(k *call) {
	g := &l.direct.guest
	if !k.hidesConn && !l.client.cfg.Direct && !g.Stopped() {
		g.Stop()
		g.Signal()
		g.Recall()
	}
}

// awaitDirectly reads the connection until the call has finished, ctx ends or the loop
// wants the connection back.
func (l *link) awaitDirectly(ctx context.Context, k *call) {
	c, d := l.client, &l.direct
	c.mu.Lock()
	defer c.mu.Unlock()
	if k.finished || d.alone != k {
		return
	}
	done := ctx.Done()
	if done != nil && done != d.watched {
		d.stopWatching()
		d.watched, d.unwatch = done, context.AfterFunc(ctx, l.signal)
	}
	d.waiting = true
	for more := true; more && !k.finished && ctx.Err() == nil && !d.guest.Stopped(); {
		more = d.guest.Wait(&c.mu)
	}
	d.waiting = false
	if c.unfinished > 0 || c.ready != l {
		d.guest.Recall()
	}
}

func (l *link) signal() {
	l.client.mu.Lock()
	defer l.client.mu.Unlock()
	l.direct.guest.Signal()
}

func (d *directLink) stopWatching() {
	if d.unwatch != nil {
		d.unwatch()
		d.watched, d.unwatch = nil, nil
	}
}

// directSession is a session's part.
type directSession struct {
	streak
	lastCall time.Time
	// next is the call that the waiting goroutine is to serve.
	next *job
}

// noteLocked is for a call that has just been admitted.
func (s *session) noteLocked(j *job) {
	d, t := &s.direct, j.task
	alone := s.mux.Len() == 1 && !t.stream && j.size <= smallCall && t.buffer.Length == 0 && t.source.Length == 0
	if alone {
		now := time.Now()
		alone, d.lastCall = now.Sub(d.lastCall) < maxCallInterval, now
	}
	d.note(alone)
}

// endDirectLocked gives the connection back to the loop.
func (s *session) endDirectLocked() {
	s.direct.count = 0
	s.direct.guest.Recall()
}

// handOver reports whether a goroutine that waits on the connection has taken the job.
func (s *session) handOver(j *job) bool {
	d := &s.direct
	s.mu.Lock()
	defer s.mu.Unlock()
	if !d.waiting || d.next != nil {
		return false
	}
	d.next = j
	d.guest.Signal()
	return true
}

// awaitDirectly reads the connection until it brings a job, or the loop wants it back.
func (s *session) awaitDirectly() (j *job) {
	d := &s.direct
	s.mu.Lock()
	defer s.mu.Unlock()
	if d.waiting {
		return nil
	}
	d.waiting = true
	for more := true; more && d.next == nil; {
		more = d.guest.Wait(&s.mu)
	}
	j, d.next, d.waiting = d.next, nil, false
	return j
}
