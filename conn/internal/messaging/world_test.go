package messaging_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/backlog"
	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging"
	"github.com/rdmareactor/rdmareactor/conn/internal/messaging/budget"
	"github.com/rdmareactor/rdmareactor/conn/internal/path"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/tracing"
	"github.com/rdmareactor/rdmareactor/verbs"
)

const (
	tick         = 100 * time.Millisecond
	peerTimeout  = 3 * time.Second
	stallTimeout = 5 * time.Second
)

var errCallback = errors.New("the callback did not return")

// terms are what both ends of a connection are set up with.
type terms struct {
	frameBody, window, maxBacklog, maxRetained int
	// lendFrom is zero for a path that cannot reach registered memory.
	lendFrom, segments int
	allowMutualPause   bool
}

var plain = terms{frameBody: 1012, window: 4, maxBacklog: 1 << 20, maxRetained: 1 << 20}

// world is connections whose ends share one loop's memory, on a clock of its own.
type world struct {
	t      *testing.T
	random *rand.Rand
	shared *messaging.Shared
	limit  int
	now    time.Duration
	ends   []*end
}

func newWorld(t *testing.T, seed uint64, maxReassembly int) *world {
	return &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), limit: maxReassembly, shared: &messaging.Shared{
		Buffers: &bulk.Cache{OnFirstIdle: func() {}}, Reassembly: budget.New(maxReassembly), Counters: new(tracing.Counters),
	}}
}

// end is one side of a connection, with the application that uses it.
type end struct {
	world   *world
	name    string
	terms   terms
	peer    *end
	pipe    *pipe
	queue   backlog.Queue
	gate    backlog.Gate
	session *messaging.Session

	scheduled, onLoop, closing, drained, ended bool
	failure                                    error

	// sent holds the messages that were taken, of which the peer has had delivered.
	sent      [][]byte
	delivered int
	// unfinished counts the ops whose Done is still due.
	unfinished int
	retained   []retained
	peerClosed bool
	// onMessage is the rest of the application.
	onMessage func(message []byte)
	// wakes means that the application wakes goroutines, and parts holds how many messages
	// had been delivered each time that a delivery gave way to them.
	wakes bool
	parts []int
}

type retained struct {
	bytes, want []byte
	retention   messaging.Retention
}

func (w *world) connect(t terms) (dialler, acceptor *end) {
	dialler, acceptor = w.newEnd(t, false), w.newEnd(t, true)
	dialler.peer, acceptor.peer = acceptor, dialler
	return dialler, acceptor
}

func (w *world) newEnd(t terms, accepted bool) *end {
	e := &end{world: w, name: fmt.Sprint("end ", len(w.ends)), terms: t}
	e.pipe = &pipe{end: e, credits: t.window}
	var p path.Path = e.pipe
	if t.lendFrom > 0 {
		p = oneSidedPipe{e.pipe}
	}
	limits := &path.Limits{Device: new(verbs.DeviceInfo), MaxMessage: w.limit, FrameBody: t.frameBody, Segments: t.segments}
	e.queue.Init(e, w.shared.Buffers, t.maxBacklog, accepted)
	e.queue.Open(limits)
	e.gate = backlog.Gate{Pauses: &e.queue.Pauses, Limit: t.maxRetained, Clock: func() time.Duration { return w.now }}
	e.session = messaging.New(messaging.Config{
		Limits: limits, LendFrom: t.lendFrom, Fetches: t.lendFrom > 0, PeerTimeout: peerTimeout, Heartbeat: peerTimeout,
		StallTimeout: stallTimeout, AllowMutualPause: t.allowMutualPause,
	}, w.shared, e, &e.queue, &e.gate, new(messaging.Counters), p)
	w.ends = append(w.ends, e)
	return e
}

func (e *end) fatalf(format string, args ...any) {
	e.world.t.Helper()
	e.world.t.Fatalf("%s at %v, with %+v: %s", e.name, e.world.now, e.terms, fmt.Sprintf(format, args...))
}

