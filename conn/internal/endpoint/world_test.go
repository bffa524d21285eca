package endpoint

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/bulk"
	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
	"github.com/rdmareactor/rdmareactor/conn/internal/flow"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/device"
	"github.com/rdmareactor/rdmareactor/internal/loop"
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
	allowMutualPause                           bool
}

var plain = terms{frameBody: 1012, window: 4, maxBacklog: 1 << 20, maxRetained: 1 << 20}

// world is connections whose ends share one loop's memory, on a clock of its own.
type world struct {
	t      *testing.T
	random *rand.Rand
	shared *Shared
	limit  int
	now    time.Duration
	ends   []*end
}

func newWorld(t *testing.T, seed uint64, maxReassembly int) *world {
	w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), limit: maxReassembly}
	l, err := loop.New(loop.Config{Simulator: w})
	if err != nil {
		t.Fatal(err)
	}
	w.shared = &Shared{loop: l, buffers: &bulk.Cache{OnFirstIdle: func() {}}, reassembly: flow.NewReassembly(maxReassembly), totals: new(tracing.Counters)}
	return w
}

// The world is its loop's simulator. That loop only notes who has asked for a turn.

func (w *world) Attach(*loop.Loop) *rand.Rand                { return w.random }
func (w *world) Now() time.Time                              { return time.Unix(0, 0).Add(w.now) }
func (*world) Go(func())                                     { panic("there are no workers") }
func (*world) AfterFunc(context.Context, func()) func() bool { panic("there are no contexts") }
func (*world) RunUntil(func() bool)                          { panic("nothing waits") }

// end is one side of a connection, with the application that uses it.
type end struct {
	world    *world
	name     string
	terms    terms
	peer     *end
	pipe     *pipe
	job      loop.Job
	backlog  Backlog
	endpoint *Endpoint

	scheduled, closing, drained, ending, ended bool
	failure                                    error

	// sent holds the messages that were taken, of which the peer has had delivered.
	sent      [][]byte
	delivered int
	// unfinished counts the ops whose Done is still due.
	unfinished int
	retained   []retained
	peerClosed bool
	// parts is what has come of a message that is delivered in them.
	parts []byte
	// onMessage is the rest of the application.
	onMessage func(message []byte)
}

type retained struct {
	*Retained
	want []byte
}

func (w *world) connect(t terms) (dialler, acceptor *end) {
	dialler, acceptor = w.newEnd(t, false), w.newEnd(t, true)
	dialler.peer, acceptor.peer = acceptor, dialler
	return dialler, acceptor
}

// newEnd puts a pipe in the place of an endpoint's layers.
func (w *world) newEnd(t terms, accepted bool) *end {
	e := &end{world: w, name: fmt.Sprint("end ", len(w.ends)), terms: t}
	e.pipe = &pipe{end: e, credits: t.window}
	limits := &Limits{Device: new(verbs.DeviceInfo), MaxMessage: w.limit, FrameBody: t.frameBody}
	e.job.Init(w.shared.loop, loop.Flush, func() { e.scheduled = true })
	e.backlog.Init(w.shared, BacklogConfig{Job: &e.job, Limit: t.maxBacklog, Answers: accepted, Refused: func(error) {}})
	e.backlog.Open(limits)
	e.endpoint = New(&Config{MaxRetained: t.maxRetained, StallTimeout: stallTimeout, AllowMutualPause: t.allowMutualPause}, e, &e.backlog, new(Counters))
	e.endpoint.OnMessage, e.endpoint.limits, e.endpoint.layer, e.endpoint.qp = e.receive, limits, e.pipe, &QP{sending: true}
	e.endpoint.liveness = newLiveness(peerTimeout, peerTimeout)
	w.ends = append(w.ends, e)
	return e
}

func (e *end) fatalf(format string, args ...any) {
	e.world.t.Helper()
	e.world.t.Fatalf("%s at %v, with %+v: %s", e.name, e.world.now, e.terms, fmt.Sprintf(format, args...))
}

func (*end) CallbackFailed(error) {}
func (*end) Writable()            {}
func (*end) PathChanged(bool)     {}
func (e *end) CloseUnasked()      { e.fatalf("was closed unasked") }

func (e *end) PeerDraining(bool) bool {
	e.fatalf("was asked to close")
	return true
}

func (e *end) PeerClosed(bool) bool {
	if e.peerClosed || !e.peer.closing || e.peer.delivered < len(e.peer.sent) {
		e.fatalf("was told of a close after %d of %d messages", e.peer.delivered, len(e.peer.sent))
	}
	e.peerClosed = true
	return true
}

func (e *end) Fire(event fsm.Event, err error) {
	if event == fsm.Drain {
		e.drained = true
	} else {
		e.Lost(err)
	}
}

