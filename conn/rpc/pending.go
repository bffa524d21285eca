package rpc

import (
	"bytes"
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// call is a call on its way through a client: in the queue, then on a link.
type call struct {
	// signal tells Do that reply and err are set.
	signal chan struct{}
	// small is a frame that stays with the call, which saves a visit to the pool.
	small *frame
	reply Reply
	err   error

	client       *Client
	id           uint64
	method       string
	bodySize     int
	deadline     time.Time
	waitForReady bool
	// pinned, if not nil, is the only link that the call may take.
	pinned *link
	into   []byte
	span   trace.Span
	timing callmetrics.Timing
	loan   *loan
	stream *ClientStream
	// directOn is the link that Do may read itself, and entered means that it has yet to
	// leave the loop.
	directOn *link
	entered  bool
	// hidesConn means that the caller never sees Reply.Conn.
	hidesConn bool
	// done is nil for Do.
	done func(Reply, error)

	// Client.mu guards these. Whoever sets finished reports the result.
	frame                *frame
	place                *list.Element
	link                 *link
	watch                *contextWatch
	watchPlace           *list.Element
	mayHaveRun, finished bool
	// conn stays when the call leaves its link.
	conn            *conn.Conn
	header, trailer Metadata
}

var calls = sync.Pool{New: func() any { return &call{signal: make(chan struct{}, 1), small: newFrame(smallFrame)} }}

// recycle is for a call that succeeded, and whose caller has been told.
func (k *call) recycle() {
	if k.loan == nil && k.stream == nil {
		*k = call{signal: k.signal, small: k.small}
		calls.Put(k)
	}
}

func (k *call) dropFrame() {
	if k.frame != nil && k.frame != k.small {
		k.frame.free()
	}
	k.frame = nil
}

// submit sends or queues a call, unless it returns an error.
func (c *Client) submit(ctx context.Context, k *call) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ended != nil:
		return c.ended
	case c.draining:
		return reactor.ErrClosed
	case c.ready == nil && !k.waitForReady:
		return c.notReadyLocked()
	case k.stream != nil && c.streams >= c.cfg.MaxCalls:
		return fmt.Errorf("%w: the client has %d streams open", ErrOverloaded, c.streams)
	case k.stream == nil && c.unfinished-c.streams >= c.cfg.MaxCalls:
		return fmt.Errorf("%w: the client has %d calls unfinished", ErrOverloaded, c.cfg.MaxCalls)
	}
	var (
		taken bool
		err   error
	)
	if c.ready != nil {
		c.ready.approachLocked(k)
	}
	if c.ready != nil && c.queue.Len() == 0 {
		if taken, err = c.ready.takeLocked(k); err != nil {
			return err
		}
	}
	if !taken {
		if k.done != nil && c.queuedBytes+len(k.frame.bytes) > maxQueuedBytes {
			return fmt.Errorf("%w: the client has %d bytes of calls unsent", ErrOverloaded, c.queuedBytes)
		}
		if k.place = c.queue.PushBack(k); !k.waitForReady {
			c.failFast[k] = struct{}{}
		}
		c.queuedBytes += len(k.frame.bytes)
	}
	k.countLocked(1)
	if k.done != nil && ctx.Done() != nil {
		k.watchLocked(ctx)
	}
	return nil
}

func (k *call) countLocked(change int) {
	c := k.client
	if c.unfinished += change; k.stream != nil {
		c.streams += change
	}
	if c.backend != nil {
		c.backend.load.Store(int64(c.unfinished))
	}
}

// pumpLocked sends queued calls while the link takes them.
func (c *Client) pumpLocked() {
	for n := 0; c.ready != nil && c.queue.Len() > 0 && !c.pumping; n++ {
		if n == stepSize {
			c.pumping = c.host.Loop().Post(c.pumpAgain)
			return
		}
		k := c.queue.Front().Value.(*call)
		size := len(k.frame.bytes)
		k.refreshTimeout()
		c.ready.exposeLocked(k)
		switch taken, err := c.ready.takeLocked(k); {
		case err != nil:
			k.abandonLocked(err)
		case !taken:
			return
		default:
			k.dequeueLocked(size)
		}
	}
}

func (c *Client) pumpAgain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pumping = false
	c.pumpLocked()
}

func (k *call) refreshTimeout() {
	if !k.deadline.IsZero() {
		wire.SetTimeout(k.frame.bytes, time.Until(k.deadline))
	}
}

func (k *call) dequeueLocked(size int) {
	k.client.queue.Remove(k.place)
	delete(k.client.failFast, k)
	k.client.queuedBytes -= size
	k.place = nil
}

