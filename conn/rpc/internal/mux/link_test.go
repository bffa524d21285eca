package mux

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
)

// bench is a connection on which the test starts uploads.
type bench struct {
	*world
	*cable
	client, server *end
	// received counts the bytes of each call.
	received []int
	servers  []*flow
}

func newBench(t *testing.T, rate float64, trip time.Duration) *bench {
	return (&world{t: t}).bench(rate, trip, NewBudget(1<<30, true))
}

func (w *world) bench(rate float64, trip time.Duration, server *Budget) *bench {
	b := &bench{world: w, cable: &cable{rate: rate, delay: trip / 2, backlog: 1 << 30, maxFrame: 64 << 20, lendFrom: 64 << 10}}
	b.client, b.server = w.connect(b.cable, NewBudget(1<<30, false), server)
	b.server.accept = func(id uint64) *flow { return b.servers[id] }
	return b
}

// upload sends a message so many times, or with a negative count without end. It returns the server's end.
func (b *bench) upload(message []byte, count int) *flow {
	id := len(b.received)
	server := &flow{read: func(got []byte) { b.received[id] += len(got) }}
	b.received, b.servers = append(b.received, 0), append(b.servers, server)
	b.client.open(uint64(id), &flow{read: func([]byte) {}, next: func() []byte {
		if count == 0 {
			return nil
		}
		count--
		return message
	}})
	return server
}

// share returns how much of the link's rate arrives during a time.
func (b *bench) share(d time.Duration) float64 {
	before := b.client.pacer.confirmed
	b.runFor(d)
	return float64(b.client.pacer.confirmed-before) / d.Seconds() / b.rate
}

// delayOf returns how much longer than the link's own delay the slowest of some small calls takes to arrive.
func (b *bench) delayOf(calls int) (worst time.Duration) {
	for range calls {
		start, arrived := b.now, false
		b.upload([]byte("small"), 1).read = func([]byte) { worst, arrived = max(worst, b.now-start-b.delay), true }
		for !arrived && !b.t.Failed() {
			b.runFor(7 * time.Millisecond)
		}
	}
	return worst
}

func TestUploadsFillAnyLinkAndDelayNoSmallCall(t *testing.T) {
	for _, c := range []struct {
		rate float64
		trip time.Duration
	}{{125e3, time.Millisecond}, {2.5e6, 100 * time.Microsecond}, {25e6, 20 * time.Millisecond}, {100e6, 50 * time.Microsecond}, {100e6, 2 * time.Millisecond}, {100e6, 20 * time.Millisecond}} {
		for _, streams := range []int{1, 8} {
			t.Run(fmt.Sprint(c, streams), func(t *testing.T) {
				b, unit := newBench(t, c.rate, c.trip), max(300*time.Millisecond, time.Duration(1e6/c.rate*float64(time.Second)))
				for range streams {
					b.upload(noise[:1<<20], -1)
				}
				b.runFor(2 * unit)
				share, delay := b.share(unit), b.delayOf(10)
				most := c.trip/2 + 2*maxQueueTime + time.Duration(2*minFlight/c.rate*float64(time.Second))
				if share < 0.9 || delay > most {
					t.Errorf("the uploads get %.2f of the link, and a small call waits for %v, where %v is the most", share, delay, most)
				}
				if c.trip > pieceTime && b.client.piece >= b.lendFrom {
					t.Errorf("pieces of %d bytes would be lent", b.client.piece)
				}
			})
		}
	}
}

func TestAFastShortLinkIsFilledWithAShortQueue(t *testing.T) {
	b := newBench(t, 1e9, 20*time.Microsecond)
	b.upload(noise[:1<<20], -1)
	b.runFor(2*minPeriod + 10*time.Millisecond)
	share, delay := b.share(20*time.Millisecond), b.delayOf(3)
	if share < 0.9 || delay.Seconds()*b.rate > 2*queueBytes {
		t.Errorf("the upload gets %.2f of the link, and a small call waits for %v", share, delay)
	}
	if b.client.piece < b.lendFrom {
		t.Errorf("pieces of %d bytes are not lent", b.client.piece)
	}
}

// A busy receiver answers late whenever bytes come with the mark.
func TestAShortTripIsMeasuredWithoutBytes(t *testing.T) {
	const empty, loaded = 20 * time.Microsecond, 400 * time.Microsecond
	var (
		p   Pacer
		now time.Duration
	)
	for range 2 * loneMarks {
		trip := empty
		if p.mayCarry() {
			p.Sent(initialFlight)
			trip = loaded
		}
		p.Mark(now)
		now += trip
		p.Confirm(now, now-empty/2)
	}
	if p.trip != empty || !p.mayCarry() {
		t.Errorf("the round trip is %v, and bytes may go: %v", p.trip, p.mayCarry())
	}
}

func TestPacingFollowsALinkThatChanges(t *testing.T) {
	b := newBench(t, 50e6, 100*time.Microsecond)
	b.upload(noise[:1<<20], -1)
	b.runFor(time.Second)
	b.delay = 15 * time.Millisecond
	b.runFor(2 * time.Second)
	share := b.share(time.Second)
	b.rate, b.delay = 2.5e6, 50*time.Microsecond
	b.runFor(20 * time.Second)
	delay := b.delayOf(10)
	if share < 0.9 || delay > 10*time.Millisecond {
		t.Errorf("a longer link is used to %.2f, and on a slower one a small call waits for %v", share, delay)
	}
}