func (e *end) Lost(err error) {
	if e.failure == nil {
		e.failure, e.scheduled, e.endpoint.qp.sending = err, true, false
	}
}

func (e *end) receive(message []byte) {
	p := e.peer
	if e.peerClosed || p.delivered == len(p.sent) || !bytes.Equal(message, p.sent[p.delivered]) {
		e.fatalf("got %d bytes that are not message %d", len(message), p.delivered)
	}
	if e.backlog.Any() && !e.ending {
		e.fatalf("got a message while paused")
	}
	p.delivered++
	if e.onMessage != nil {
		e.onMessage(message)
	}
}

func (e *end) ReceivePart(part Part) {
	if len(part) == 0 || e.backlog.Any() && !e.ending {
		e.fatalf("got an empty part, or one while paused")
	}
	e.parts = append(e.parts, part...)
	if e.endpoint.partsLeft == 0 {
		// A part is never the application's to retain, or to panic on.
		react := e.onMessage
		e.onMessage = nil
		e.receive(e.parts)
		e.onMessage, e.parts = react, nil
	}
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
	return e.took(message, e.backlog.Send(bytes.Clone(message)))
}

// post sends a message as a header and the slices of a region.
func (e *end) post(size, slices int) error {
	message, random := e.payload(size), e.world.random
	region, op := device.NewRegion(append(bytes.Clone(message), 0), 0), NewOp(Send)
	header := random.IntN(min(size, 300) + 1)
	for at := header; at < size; slices-- {
		n := size - at
		if slices > 1 {
			n = random.IntN(n + 1)
		}
		op.Local, at = append(op.Local, Slice{Region: region, Offset: at, Length: n}), at+n
	}
	finished := false
	op.Done = func(err error) {
		if finished || (err != nil && !e.ending) {
			e.fatalf("an op was done twice, or failed on a live connection: %v", err)
		}
		finished, e.unfinished = true, e.unfinished-1
		// The memory is the application's again.
		clear(region.Bytes())
	}
	err := e.took(message, e.backlog.Post(Request{Op: op, Header: bytes.Clone(message[:header])}))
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
	r := retained{new(Retained), bytes.Clone(message)}
	e.endpoint.Retain(message, r.Retained)
	e.retained = append(e.retained, r)
}

func (e *end) releaseAll() {
	for _, r := range e.retained {
		if !bytes.Equal(r.Bytes, r.want) {
			e.fatalf("a retained message has changed")
		}
		r.Release()
	}
	e.retained = nil
}

func (e *end) resume() {
	e.backlog.Clear(Paused)
	e.scheduled = true
}

func (e *end) close() {
	e.backlog.Refuse(cause.ErrClosed)
	e.endpoint.SetState(fsm.Draining)
	e.closing, e.scheduled = true, true
}

// turn is what package conn does with an endpoint. A callback that does not return
// cuts it short, as runtime.Goexit in a nested layer would.
func (e *end) turn() {
	e.scheduled = false
	defer func() {
		value := recover()
		if value == errCallback { //nolint:errorlint // It is a panic's value.
			e.scheduled = true
		} else if value != nil {
			panic(value)
		}
	}()
	switch {
	case !e.backlog.RunCallbacks() || e.ended:
	case e.ending:
		e.ended = e.endpoint.Finish(cmp.Or(e.failure, cause.ErrClosed))
	default:
		e.endpoint.Turn()
		if e.failure != nil || e.drained {
			e.destroy()
		}
	}
}

func (e *end) destroy() {
	e.ending, e.onMessage, e.endpoint.qp.sending = true, nil, false
	e.backlog.Refuse(cause.ErrClosed)
	e.pipe.destroy()
	e.endpoint.Destroyed()
}

// step runs one turn or moves one frame, and reports false if nothing could be done.
// Only an end that was asked for gets a turn, so a lost wake-up shows as a hang.
func (w *world) step() bool {
	w.shared.loop.Step()
	start := w.random.IntN(2 * len(w.ends))
	for i := range 2 * len(w.ends) {
		choice := (start + i) % (2 * len(w.ends))
		e := w.ends[choice/2]
		if choice%2 == 0 && e.scheduled {
			e.turn()
		} else if choice%2 == 0 || !e.pipe.carry() {
			continue
		}
		used := w.shared.reassembly.Used()
		if used > w.limit {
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
		e.endpoint.tick(tick)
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
		case e.unfinished > 0 || e.pipe.held > 0 || e.backlog.Totals().Backlog > 0:
			e.fatalf("left %d ops, %d frames and a backlog of %d", e.unfinished, e.pipe.held, e.backlog.Totals().Backlog)
		}
	}
	used := w.shared.reassembly.Used()
	if used > 0 || w.shared.reassembly.Contended() {
		w.t.Fatalf("reassembly still holds %d bytes, or a place in line", used)
	}
}
