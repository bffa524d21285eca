package endpoint

import (
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/fifo"
	"github.com/rdmareactor/rdmareactor/internal/loop"
)

// What the loop is doing for a backlog.
const (
	asleep uint32 = iota
	// due means that it will come to the backlog without being woken.
	due
	// delivering is due, while OnMessage may be running.
	delivering
)

// framesPerChunk bounds the size of a chunk, and with it the share that is unused.
const framesPerChunk = 16

// BacklogConfig describes a backlog.
type BacklogConfig struct {
	// Job is the connection's turn.
	Job *loop.Job
	// Limit is the number of bytes at which the backlog is full.
	Limit int
	// Answers means that a full backlog pauses delivery, and that OnMessage can always
	// send one message.
	Answers bool
	// Refused hears of work that comes after Refuse, on any goroutine.
	Refused func(why error)
}

// Backlog is what the application has sent, over all of a connection's endpoints. It is
// the one place where messages meet other goroutines, which may call the methods in this
// file and in post.go.
type Backlog struct {
	Pauses
	cfg    BacklogConfig
	shared *Shared
	turn   atomic.Uint32

	mu sync.Mutex
	// refusal is why nothing is taken. It is nil while limits is in force.
	refusal error
	limits  *Limits
	// open is the frame that small messages are added to, behind all the items. It lies in
	// chunk, from openAt on.
	open   packed
	openAt int
	items  fifo.Queue[item]
	// A busy connection keeps its chunk, and a spare, to stay off the cache's lock.
	chunk, spare *bulk.Buffer
	totals       Totals
	full         bool
	// answerOwed means that another goroutine filled the backlog under OnMessage.
	answerOwed bool
	// room, if not nil, is closed when sending is worth trying again.
	room chan struct{}

	loopState
}

// Totals count what has been handed over.
type Totals struct {
	Messages, Bytes uint64
	// Uncopied is the part of Bytes that was sent from the application's own memory.
	Uncopied uint64
	// Backlog is the number of bytes that count against the limit now.
	Backlog int
}

// packed is small messages in the form of one frame's body.
type packed struct {
	body     []byte
	messages int
}

// item is an op, or else a frame. lastOf is a chunk that no later item lies in.
type item struct {
	packed
	op     *Op
	lastOf *bulk.Buffer
}

// Init prepares a backlog, which refuses work until Open.
func (b *Backlog) Init(shared *Shared, cfg BacklogConfig) {
	b.shared, b.cfg, b.refusal = shared, cfg, cause.ErrNotConnected
}

// Open starts to take work.
func (b *Backlog) Open(limits *Limits) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refusal, b.limits = nil, limits
}

// Refuse makes sending fail from now on. An earlier reason stays, unless it is
// only that there was no connection.
func (b *Backlog) Refuse(why error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.refusal == nil || b.refusal == cause.ErrNotConnected { //nolint:errorlint // A failure that wraps it must stay.
		b.refusal = why
		b.wakeSenders()
	}
}

// Totals returns the counters.
func (b *Backlog) Totals() Totals {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.totals
}

// wake has the loop come to the backlog, with one post however often it is called.
func (b *Backlog) wake() {
	if b.turn.Load() == asleep {
		b.postTurn()
	}
}

func (b *Backlog) postTurn() {
	if b.turn.CompareAndSwap(asleep, due) {
		b.cfg.Job.Post()
	}
}

// Send takes a copy of a message.
func (b *Backlog) Send(message []byte) error {
	size := wire.RecordOverhead + len(message)
	b.mu.Lock()
	if b.refusal != nil || b.full || len(b.open.body)+size > cap(b.open.body) || len(message) > b.limits.MaxMessage {
		small, err := b.makeRoom(len(message))
		if !small || err != nil {
			b.mu.Unlock()
			return b.sendAsOp(message, err)
		}
	}
	end := len(b.open.body)
	b.open.body = b.open.body[:end+size]
	record := b.open.body[end : end+size : end+size]
	binary.BigEndian.PutUint16(record, uint16(len(message)))
	copy(record[wire.RecordOverhead:], message)
	b.open.messages++
	b.totals.Messages++
	b.totals.Bytes += uint64(len(message))
	b.charge(size)
	b.mu.Unlock()
	b.wake()
	return nil
}

