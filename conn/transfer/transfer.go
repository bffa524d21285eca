package transfer

import (
	"bytes"
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
)

// Transfer is a batch under way.
type Transfer struct {
	remote *Remote
	local  *conn.Region
	write  bool
	total  int64
	// fileBacked means that the local region may be a mapped file.
	fileBacked bool
	// ranges counts them after merging.
	ranges int
	// furthest is the range that needs most of the remote region, and wanted is Batch.Version.
	furthest Range
	wanted   uint64
	moved    atomic.Int64
	version  atomic.Uint64
	span     trace.Span
	started  time.Time
	// result is set before done is closed.
	result error
	done   chan struct{}

	// Client.mu guards the rest.
	number   uint64
	binding  *binding
	unwatch  func() bool
	plan     plan
	inFlight int
	// reopened means that it has asked the server for a later version, which it does once.
	reopened bool
	// queued is its place in Client.ready, and positions has one for each link. turn is what
	// it has started at the front.
	queued    *list.Element
	positions []queuePosition
	turn      int
	// copyOn has a bit for each link on which its bytes must travel as messages.
	copyOn uint64
	// losses counts the connections that have died under it, and rescued means that a late
	// slice was taken back, both since it last made progress.
	losses  int
	rescued bool
	// blocked is the time without a link since the client last made progress.
	blocked time.Duration
	// wrote means that some of its Writes have left, and unfenced that some are on a dead
	// connection, and may yet land.
	wrote, unfenced bool
	notice          *notice
	// err is why no more of it starts, and failedFor is since when. After givenUp it
	// no longer waits to learn its effect on the server.
	err                error
	failedFor          time.Duration
	givenUp, cancelled bool
}

// Read starts to copy a batch's remote ranges to its local ones, and does not wait.
// A batch that is invalid, such as by a range out of bounds, moves nothing. If ctx ends,
// no more of the batch starts.
func (r *Remote) Read(ctx context.Context, b Batch) *Transfer { return r.start(ctx, b, false) }

// Write is like Read, but copies the local ranges to the remote ones. Success means
// that every byte is in the server's memory.
func (r *Remote) Write(ctx context.Context, b Batch) *Transfer { return r.start(ctx, b, true) }

// Done is closed when the batch has succeeded or failed, and its local memory is free.
// That is so after a cancellation too.
func (t *Transfer) Done() <-chan struct{} { return t.done }

// Wait waits for Done, and returns the batch's error. A batch that failed may have
// moved any of its bytes. Unless the error wraps ErrInDoubt, it moves no more.
//
// A callback of a reactor cannot wait. There the error for an unfinished batch wraps
// conn.ErrInvalid and ErrInDoubt, and the batch goes on until Done.
func (t *Transfer) Wait() error {
	select {
	case <-t.done:
		return t.result
	default:
	}
	if inCallback() {
		return fmt.Errorf("%w; %w: the batch goes on", errInCallback, ErrInDoubt)
	}
	<-t.done
	return t.result
}

// Progress returns how many of the batch's bytes have landed, and how many it has.
func (t *Transfer) Progress() (landed, total int64) { return t.moved.Load(), t.total }

// Version returns the Publication.Version that all of a successful batch's bytes came
// from or went to.
func (t *Transfer) Version() uint64 { return t.version.Load() }

func (r *Remote) start(ctx context.Context, b Batch, write bool) *Transfer {
	c := r.client
	t := &Transfer{remote: r, local: b.Local, write: write, furthest: furthest(b.Ranges), wanted: b.Version, started: time.Now(), done: make(chan struct{})}
	t.span = c.telemetry.startSpan(ctx, r.name, write, len(b.Ranges))
	var err error
	t.plan, t.total, err = newPlan(b, write)
	t.ranges = len(t.plan)
	t.fileBacked = t.total > 0 && c.isFileBacked(b.Local)
	if b.Notice != nil && err == nil {
		t.notice = &notice{transfer: t, data: bytes.Clone(b.Notice)}
	}
	c.locked(func() {
		err = cmp.Or(err, ctx.Err(), r.err, c.refusal(), c.serverLeaving)
		if err == nil && len(c.transfers) == maxBatches {
			err = tooMany(maxBatches, "unfinished batches", "wait for some")
		}
		if err != nil {
			t.report(err)
			return
		}
		t.number, c.transfers[t] = c.nextSerial(), struct{}{}
		t.positions = make([]queuePosition, len(c.links))
		c.unmoved += t.total
		t.unwatch = context.AfterFunc(ctx, func() {
			c.locked(func() {
				t.cancelled = t.err == nil
				t.fail(ctx.Err())
			})
		})
		t.bind()
	})
	return t
}

