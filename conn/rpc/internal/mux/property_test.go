package mux

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"
)

var schedules = flag.Int("schedules", 80, "how many seeded schedules TestRandomSchedules runs")

// noise is what messages are cut from, each at an offset of its own.
var noise = func() []byte {
	b := make([]byte, 2<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// script is the messages of one direction of a call, and how far they have come.
type script struct {
	messages   [][]byte
	sent, read int
	ended      bool
}

func newScript(r *rand.Rand, largest int) *script {
	s := new(script)
	for range oneOf(r, 0, 1, 3, 10, 40) {
		size := min(largest, r.IntN(1<<oneOf(r, 0, 6, 6, 12, 15, 17, 20)))
		s.messages = append(s.messages, noise[r.IntN(1<<20):][:size])
	}
	return s
}

func (s *script) next() []byte {
	if s.sent == len(s.messages) {
		return nil
	}
	s.sent++
	return s.messages[s.sent-1]
}

func (s *script) done() bool { return s.ended && s.read == len(s.messages) }

// exchange is a call with both its ends.
type exchange struct {
	client, server *flow
	up, down       *script
	// cut means that it was cancelled, or ran out of memory.
	cut, exhausted bool
}

func newExchange(t *testing.T, r *rand.Rand, largest int) *exchange {
	x := &exchange{up: newScript(r, largest), down: newScript(r, largest)}
	side := func(out, in *script) *flow {
		longest := oneOf(r, 1, time.Millisecond, 50*time.Millisecond)
		f := &flow{next: out.next, deaf: r.IntN(8) == 0, ended: func() { in.ended = true }}
		f.pause = func() time.Duration { return time.Duration(r.Int64N(int64(longest))) }
		f.read = func(message []byte) {
			if in.read == len(in.messages) || !bytes.Equal(message, in.messages[in.read]) {
				t.Fatalf("message %d of call %d came with %d wrong bytes", in.read, f.call.ID, len(message))
			}
			in.read++
		}
		f.exhausted = func() {
			x.cut, x.exhausted = true, true
			f.cancel()
		}
		return f
	}
	x.client, x.server = side(x.up, x.down), side(x.down, x.up)
	return x
}

// Every call makes progress, no limit is passed, and nothing is reordered within a call.
func TestRandomSchedules(t *testing.T) {
	for seed := range uint64(*schedules) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { playSchedule(t, rand.New(rand.NewPCG(seed, 0))) })
	}
}

func playSchedule(t *testing.T, r *rand.Rand) {
	const roomy = 1 << 30
	w, limit := &world{t: t}, oneOf(r, 2<<20, 4<<20, 16<<20, roomy)
	server, largest := NewBudget(limit, true), min(limit/4, 1<<20)
	var (
		all     []*exchange
		ends    []*end
		budgets = []*Budget{server}
	)
	for range 1 + r.IntN(3) {
		c := &cable{
			rate: oneOf(r, 2.5e6, 1e8, 5e9), delay: oneOf(r, 5*time.Microsecond, time.Millisecond, 40*time.Millisecond),
			backlog: oneOf(r, 1, 100_000, roomy), maxFrame: oneOf(r, 8<<10, 64<<20), lendFrom: oneOf(r, 0, 64<<10),
		}
		budgets = append(budgets, NewBudget(limit, false))
		a, b := w.connect(c, budgets[len(budgets)-1], server)
		first := len(all)
		b.accept = func(id uint64) *flow { return all[first+int(id)].server }
		for id := range uint64(1 + r.IntN(8)) {
			x, start := newExchange(t, r, largest), time.Duration(r.IntN(20))*time.Millisecond
			all = append(all, x)
			w.after(start, func() { a.open(id, x.client) })
			if r.IntN(6) == 0 {
				x.cut = true
				w.after(start+time.Duration(r.IntN(1<<r.IntN(30))), x.client.cancel)
			}
		}
		w.after(time.Duration(r.IntN(1e9)), func() { c.rate, c.delay = oneOf(r, 2.5e6, 1e9), oneOf(r, time.Microsecond, 20*time.Millisecond) })
		ends = append(ends, a, b)
	}
	run := func() {
		for len(w.events) > 0 && !t.Failed() {
			w.runFor(w.events[0].at - w.now)
			// A message that holds the reserve may finish whatever is held, in up to twice its size.
			if server.Held() > limit+2*largest {
				t.Fatalf("at %v the server holds %d bytes, and its limit is %d", w.now, server.Held(), limit)
			}
			for _, e := range ends {
				if e.largest > e.cable.maxFrame || e.pacer.inFlight() > 2*MaxFlight+maxPiece {
					t.Fatalf("at %v a frame had %d bytes, and %d are in flight", w.now, e.largest, e.pacer.inFlight())
				}
			}
		}
	}

	// Calls that are not read hold up no other, as long as they leave some memory.
	run()
	for i, x := range all {
		if limit == roomy && (x.exhausted || !x.cut && (!x.server.deaf && !x.up.done() || !x.client.deaf && !x.down.done())) {
			t.Fatalf("call %d is stuck beside calls that are not read", i)
		}
		for _, f := range []*flow{x.client, x.server} {
			f.deaf = false
			if f.end != nil {
				f.wakeReader()
			}
		}
	}
	run()
	for i, x := range all {
		if !x.cut && (!x.up.done() || !x.down.done()) {
			t.Fatalf("call %d has read %d of %d and %d of %d messages", i, x.up.read, len(x.up.messages), x.down.read, len(x.down.messages))
		}
		x.client.cancel()
	}
	run()
	for _, b := range budgets {
		if b.Held() != 0 || b.whole.Load() != 0 || b.holder != nil || b.queue.Len() > 0 {
			t.Errorf("a budget ends with %d bytes, %d of them whole, or with its reserve taken", b.Held(), b.whole.Load())
		}
	}
	for _, e := range ends {
		if e.Len()+e.ready.Len()+e.starved.Len()+e.owing.Len()+e.waiting.Len()+e.woken != 0 {
			t.Errorf("an end still knows of calls")
		}
	}
}
