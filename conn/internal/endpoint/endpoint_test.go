package endpoint

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/internal/cause"
)

var schedules = flag.Uint64("schedules", 200, "the number of random schedules")

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// Whatever the paths and the applications do, messages arrive whole, once and in
// order, memory stays within its limits and comes back, and a connection whose path
// works ends cleanly.
func TestRandomSchedules(t *testing.T) {
	for seed := range *schedules {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			w := newWorld(t, seed, 30_000<<(seed%4))
			r := w.random
			for range 1 + r.IntN(3) {
				w.connect(terms{
					frameBody: pick(r, 1012, 4084), window: pick(r, 1, 2, 8, 64), maxBacklog: pick(r, 1, 5000, 100_000),
					maxRetained: pick(r, 1, 20_000), allowMutualPause: true,
				})
			}
			harmed := map[*end]bool{}
			for _, e := range w.ends {
				e.onMessage = e.reactAtRandom
				if r.IntN(4) == 0 {
					e.endpoint.Parts = e
				}
			}
			for range 150 {
				e := pick(r, w.ends...)
				if r.IntN(400) == 0 {
					harmed[e], harmed[e.peer] = true, true
					pick(r, func() { e.Lost(errCut) }, func() { e.pipe.silent = true })()
				} else {
					e.actAtRandom()
				}
			}
			w.closeAll()
			for _, e := range w.ends {
				if errors.Is(e.failure, cause.ErrProtocol) || (e.failure != nil && !harmed[e]) {
					e.fatalf("failed: %v", e.failure)
				}
			}
		})
	}
}

func (e *end) randomSize() int {
	r, frame := e.world.random, e.terms.frameBody
	return pick(r, 0, r.IntN(100), r.IntN(100), frame-6+r.IntN(12), r.IntN(4*frame), r.IntN(e.world.limit), e.world.limit)
}

func (e *end) actAtRandom() {
	w, r := e.world, e.world.random
	choice := r.IntN(100)
	switch {
	case choice < 2:
		for range 100 {
			_ = e.send(r.IntN(20))
		}
	case choice < 25:
		_ = e.send(e.randomSize())
	case choice < 35:
		_ = e.post(e.randomSize(), pick(r, 1, 3, 40))
	case choice < 39:
		e.backlog.Set(Paused)
	case choice < 46:
		e.resume()
	case choice < 53:
		e.releaseAll()
	case choice < 56 && e.terms.window >= 8:
		// With fewer credits, a delay would bring the path below the minimum rate.
		e.pipe.delay = pick(r, 0, tick, peerTimeout/5)
	case choice < 57:
		e.close()
	case choice < 67:
		w.run(pick(r, tick, tick, peerTimeout))
	default:
		for range r.IntN(30) {
			w.step()
		}
	}
	backlog, most := e.backlog.Totals().Backlog, e.terms.maxBacklog+2*(w.limit*5/4+3000)
	if backlog > most {
		e.fatalf("the backlog is %d bytes", backlog)
	}
}

func (e *end) reactAtRandom(message []byte) {
	r := e.world.random
	if r.IntN(4) == 0 {
		e.retain(message)
	}
	if r.IntN(3) == 0 {
		_ = e.send(min(e.randomSize(), len(message)))
	}
	switch r.IntN(20) {
	case 0:
		e.backlog.Set(Paused)
	case 1:
		panic(errCallback)
	}
}

func TestSilentPeerIsNoticedWithinTheTimeout(t *testing.T) {
	for seed := range uint64(20) {
		w := newWorld(t, seed, 1<<20)
		client, server := w.connect(plain)
		w.run(time.Duration(seed) * 7 * tick)
		_ = client.send(10)
		w.run(0)
		client.pipe.silent = true
		w.run(peerTimeout - 2*tick)
		if server.failure != nil {
			t.Fatalf("failed early: %v", server.failure)
		}
		w.run(2 * tick)
		if !errors.Is(server.failure, cause.ErrPeerSilent) {
			t.Fatalf("after the timeout: %v", server.failure)
		}
		w.closeAll()
	}
}

func TestMessageAtTheMinimumRateOutlastsEveryTimeout(t *testing.T) {
	w := newWorld(t, 1, 1<<20)
	client, server := w.connect(plain)
	client.pipe.rate, server.pipe.rate = minRate*5/4, minRate*5/4
	// Another message waits for the memory all the while.
	other, _ := w.connect(plain)
	_ = client.send(1 << 20)
	w.run(time.Second)
	_ = other.send(1 << 20)
	w.run(90 * time.Second)
	if client.delivered != 1 || other.delivered != 1 || client.failure != nil {
		t.Fatalf("delivered %d and %d: %v, %v", client.delivered, other.delivered, client.failure, server.failure)
	}
	w.closeAll()
}

func TestPeerBelowTheMinimumRateIsDroppedOnlyWhenOthersWait(t *testing.T) {
	w := newWorld(t, 1, 1<<20)
	slow, holder := w.connect(plain)
	quick, _ := w.connect(plain)
	slow.pipe.rate = minRate / 4
	_ = slow.send(1 << 20)
	w.run(4 * stallTimeout)
	if holder.failure != nil {
		t.Fatalf("dropped with nobody waiting: %v", holder.failure)
	}
	_ = quick.send(100_000)
	w.run(stallTimeout)
	if !errors.Is(holder.failure, cause.ErrStalled) || quick.delivered != 1 {
		t.Fatalf("the slow peer got %v, and %d messages of the other were delivered", holder.failure, quick.delivered)
	}
	w.closeAll()
}

func TestMutualPauseEndsTheConnectionUnlessItIsAllowed(t *testing.T) {
	for _, allowed := range []bool{false, true} {
		w, pausing := newWorld(t, 1, 1<<20), plain
		pausing.allowMutualPause = allowed
		client, server := w.connect(pausing)
		for _, e := range w.ends {
			e.backlog.Set(Paused)
			_ = e.send(100_000)
		}
		w.run(2 * stallTimeout)
		err := errors.Join(client.failure, server.failure)
		if allowed != (err == nil) || (!allowed && !errors.Is(err, cause.ErrStalled)) {
			t.Errorf("allowed %v: got %v", allowed, err)
		}
		w.closeAll()
	}
}
