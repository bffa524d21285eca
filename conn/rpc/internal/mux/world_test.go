package mux

import (
	"bytes"
	"container/heap"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// world is a clock, and what is to happen by it.
type world struct {
	t      *testing.T
	now    time.Duration
	events events
	serial int
}

type event struct {
	at     time.Duration
	serial int
	run    func()
}

type events []event

func (e *events) Len() int      { return len(*e) }
func (e *events) Swap(i, j int) { (*e)[i], (*e)[j] = (*e)[j], (*e)[i] }
func (e *events) Push(x any)    { *e = append(*e, x.(event)) }

func (e *events) Less(i, j int) bool {
	a, b := (*e)[i], (*e)[j]
	return a.at < b.at || a.at == b.at && a.serial < b.serial
}

func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

func (w *world) after(d time.Duration, run func()) {
	w.serial++
	heap.Push(&w.events, event{w.now + d, w.serial, run})
}

// runFor returns early if nothing is left to happen.
func (w *world) runFor(d time.Duration) {
	end := w.now + d
	for len(w.events) > 0 && w.events[0].at <= end && !w.t.Failed() {
		e := heap.Pop(&w.events).(event)
		w.now = e.at
		e.run()
	}
	w.now = end
}

// cable describes both directions of a link.
type cable struct {
	// rate is in bytes a second, and delay is one way.
	rate  float64
	delay time.Duration
	// backlog is how many unsent bytes make the link full.
	backlog            int
	maxFrame, lendFrom int
}

// end is a Mux with its link, and the application above it.
type end struct {
	Mux
	*world
	cable *cable
	peer  *end
	// Its clock starts at epoch, and gains drift of the time that passes.
	epoch time.Duration
	drift float64
	// idleAt is when the link will have sent all that it has, and arrivesAt when that arrives.
	idleAt, arrivesAt time.Duration
	unsent, largest   int
	// accept returns the flow of a call that has begun to arrive.
	accept func(id uint64) *flow
}

func (w *world) connect(c *cable, client, server *Budget) (a, b *end) {
	a, b = &end{world: w, cable: c}, &end{world: w, cable: c, epoch: time.Hour, drift: 50e-6}
	a.peer, b.peer = b, a
	a.Init(Config{Conn: (*link)(a), Budget: client, MaxFrame: c.maxFrame, LendFrom: c.lendFrom})
	b.Init(Config{Conn: (*link)(b), Budget: server, MaxFrame: c.maxFrame, LendFrom: c.lendFrom})
	return a, b
}

type link end

func (l *link) Full() bool         { return l.unsent >= l.cable.backlog }
func (l *link) Wake()              { l.after(0, l.Poll) }
func (l *link) Now() time.Duration { return l.epoch + l.now + time.Duration(l.drift*float64(l.now)) }

func (l *link) Send(frame []byte) {
	frame = bytes.Clone(frame)
	l.largest = max(l.largest, len(frame))
	l.unsent += len(frame)
	l.idleAt = max(l.idleAt, l.now) + time.Duration(float64(len(frame))/l.cable.rate*float64(time.Second))
	l.arrivesAt = max(l.arrivesAt, l.idleAt+l.cable.delay)
	l.after(l.idleAt-l.now, func() {
		full := l.Full()
		l.unsent -= len(frame)
		if full && !l.Full() {
			l.Poll()
		}
	})
	l.after(l.arrivesAt-l.now, func() { l.peer.receive(frame) })
}

func (e *end) receive(frame []byte) {
	var a Arrival
	err := e.Receive(frame, &a)
	if err != nil {
		e.t.Fatalf("at %v: %v", e.now, err)
	}
	if a.Kind == 0 {
		return
	}
	if a.Call == nil {
		f := e.accept(a.ID)
		f.end = e
		e.Accept(&f.call, &a, f)
	}
	a.Call.Owner.(*flow).arrived(&a)
	a.Buffer.Free()
}

// flow is one end of a stream, whose application sends a message whenever the last has left.
type flow struct {
	*end
	call Call
	// next returns a message to send, or nil. read gets each that arrives.
	next func() []byte
	read func([]byte)
	// pause is how long the application takes to come back, and nil means no time.
	pause            func() time.Duration
	ended, exhausted func()
	deaf, reading    bool
}

func (e *end) open(id uint64, f *flow) *flow {
	f.end = e
	e.Open(&f.call, id, f)
	e.Send(&f.call, &Message{Kind: wire.KindCall, Flags: wire.IsStream})
	f.later(f.send)
	return f
}

func (f *flow) later(run func()) {
	var pause time.Duration
	if f.pause != nil {
		pause = f.pause()
	}
	f.after(pause, run)
}

func (f *flow) send() {
	for f.call.open && f.next != nil {
		message := f.next()
		if message == nil {
			f.next = nil
			f.Send(&f.call, &Message{Kind: wire.KindEnd})
		} else if !f.Send(&f.call, &Message{Kind: wire.KindData, Head: message[:len(message)/100], Body: message[len(message)/100:]}) {
			return
		}
	}
}

func (f *flow) Sent(kind wire.Kind) {
	if kind == wire.KindData {
		f.later(func() {
			f.Resumed(&f.call)
			f.send()
		})
	}
}

func (f *flow) arrived(a *Arrival) {
	switch {
	case a.Partial:
		f.Assemble(a, nil)
	case a.Kind == wire.KindCall:
		f.later(f.send)
	case a.Kind == wire.KindCancel:
		f.Discard(&f.call)
		f.Close(&f.call)
	case a.Kind == wire.KindEnd:
		if f.ended != nil {
			f.ended()
		}
	case a.Exhausted || !f.Store(a):
		if f.exhausted == nil {
			f.t.Fatalf("at %v: the budget is exhausted", f.now)
		}
		f.exhausted()
	default:
		f.wakeReader()
	}
}

func (f *flow) wakeReader() {
	if f.deaf || f.reading {
		return
	}
	f.reading = true
	f.later(func() {
		chunk, ok := f.Read(&f.call)
		for message, more := chunk.Next(); more; message, more = chunk.Next() {
			f.read(message)
		}
		f.reading = false
		if ok {
			f.wakeReader()
		}
	})
}

func (f *flow) cancel() {
	if !f.call.open {
		return
	}
	started := f.call.Started()
	f.Discard(&f.call)
	f.Close(&f.call)
	if started {
		f.SendNow(wire.Header{Kind: wire.KindCancel, ID: f.call.ID}, nil)
	}
}
