// Package backlog is a connection's backpressure, in both directions: the queue
// of what the application has handed over, and the gate that pauses delivery.
//
// The queue is the one place where the message path meets other goroutines. This
// file has their side of it, and drain.go has the loop's.
package backlog

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
)

// Owner is the connection that a queue belongs to.
type Owner interface {
	// Wake asks for a turn on the loop. It is called from any goroutine.
	Wake()
	// Schedule is Wake on the loop.
	Schedule()
	// OnLoop reports whether the caller is the loop's goroutine. It may be slow.
	OnLoop() bool
	// Refused says that work has come after Refuse. It is called from any goroutine.
	Refused(why error)
	// Yield says that a waiting goroutine has been woken.
	Yield()
}

// Totals count what has been handed over, on all of a dial's connections.
type Totals struct {
	Messages, Bytes, Copied uint64
	// Backlog is the number of bytes that count against the limit now.
	Backlog int
}

// What the loop is doing for a queue.
const (
	asleep uint32 = iota
	// due means that it will come to the queue without being woken.
	due
	// delivering is due, while OnMessage may be running.
	delivering
)

// Queue is a connection's backlog. The methods in this file may be called from
// any goroutine.
type Queue struct {
	Pauses
	owner   Owner
	buffers *bulk.Cache
	limit   int
	// answers means that a full queue pauses delivery, and that OnMessage can
	// always send one message.
	answers bool
	turn    atomic.Uint32

	mu sync.Mutex
	// refusal is why nothing is taken. It is nil while limits is in force.
	refusal error
	limits  *path.Limits
	// frame is path memory that Send writes to while nothing else waits.
	frame  Packed
	items  fifo.Queue[item]
	totals Totals
	full   bool
	// answerOwed means that another goroutine filled the queue under OnMessage.
	answerOwed bool
	// room, if not nil, is closed when sending is worth trying again.
	room chan struct{}
	// tail is the chunk of memory that small messages are added to. A busy connection
	// keeps it, and a spare, to stay off the cache's lock.
	tail, spare *bulk.Buffer

	loopState
}

// Packed is small messages in the form of one frame's body.
type Packed struct {
	Body     []byte
	Messages int
}

// add takes a message that the body has room for.
func (p *Packed) add(message []byte) {
	end := len(p.Body)
	copy(wire.AppendRecordLength(p.Body[end:], len(message))[wire.RecordOverhead:][:len(message)], message)
	p.Body = p.Body[:end+wire.RecordOverhead+len(message)]
	p.Messages++
}

// item is an op, or else a frame's worth of small messages within a chunk.
type item struct {
	Packed
	chunk *bulk.Buffer
	op    *path.Op
}

// Init prepares a queue that is full at limit bytes. It refuses work until Open.
func (q *Queue) Init(owner Owner, buffers *bulk.Cache, limit int, answers bool) {
	q.owner, q.buffers, q.limit, q.answers, q.refusal = owner, buffers, limit, answers, cause.ErrNotConnected
}

// Open starts to take work.
func (q *Queue) Open(limits *path.Limits) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.refusal, q.limits = nil, limits
}

// Refuse makes sending fail from now on. An earlier reason stays, unless it is
// only that there was no connection.
func (q *Queue) Refuse(why error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.refusal == nil || q.refusal == cause.ErrNotConnected { //nolint:errorlint // A failure that wraps it must stay.
		q.refusal = why
		q.wakeSenders()
	}
}

// Totals returns the queue's counters.
func (q *Queue) Totals() Totals {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.totals
}

// Wake has the loop come to the queue, with one post however often it is called.
func (q *Queue) Wake() {
	if q.turn.Load() == asleep {
		q.wake()
	}
}

func (q *Queue) wake() {
	if q.turn.CompareAndSwap(asleep, due) {
		q.owner.Wake()
	}
}

// Send takes a copy of a message.
func (q *Queue) Send(message []byte) error {
	packed, err := q.pack(message)
	switch {
	case err != nil:
		return q.noteRefusal(err)
	case packed:
		q.Wake()
		return nil
	}
	return q.Post(Request{NewOp(path.Send), message})
}

// noteRefusal returns the error of a Send or a Post, and tells the owner if it is the
// reason given to Refuse.
func (q *Queue) noteRefusal(err error) error {
	if errors.Is(err, cause.ErrBacklogFull) {
		return err
	}
	q.mu.Lock()
	refusal := q.refusal
	q.mu.Unlock()
	if errors.Is(err, refusal) {
		q.owner.Refused(err)
	}
	return err
}

// pack takes a message that is small enough to share a frame.
func (q *Queue) pack(message []byte) (packed bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.refusal != nil {
		return false, q.refusal
	}
	size := wire.RecordOverhead + len(message)
	if size > q.limits.FrameBody || len(message) > q.limits.MaxMessage {
		return false, nil
	}
	switch f := &q.frame; {
	case q.full && !q.takeAnswer():
		return false, cause.ErrBacklogFull
	case f.Body != nil && q.items.Len() == 0 && len(f.Body)+size <= q.limits.FrameBody:
		f.add(message)
	default:
		q.itemFor(size).add(message)
		q.tail.Bytes = q.tail.Bytes[:len(q.tail.Bytes)+size]
		q.charge(size)
	}
	q.totals.Messages++
	q.totals.Bytes += uint64(len(message))
	q.totals.Copied += uint64(len(message))
	return true, nil
}

// framesPerChunk bounds the size of a chunk, and with it the share that is unused.
const framesPerChunk = 16

// itemFor returns the last item, which ends at the end of the tail and has room for
// size bytes. Items share chunks, so that short ones take no more than they count for.
func (q *Queue) itemFor(size int) *item {
	frame := q.limits.FrameBody
	if q.tail == nil || len(q.tail.Bytes)+size > cap(q.tail.Bytes) {
		want := max(frame, min(framesPerChunk*frame, q.totals.Backlog/2))
		if q.tail = q.spare; q.tail != nil && cap(q.tail.Bytes) >= want {
			q.spare = nil
		} else {
			q.tail = q.buffers.Get(want)
		}
		q.tail.Bytes = q.tail.Bytes[:0]
	} else if q.items.Len() > 0 {
		if last := q.items.Back(); last.op == nil && len(last.Body)+size <= frame {
			return last
		}
	}
	q.items.Push(item{Packed: Packed{Body: q.tail.Bytes[len(q.tail.Bytes):]}, chunk: q.tail})
	return q.items.Back()
}

func (q *Queue) charge(size int) {
	if q.totals.Backlog += size; q.totals.Backlog >= q.limit && !q.full {
		q.becomeFull()
	}
}

func (q *Queue) becomeFull() {
	q.full = true
	if q.answers {
		// Pausing first means that a delivery which starts later sees the pause.
		q.Set(Full)
		q.answerOwed = q.turn.Load() == delivering && !q.owner.OnLoop()
	}
}

// mayAnswer reports whether the caller is an OnMessage that found room in the
// queue and lost it to another goroutine.
func (q *Queue) mayAnswer() bool {
	return q.answerOwed && q.turn.Load() == delivering && q.owner.OnLoop()
}

func (q *Queue) takeAnswer() bool {
	may := q.mayAnswer()
	q.answerOwed = q.answerOwed && !may
	return may
}

// Room returns a channel that is closed when sending is worth trying again, or
// nil if it is already.
func (q *Queue) Room() <-chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.room == nil && q.full && q.refusal == nil {
		q.room = make(chan struct{})
	}
	return q.room
}

func (q *Queue) wakeSenders() {
	if q.room != nil {
		close(q.room)
		q.room = nil
		q.owner.Yield()
	}
}
