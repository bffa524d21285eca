package transfer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Transfer is a batch under way.
type Transfer struct {
	remote  *Remote
	local   *conn.Region
	write   bool
	total   int64
	moved   atomic.Int64
	span    trace.Span
	started time.Time
	// result is set before done is closed.
	result error
	done   chan struct{}

	// Client.mu guards the rest.
	number    uint64
	cancelled bool
	unwatch   func() bool
	plan      plan
	inFlight  int
	// queued means that it is in Client.ready, and turn is what it has started at the front.
	queued bool
	turn   int
	// copyOn has a bit for each link on which its bytes must travel as messages.
	copyOn uint64
	// losses counts the connections that have died under it, and blocked is the time
	// without a link, both since it last made progress.
	losses  int
	blocked time.Duration
	// unfenced means that some of its Writes are on a dead connection, and may yet land.
	unfenced bool
	notice   *notice
	// err is why no more of it starts, and failedFor is since when. After givenUp it
	// no longer waits to learn its effect on the server.
	err       error
	failedFor time.Duration
	givenUp   bool
}

// Read starts to copy a batch's remote ranges to its local ones, and does not wait.
// A batch that is invalid, such as by a range out of bounds, is done at once and
// moves nothing. If ctx ends, no more of the batch starts.
func (r *Remote) Read(ctx context.Context, b Batch) *Transfer { return r.start(ctx, b, false) }

// Write is like Read, but copies the local ranges to the remote ones. Success means
// that every byte is in the server's memory.
func (r *Remote) Write(ctx context.Context, b Batch) *Transfer { return r.start(ctx, b, true) }

// Done is closed when the batch has succeeded or failed, and its local memory is free.
// That is so after a cancellation too.
func (t *Transfer) Done() <-chan struct{} { return t.done }

// Wait waits for Done, and returns the batch's error. A batch that failed may have
// moved any of its bytes. Unless the error wraps ErrInDoubt, it moves no more.
func (t *Transfer) Wait() error {
	<-t.done
	return t.result
}

// Progress returns how many of the batch's bytes have landed, and how many it has.
func (t *Transfer) Progress() (landed, total int64) { return t.moved.Load(), t.total }

func (r *Remote) start(ctx context.Context, b Batch, write bool) *Transfer {
	c := r.client
	t := &Transfer{remote: r, local: b.Local, write: write, started: time.Now(), done: make(chan struct{})}
	t.span = c.telemetry.startSpan(ctx, r.name, write, len(b.Ranges))
	var err error
	t.plan, t.total, err = newPlan(b, r.size, write)
	if b.Notice != nil && err == nil {
		t.notice = &notice{transfer: t, data: bytes.Clone(b.Notice)}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err = cmp.Or(err, ctx.Err(), r.err, c.refusal(), c.serverLeaving, t.admit()); err != nil {
		t.finish(err)
		return t
	}
	t.number, c.transfers[t] = c.nextSerial(), struct{}{}
	t.unwatch = context.AfterFunc(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		t.cancelled = t.err == nil
		t.fail(ctx.Err())
		c.dispatch()
	})
	c.enqueue(t)
	t.advance()
	c.keepTicking()
	c.dispatch()
	return t
}

func (t *Transfer) right() uint8 {
	if t.write {
		return mayWrite
	}
	return mayRead
}

func (t *Transfer) admit() error {
	switch {
	case t.remote.rights&t.right() == 0:
		return ErrDenied
	case len(t.remote.client.transfers) == maxBatches:
		return fmt.Errorf("%w: %d batches are unfinished", conn.ErrBacklogFull, maxBatches)
	}
	return nil
}

// retry takes back a slice that did not land. It has had its wait, and so goes first.
func (t *Transfer) retry(s *slice) {
	c := t.remote.client
	if t.plan.putBack(s.ranges); !t.queued {
		t.queued, c.ready = true, slices.Insert(c.ready, 0, t)
	}
}

// lostConnection follows the retries of a dead connection's slices. If the batch is
// what kills its connections, as a truncated mapping does, messages will tell why.
func (t *Transfer) lostConnection(addr string, cause error) {
	recordFailover(t.span, addr, cause)
	links := len(t.remote.client.links)
	if t.losses++; t.losses > links {
		t.copyOn = ^uint64(0)
	}
	if t.losses > 4*links {
		t.fail(fmt.Errorf("%w: %d connections in a row failed under the batch: %w", ErrNoLink, t.losses, cause))
	}
	t.advance()
}

func (t *Transfer) fail(cause error) {
	t.err = cmp.Or(t.err, cause)
	t.advance()
}

func (t *Transfer) giveUp(cause error) {
	t.givenUp = true
	t.fail(cause)
}

// advance takes the next step of a transfer that has no slice in flight.
func (t *Transfer) advance() {
	c, n := t.remote.client, t.notice
	if _, unfinished := c.transfers[t]; !unfinished || t.inFlight > 0 {
		return
	}
	var doubt error
	if t.unfenced {
		doubt = errUnfenced
	} else if n != nil && n.number != 0 {
		doubt = errNoticeInDoubt
	}
	switch landed := t.moved.Load() == t.total; {
	case landed && n == nil:
		t.finish(nil)
	case t.err == nil:
		if landed {
			c.notices.add(n)
		}
	case doubt == nil:
		t.finish(t.err)
	case t.givenUp:
		t.finish(fmt.Errorf("%w; %w", t.err, doubt))
	}
}

func (t *Transfer) finish(err error) {
	c := t.remote.client
	if t.unwatch != nil {
		t.unwatch()
	}
	delete(c.transfers, t)
	c.notices.remove(t.notice)
	if t.plan, t.local = nil, nil; err != nil {
		c.ready = slices.DeleteFunc(c.ready, func(other *Transfer) bool { return other == t })
		t.result = fmt.Errorf("%s %.100q: %w", operationName(t.write).Value.AsString(), t.remote.name, err)
	}
	if t.number != 0 {
		c.noteOutcome(t)
	}
	endSpan(t.span, t.moved.Load(), t.result)
	close(t.done)
}

// checkLocal refuses to copy the bytes of a region that the application has released.
func (t *Transfer) checkLocal() error {
	select {
	case <-t.local.Done():
		return invalid("the local region has been released")
	default:
		return nil
	}
}

var errLocalFault = fmt.Errorf("the local %w", errFault)

// isLocal reports whether an error lies with the batch, so that no link would do better.
func isLocal(err error) bool { return errors.Is(err, conn.ErrInvalid) || errors.Is(err, errFault) }
