package rpc

import (
	"context"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// Direct calls, which come one at a time, wake no other thread: the goroutine that
// waits for one sends and reads in the sleeping loop's place, as a loop.Assist.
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
// the serverConn guards it.
type streak struct {
	assist loop.Assist
	count  int
	// waiting means that a goroutine is in assist.Wait.
	waiting bool
}

// note is for the delivery of a message.
func (s *streak) note(alone bool) {
	s.count = min(s.count+1, directStreak)
	if !alone {
		s.count = 0
	}
	s.assist.Delivered(alone)
}

func (s *streak) long() bool { return s.count == directStreak }

// directClient is a clientConn's part.
type directClient struct {
	streak
	// alone is the call in flight, if no other has been beside it.
	alone *call
	// watched is the Done of the latest context, whose end wakes the waiting goroutine.
	watched <-chan struct{}
	unwatch func() bool
}

// approachLocked comes before a call is sent.
func (cc *clientConn) approachLocked(k *call) {
	d := &cc.direct
	cc.exposeLocked(k)
	if d.assist.Stopped() {
		return
	}
	d.alone = nil
	if cc.client.unfinished == 0 && k.done == nil && k.bulkBuffers == nil && len(k.body) <= smallCall && !d.waiting {
		d.alone = k
	}
	if d.alone == nil || !d.long() {
		d.assist.Recall()
		return
	}
	k.directOn, k.entered = cc, d.assist.Enter()
}

// exposeLocked ends direct calls if k gives the application the connection, on which it
// may then start operations.
func (cc *clientConn) exposeLocked(k *call) {
	g := &cc.direct.assist
	if !k.hidesConn && !cc.client.cfg.Direct && !g.Stopped() {
		g.Stop()
		g.Signal()
		g.Recall()
	}
}

// awaitDirectly reads the connection until the call has finished, ctx ends or the loop
// wants the connection back.
func (cc *clientConn) awaitDirectly(ctx context.Context, k *call) {
	c, d := cc.client, &cc.direct
	c.mu.Lock()
	defer c.mu.Unlock()
	if k.finished || d.alone != k {
		return
	}
	done := ctx.Done()
	if done != nil && done != d.watched {
		d.stopWatching()
		d.watched, d.unwatch = done, context.AfterFunc(ctx, cc.signal)
	}
	d.waiting = true
	for more := true; more && !k.finished && ctx.Err() == nil && !d.assist.Stopped(); {
		more = d.assist.Wait(&c.mu)
	}
	d.waiting = false
	if c.unfinished > 0 || c.ready != cc {
		d.assist.Recall()
	}
}

func (cc *clientConn) signal() {
	cc.client.mu.Lock()
	defer cc.client.mu.Unlock()
	cc.direct.assist.Signal()
}

func (d *directClient) stopWatching() {
	if d.unwatch != nil {
		d.unwatch()
		d.watched, d.unwatch = nil, nil
	}
}

// directServer is a serverConn's part.
type directServer struct {
	streak
	lastCall time.Time
	// next is the call that the waiting goroutine is to serve.
	next *job
}

// noteLocked is for a call that has just been admitted.
func (s *serverConn) noteLocked(j *job) {
	d, t := &s.direct, j.task
	alone := s.mux.Len() == 1 && !t.stream && j.size <= smallCall && t.buffer.Length == 0 && t.source.Length == 0
	if alone {
		now := time.Now()
		alone, d.lastCall = now.Sub(d.lastCall) < maxCallInterval, now
	}
	d.note(alone)
}

// endDirectLocked gives the connection back to the loop.
func (s *serverConn) endDirectLocked() {
	s.direct.count = 0
	s.direct.assist.Recall()
}

// handOver reports whether a goroutine that waits on the connection has taken the job.
func (s *serverConn) handOver(j *job) bool {
	d := &s.direct
	s.mu.Lock()
	defer s.mu.Unlock()
	if !d.waiting || d.next != nil {
		return false
	}
	d.next = j
	d.assist.Signal()
	return true
}

// awaitDirectly reads the connection until it brings a job, or the loop wants it back.
// It ends the count that handlerReturned began.
func (s *serverConn) awaitDirectly() (j *job) {
	defer s.server.running.Done()
	d := &s.direct
	s.mu.Lock()
	defer s.mu.Unlock()
	if d.waiting {
		return nil
	}
	d.waiting = true
	for more := true; more && d.next == nil; {
		more = d.assist.Wait(&s.mu)
	}
	j, d.next, d.waiting = d.next, nil, false
	return j
}