// makeRoom readies the open frame for a message, unless that is too large to share one.
func (b *Backlog) makeRoom(message int) (small bool, err error) {
	size := wire.RecordOverhead + message
	switch {
	case b.refusal != nil:
		return false, b.refusal
	case size > b.limits.FrameBody || message > b.limits.MaxMessage:
		return false, nil
	case b.full && !b.takeAnswer():
		return true, cause.ErrBacklogFull
	case len(b.open.body)+size <= cap(b.open.body):
		return true, nil
	}
	b.closeFrame()
	if size > cap(b.open.body) {
		b.nextChunk()
	}
	return true, nil
}

func (b *Backlog) sendAsOp(message []byte, refusal error) error {
	if refusal != nil {
		return b.noteRefusal(refusal)
	}
	return b.Post(Request{NewOp(Send), message})
}

// closeFrame makes an item of the open frame, and opens the next right behind it. So short
// frames take no more memory than they count for.
func (b *Backlog) closeFrame() {
	if b.open.messages > 0 {
		b.items.Push(item{packed: b.open})
		b.openFrame(b.openAt + len(b.open.body))
	}
}

func (b *Backlog) openFrame(at int) {
	b.open, b.openAt = packed{body: b.chunk.Bytes[at:at:min(at+b.limits.FrameBody, cap(b.chunk.Bytes))]}, at
}

func (b *Backlog) nextChunk() {
	if b.items.Len() > 0 && b.items.Back().lastOf == nil {
		b.items.Back().lastOf = b.chunk
	} else if b.chunk != nil {
		b.items.Push(item{lastOf: b.chunk})
	}
	frame := b.limits.FrameBody
	want := max(frame, min(framesPerChunk*frame, b.totals.Backlog/2))
	if b.spare != nil && cap(b.spare.Bytes) >= want {
		b.chunk, b.spare = b.spare, nil
	} else {
		b.chunk = b.shared.buffers.Get(want)
	}
	b.openFrame(0)
}

// noteRefusal returns the error of a Send or a Post, and tells of it if it is the reason
// given to Refuse.
func (b *Backlog) noteRefusal(err error) error {
	if errors.Is(err, cause.ErrBacklogFull) {
		return err
	}
	b.mu.Lock()
	refusal := b.refusal
	b.mu.Unlock()
	if errors.Is(err, refusal) {
		b.cfg.Refused(err)
	}
	return err
}

func (b *Backlog) charge(size int) {
	b.totals.Backlog += size
	if b.totals.Backlog >= b.cfg.Limit {
		b.becomeFull()
	}
}

func (b *Backlog) becomeFull() {
	if !b.full && b.cfg.Answers {
		// Pausing first means that a delivery which starts later sees the pause.
		b.Set(full)
		b.answerOwed = b.turn.Load() == delivering && !b.shared.loop.OnLoop()
	}
	b.full = true
}

// mayAnswer reports whether the caller is an OnMessage that found room in the
// backlog and lost it to another goroutine.
func (b *Backlog) mayAnswer() bool {
	return b.answerOwed && b.turn.Load() == delivering && b.shared.loop.OnLoop()
}

func (b *Backlog) takeAnswer() bool {
	may := b.mayAnswer()
	b.answerOwed = b.answerOwed && !may
	return may
}

// Room returns a channel that is closed when sending is worth trying again, or
// nil if it is already.
func (b *Backlog) Room() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.room == nil && b.full && b.refusal == nil {
		b.room = make(chan struct{})
	}
	return b.room
}

func (b *Backlog) wakeSenders() {
	if b.room != nil {
		close(b.room)
		b.room = nil
		b.shared.loop.Yield()
	}
}