// takeLocked puts a call on the link, unless it must wait or never can go.
func (l *link) takeLocked(k *call) (taken bool, err error) {
	switch {
	case k.bodySize > l.maxRequest:
		return false, fmt.Errorf("%w: the request has %d bytes, and the server takes %d", conn.ErrMessageSize, k.bodySize, l.maxRequest)
	case k.pinned != nil && k.pinned != l:
		return false, fmt.Errorf("%w: the connection to %s has been replaced", ErrNotReady, l.client.addr)
	case l.out.held.Len() > 0:
		return false, nil
	case k.loan != nil:
		err = k.loan.beginLocked(l)
	default:
		if err = l.out.conn.Send(k.frame.bytes); err == nil {
			k.mayHaveRun = true
			k.dropFrame()
		}
	}
	switch {
	case err == nil:
		k.link, k.conn, l.calls[k.id] = l, l.out.conn, k
		if k.stream != nil {
			k.stream.sentLocked(l)
		}
		return true, nil
	case errors.Is(err, conn.ErrBacklogFull):
		return false, nil
	case !errors.Is(err, conn.ErrNotConnected) && !errors.Is(err, net.ErrClosed):
		return false, err
	case k.waitForReady:
		// The connection is ending, and OnClose is yet to say so.
		return false, nil
	}
	return false, fmt.Errorf("%w: the connection to %s is ending", ErrNotReady, l.client.addr)
}

// detachLocked takes a call out of the queue or off its link, if it is there.
func (k *call) detachLocked() {
	switch l := k.link; {
	case k.place != nil:
		k.dequeueLocked(len(k.frame.bytes))
	case l != nil:
		delete(l.calls, k.id)
		k.link = nil
		l.closeIfDrainedLocked()
	default:
		return
	}
	k.unwatchLocked()
	k.dropFrame()
	k.countLocked(-1)
	k.client.endIfDrainedLocked()
}

// abandonLocked fails a call that has no answer, unless it has finished.
func (k *call) abandonLocked(cause error) {
	if k.finished {
		return
	}
	k.finished = true
	k.unwatchLocked()
	if k.directOn != nil {
		k.directOn.direct.guest.Signal()
	}
	if l := k.link; l != nil && k.mayHaveRun {
		// If this fails the connection is ending, which cancels the call too.
		_ = l.out.send(wire.AppendCancel(nil, k.id, errors.Is(cause, context.DeadlineExceeded)))
	}
	if k.link != nil && k.loan != nil {
		cause = k.loan.abandonLocked(cause)
	} else {
		k.detachLocked()
	}
	if k.stream != nil {
		k.stream.endLocked(nil, cause)
	}
	switch loop := k.client.host.Loop(); {
	case k.done == nil:
		k.finish(&answer{err: cause})
	case !loop.Post(func() { k.finish(&answer{err: cause}) }):
		// The application's code, or its tracer's, must not run under the lock.
		k.client.conns.Go(func() { k.finishOffLoop(cause) })
	}
}

func (k *call) failure(cause error) error {
	return &CallError{Method: k.method, MayHaveRun: k.mayHaveRun, Err: cause}
}

// conclude ends the span and the measurement, and gives an error its final form.
func (k *call) conclude(err error) error {
	if recordCalled(k.timing, k.method, err); err != nil {
		err = k.failure(err)
	}
	endSpan(k.span, err)
	return err
}

// finishOffLoop fails a call of Go on another goroutine than the loop's.
func (k *call) finishOffLoop(err error) {
	err = k.conclude(err)
	var reply Reply
	k.complete(&reply)
	k.client.host.Loop().GuardOffLoop("a call's callback", func() { k.done(reply, err) }, nil)
}

// complete adds what a finished call has gathered on its way.
func (k *call) complete(reply *Reply) {
	if k.stream == nil {
		reply.Conn, reply.Header, reply.Trailer = k.conn, k.header, k.trailer
	}
}

// finish tells the caller, which for Go must be on the loop. The answer's body is
// valid until it returns.
func (k *call) finish(a *answer) {
	err := a.err
	h, done := k.client.host, k.done
	if done == nil {
		if k.complete(&k.reply); err == nil {
			k.into = append(k.into, a.body...)
			k.reply.Body, k.reply.Written = k.into, int(a.written)
		}
		k.err = err
		k.signal <- struct{}{}
		h.Loop().Yield()
		return
	}
	if h.Loop().HasGuest() {
		k.finishLater(answer{body: bytes.Clone(a.body), written: a.written, err: err})
		return
	}
	var reply Reply
	if k.complete(&reply); err == nil {
		reply.Body, reply.Written = a.body, int(a.written)
	}
	if err = k.conclude(err); err == nil {
		k.recycle()
	}
	h.Loop().Guard("a call's callback", func() { done(reply, err) }, nil)
}

// finishLater leaves a callback to the loop's own goroutine.
func (k *call) finishLater(a answer) { k.client.host.Loop().Post(func() { k.finish(&a) }) }