func (e *end) Wake()         { e.scheduled = true }
func (e *end) Schedule()     { e.scheduled = true }
func (e *end) OnLoop() bool  { return e.onLoop }
func (e *end) Yield()        {}
func (e *end) Refused(error) {}

func (e *end) CloseRequested() { e.fatalf("was asked to close") }

func (e *end) GiveWay() bool {
	if e.wakes {
		e.parts, e.scheduled = append(e.parts, e.peer.delivered), true
	}
	return e.wakes
}

func (e *end) Failed(err error) {
	if e.failure == nil {
		e.failure, e.scheduled = err, true
	}
}

func (e *end) Message(message []byte) {
	if p := e.peer; e.peerClosed || p.delivered == len(p.sent) || !bytes.Equal(message, p.sent[p.delivered]) {
		e.fatalf("got %d bytes that are not message %d", len(message), p.delivered)
	}
	if e.gate.Any() && !e.ended {
		e.fatalf("got a message while paused")
	}
	if e.peer.delivered++; e.onMessage != nil {
		e.onMessage(message)
	}
}

func (e *end) PeerClosed() {
	if e.peerClosed || !e.peer.closing || e.peer.delivered < len(e.peer.sent) {
		e.fatalf("was told of a close after %d of %d messages", e.peer.delivered, len(e.peer.sent))
	}
	e.peerClosed = true
}

// payload is different at every offset and for every message.
func (e *end) payload(size int) []byte {
	var key [32]byte
	copy(key[:], fmt.Sprint(e.name, len(e.sent)))
	b := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(b)
	return b
}

func (e *end) send(size int) error {
	message := e.payload(size)
	return e.took(message, e.queue.Send(bytes.Clone(message)))
}

// post sends a message as a header and the slices of a region.
func (e *end) post(size, slices int) error {
	message, random := e.payload(size), e.world.random
	region, op := device.NewRegion(append(bytes.Clone(message), 0), 0), backlog.NewOp(path.Send)
	header := random.IntN(min(size, 300) + 1)
	for at := header; at < size; slices-- {
		n := size - at
		if slices > 1 {
			n = random.IntN(n + 1)
		}
		op.Local, at = append(op.Local, path.Slice{Region: region, Offset: at, Length: n}), at+n
	}
	finished := false
	op.Done = func(err error) {
		if finished || (err != nil && !e.ended) {
			e.fatalf("an op was done twice, or failed on a live connection: %v", err)
		}
		finished, e.unfinished = true, e.unfinished-1
		// The memory is the application's again.
		clear(region.Bytes())
	}
	err := e.took(message, e.queue.Post(backlog.Request{Op: op, Header: bytes.Clone(message[:header])}))
	if err == nil {
		e.unfinished++
	}
	return err
}

func (e *end) took(message []byte, err error) error {
	if err == nil {
		e.sent = append(e.sent, message)
	} else if !errors.Is(err, cause.ErrBacklogFull) && !errors.Is(err, cause.ErrClosed) {
		e.fatalf("send: %v", err)
	}
	return err
}

func (e *end) retain(message []byte) {
	e.gate.Retain(len(message))
	kept, retention := e.session.Retain(message)
	e.retained = append(e.retained, retained{kept, bytes.Clone(message), retention})
}

func (e *end) releaseAll() {
	for _, r := range e.retained {
		if !bytes.Equal(r.bytes, r.want) {
			e.fatalf("a retained message has changed")
		}
		r.retention.Free(e.world.shared)
		r.retention.Unpin()
		e.gate.Release(len(r.bytes))
	}
	e.retained, e.scheduled = nil, true
}

func (e *end) resume() {
	e.queue.Clear(backlog.Paused)
	e.scheduled = true
}

func (e *end) close() {
	e.queue.Refuse(cause.ErrClosed)
	e.closing, e.scheduled = true, true
}