// bind gives the transfer the region's latest version, which may not be open yet.
func (t *Transfer) bind() {
	b := t.remote.binding
	if b.transfers == nil {
		b.transfers = map[*Transfer]struct{}{}
	}
	t.binding, b.transfers[t] = b, struct{}{}
	if b.granted() {
		t.begin()
	}
}

// untouched reports whether the transfer could still use another version.
func (t *Transfer) untouched() bool {
	return t.err == nil && t.inFlight == 0 && t.moved.Load() == 0 && !t.wrote && (t.notice == nil || !t.notice.queued)
}

func (t *Transfer) rebind() {
	t.remote.client.dequeue(t)
	delete(t.binding.transfers, t)
	t.bind()
}

func (t *Transfer) begin() {
	b, last := t.binding, t.furthest
	t.version.Store(b.version)
	switch {
	case t.wanted > b.version && !t.reopened:
		// The application has heard of a replacement before we have.
		t.reopened = true
		b.supersede()
		t.rebind()
		b.endIfUnused()
	case t.wanted != 0 && t.wanted != b.version:
		t.fail(ErrReplaced)
	case last.Length > b.size-last.Remote:
		t.fail(invalid("%d bytes at offset %d are outside the remote region of %d", last.Length, last.Remote, b.size))
	case b.rights&t.right() == 0:
		t.fail(ErrDenied)
	case len(t.plan) > 0:
		t.remote.client.enqueue(t)
	default:
		t.advance()
	}
}

func inOrder(set map[*Transfer]struct{}) []*Transfer {
	return slices.SortedFunc(maps.Keys(set), func(a, b *Transfer) int { return cmp.Compare(a.number, b.number) })
}

func (t *Transfer) right() uint8 {
	if t.write {
		return mayWrite
	}
	return mayRead
}

// retry takes back a slice that did not land. It has had its wait, and so goes first.
func (t *Transfer) retry(s *slice) {
	t.plan.putBack(s.ranges)
	if t.err == nil {
		t.remote.client.enqueueFirst(t)
	}
}

// lostConnection follows the retries of a dead connection's slices. If the batch is
// what kills its connections, as a truncated mapping does, messages will tell why.
func (t *Transfer) lostConnection(addr string, cause error) {
	recordFailover(t.span, addr, cause)
	links := len(t.remote.client.links)
	t.losses++
	if t.losses > links {
		t.copyOn = ^uint64(0)
	}
	if t.losses > 4*links {
		t.fail(fmt.Errorf("%w: %d connections in a row failed under the batch: %w", ErrNoLink, t.losses, cause))
	}
	t.advance()
}

func (t *Transfer) fail(cause error) {
	t.err = cmp.Or(t.err, cause)
	t.remote.client.dequeue(t)
	t.advance()
}

func (t *Transfer) giveUp(cause error) {
	t.givenUp = true
	t.fail(cause)
}

// advance takes the next step of a transfer that has no slice in flight.
func (t *Transfer) advance() {
	c, n := t.remote.client, t.notice
	_, unfinished := c.transfers[t]
	if !unfinished || t.inFlight > 0 {
		return
	}
	var doubt error
	if t.unfenced {
		doubt = errUnfenced
	} else if n != nil && n.number != 0 {
		doubt = errNoticeInDoubt
	}
	landed := t.moved.Load() == t.total && (t.total > 0 || (t.err == nil && t.binding.granted()))
	switch {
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
	t.unwatch()
	delete(c.transfers, t)
	delete(t.binding.transfers, t)
	c.dequeue(t)
	c.notices.remove(t.notice)
	c.unmoved -= t.total - t.moved.Load()
	c.woke = true
	t.report(err)
	c.noteOutcome(t)
	t.binding.endIfUnused()
}

func (t *Transfer) report(err error) {
	t.plan, t.local = nil, nil
	if err != nil {
		t.result = fmt.Errorf("%s %.100q: %w", operationName(t.write).Value.AsString(), t.remote.name, err)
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