func TestALongLinkIsFilledWithinAFewRoundTrips(t *testing.T) {
	const trip = 20 * time.Millisecond
	b := newBench(t, 400e6, trip)
	b.upload(noise[:1<<20], -1)
	b.runFor(15 * trip)
	share := b.share(5 * trip)
	if share < 0.9 {
		t.Errorf("the upload gets %.2f of the link", share)
	}
}

func TestBulkBothWaysBuildsNoQueue(t *testing.T) {
	for _, c := range []struct {
		rate float64
		trip time.Duration
	}{{2e6, time.Millisecond}, {2.5e6, time.Millisecond}, {3e6, time.Millisecond}, {25e6, time.Millisecond}, {25e6, 20 * time.Millisecond}} {
		b := newBench(t, c.rate, c.trip)
		b.upload(noise[:1<<20], -1).next = func() []byte { return noise[:1<<20] }
		b.runFor(5 * time.Second)
		before := b.server.pacer.confirmed
		up := b.share(4 * time.Second)
		down, delay := float64(b.server.pacer.confirmed-before)/4/c.rate, b.delayOf(10)
		if min(up, down) < 0.6 || up+down < 1.6 || delay > 2*c.trip+5*maxQueueTime {
			t.Fatalf("%v: the two get %.2f and %.2f of the link, and a small call waits for %v", c, up, down, delay)
		}
	}
}

func TestThousandsOfStreamsGetEqualShares(t *testing.T) {
	for _, size := range []int{200, 5000} {
		b := newBench(t, 100e6, 100*time.Microsecond)
		for range 5000 {
			b.upload(noise[:size], -1)
		}
		b.runFor(300 * time.Millisecond)
		total := 0
		for _, n := range b.received {
			total += n
		}
		mean := total / len(b.received)
		slowest := slices.Min(b.received)
		if 2*slowest < mean || mean == 0 {
			t.Errorf("with messages of %d bytes, the slowest stream has sent %d bytes and the mean is %d", size, slowest, mean)
		}
	}
}

func TestLargeRequestsDoNotAllFinishLast(t *testing.T) {
	const calls, size = 4, 1 << 20
	b := newBench(t, 25e6, time.Millisecond)
	for id := range uint64(calls) {
		b.servers = append(b.servers, &flow{})
		f := &flow{end: b.client}
		b.client.Open(&f.call, id, f)
		b.client.Send(&f.call, &Message{Kind: wire.KindCall, Body: noise[:size]})
	}
	b.runFor(time.Duration(2.5 * size / b.rate * float64(time.Second)))
	finished := 0
	for c := range b.client.Calls() {
		if !c.Sending() {
			finished++
		}
		if c.sent < size/4 {
			t.Errorf("call %d has sent only %d bytes", c.ID, c.sent)
		}
	}
	if finished != 1 {
		t.Errorf("%d requests have left in the time of two and a half", finished)
	}
}

func TestHalfReceivedMessagesAllFinish(t *testing.T) {
	const limit, size = 16 << 20, 1 << 20
	w, budget := &world{t: t}, NewBudget(limit, true)
	var all []*bench
	for range 4 {
		b := w.bench(200e6, 100*time.Microsecond, budget)
		all = append(all, b)
		for range 20 {
			b.upload(noise[:size], 2)
		}
	}
	w.runFor(time.Minute)
	for _, b := range all {
		if slices.Min(b.received) != 2*size {
			t.Errorf("the calls of a connection have sent %d", b.received)
		}
	}
}

func TestMemoryIsTakenAsBytesArrive(t *testing.T) {
	budget := NewBudget(4*wire.MaxBody, true)
	b := (&world{t: t}).bench(1e9, 0, budget)
	b.servers = []*flow{{}}
	b.server.receive(wire.Header{Kind: wire.KindCall, Flags: wire.IsStream}.Append(nil))
	b.server.receive(wire.Header{Kind: wire.KindData}.AppendSplit(nil, wire.MaxBody))
	more := append(wire.Header{Kind: wire.KindMore}.Append(nil), noise[:10_000]...)
	for arrived := 0; arrived < 2*maxContiguous; arrived += 10_000 {
		if budget.Held() > min(2*growth*arrived, max(maxContiguous, arrived+segmentSize)) {
			t.Fatalf("%d bytes take %d", arrived, budget.Held())
		}
		b.server.receive(more)
	}
}

func TestAVeryLargeMessageIsJoinedByItsReader(t *testing.T) {
	b, message, got := newBench(t, 5e9, 100*time.Microsecond), bytes.Repeat(noise[:1_000_003], 20), false
	b.upload(message, 1).read = func(whole []byte) { got = bytes.Equal(whole, message) }
	b.runFor(time.Second)
	if !got {
		t.Error("the message did not arrive as it was sent")
	}
}

func TestAWithdrawnMessageLeavesItsCallIntact(t *testing.T) {
	b := newBench(t, 2.5e6, time.Millisecond)
	b.upload(noise[:1<<20], 1)
	b.runFor(50 * time.Millisecond)
	c := b.client.calls[0]
	b.client.WithdrawData(c)
	b.client.Send(c, &Message{Kind: wire.KindData, Body: noise[:300_000]})
	b.runFor(time.Second)
	if b.received[0] != 300_000 || b.server.Account.held.Load() != 0 {
		t.Errorf("%d bytes arrived, and %d are held", b.received[0], b.server.Account.held.Load())
	}
}