// turn is what package conn does with a session. A callback that does not return
// cuts it short, as runtime.Goexit in a nested layer would.
func (e *end) turn() {
	e.scheduled, e.onLoop = false, true
	defer func() {
		if value := recover(); value == errCallback { //nolint:errorlint // It is a panic's value.
			e.scheduled = true
		} else if value != nil {
			panic(value)
		}
		e.onLoop = false
	}()
	if e.queue.Settle(); !e.queue.RunCallbacks() || e.ended {
		return
	}
	if e.failure == nil {
		e.deliver()
		e.drained = e.session.Send(e.closing)
	}
	if e.failure != nil || e.drained {
		e.finish()
	}
}

// deliver reports whether the turn's budget was enough.
func (e *end) deliver() bool {
	e.gate.BeginTurn()
	e.session.Deliver()
	e.scheduled = e.scheduled || e.gate.OutOfTime()
	return !e.gate.OutOfTime()
}

func (e *end) finish() {
	failure := e.failure
	if e.ended, e.onMessage = true, nil; failure == nil {
		failure = cause.ErrClosed
	}
	e.queue.Refuse(cause.ErrClosed)
	e.queue.Detach()
	e.pipe.destroy(failure)
	e.gate.End()
	for !e.deliver() {
		continue
	}
	for !e.queue.Discard(failure) || !e.queue.RunCallbacks() {
		continue
	}
	e.session.Close()
}

// step runs one turn or moves one frame, and reports false if nothing could be done.
// Only an end that was asked for gets a turn, so a lost wake-up shows as a hang.
func (w *world) step() bool {
	start := w.random.IntN(2 * len(w.ends))
	for i := range 2 * len(w.ends) {
		choice := (start + i) % (2 * len(w.ends))
		if e := w.ends[choice/2]; choice%2 == 0 && e.scheduled {
			e.turn()
		} else if choice%2 == 0 || !e.pipe.carry() {
			continue
		}
		if used := w.shared.Reassembly.Used(); used > w.limit {
			w.t.Fatalf("reassembly holds %d bytes of %d", used, w.limit)
		}
		return true
	}
	return false
}

// run does all that can be done for a time.
func (w *world) run(d time.Duration) {
	for until := w.now + d; ; w.tick() {
		for steps := 0; w.step(); steps++ {
			if steps == 1e6 {
				w.t.Fatal("the ends are busy for ever")
			}
		}
		if w.now >= until {
			return
		}
	}
}

func (w *world) tick() {
	w.now += tick
	for _, e := range w.ends {
		if e.ended || e.failure != nil {
			continue
		}
		e.queue.Tick()
		if err := e.session.Tick(tick); err != nil {
			e.Failed(err)
		}
	}
}

// closeAll ends every connection gracefully, and checks that nothing is left over.
func (w *world) closeAll() {
	w.t.Helper()
	for _, e := range w.ends {
		e.onMessage, e.pipe.rate, e.pipe.delay = nil, 0, 0
		e.releaseAll()
		e.resume()
		e.close()
	}
	w.run(2 * peerTimeout)
	for _, e := range w.ends {
		switch {
		case !e.ended:
			e.fatalf("the close hangs")
		case e.failure == nil && (e.delivered < len(e.sent) || !e.peerClosed):
			e.fatalf("closed cleanly after %d of %d messages", e.delivered, len(e.sent))
		case e.unfinished > 0 || e.pipe.held > 0 || e.pipe.pins != 0 || e.queue.Totals().Backlog > 0:
			e.fatalf("left %d ops, %d frames, %d pins and a backlog of %d", e.unfinished, e.pipe.held, e.pipe.pins, e.queue.Totals().Backlog)
		}
	}
	if used := w.shared.Reassembly.Used(); used > 0 || w.shared.Reassembly.Contended() {
		w.t.Fatalf("reassembly still holds %d bytes, or a place in line", used)
	}
}
