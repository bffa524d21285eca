//go:build linux

package simulated

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// An ordeal lasts for ordealSteps of ordealStep. Each of its faults ends within it, but
// for at most one.
const (
	ordealStep  = 250 * time.Millisecond
	ordealSteps = 100
)

// fault is something that goes wrong from one step to another.
type fault struct {
	kind        string
	from, until int
	strength    float64
}

// ordeal is a load and its faults, which follow from a seed alone.
type ordeal struct {
	seed      uint64
	transport verbs.Transport
	resume    time.Duration
	faults    []fault
}

func newOrdeal(seed uint64) ordeal {
	r := rand.New(rand.NewPCG(seed, 2))
	o := ordeal{seed: seed, transport: pick(r, verbs.RoCE, verbs.IWARP, verbs.IWARP), resume: pick(r, outage, outage, 3*time.Second)}
	for range 1 + r.IntN(4) {
		f := fault{from: r.IntN(ordealSteps / 2), strength: pick(r, 1, r.Float64())}
		f.kind = pick(r, "client pauses", "server pauses", "reset", "cut", "loss", "delay", "black hole", "resolver fails", "shutdown")
		f.until = f.from + 1 + r.IntN(pick(r, 10, ordealSteps/2-2))
		o.faults = append(o.faults, f)
	}
	if r.IntN(10) == 0 {
		o.faults = append(o.faults, fault{kind: pick(r, "cut", "black hole"), from: r.IntN(ordealSteps), until: 2 * ordealSteps})
	}
	return o
}

// inflict makes the world what it is to be at a step.
func (o ordeal) inflict(c *crowd, step int) {
	var link verbstest.Conditions
	active := map[string]bool{}
	for _, f := range o.faults {
		if step < f.from || step >= f.until {
			continue
		}
		active[f.kind] = true
		switch {
		case f.kind == "reset" && step == f.from:
			c.reset()
		case f.kind == "shutdown" && step == f.from:
			c.listener.ShutdownFunc(time.Hour, nil)
		case f.kind == "loss":
			link.Loss = 0.2 * f.strength
		case f.kind == "delay":
			link.Delay = time.Duration(f.strength * float64(time.Second))
		case f.kind == "black hole":
			link.BlackHole = 500
		}
	}
	c.SetConditions(c.client.rdma, c.server.rdma, link)
	c.resolverDown = active["resolver fails"]
	either(active["cut"], c.cut, c.mend)
	either(active["client pauses"], c.client.rdma.Freeze, c.client.rdma.Thaw)
	either(active["server pauses"], c.server.rdma.Freeze, c.server.rdma.Thaw)
}

func either(condition bool, then, otherwise func()) {
	if condition {
		then()
	} else {
		otherwise()
	}
}

// undergo reports which connections have delivered everything and closed cleanly. One is
// busy, one has work now and then, and one has none until the end.
func (o ordeal) undergo(t *testing.T, resume time.Duration) (survived []bool) {
	chances := []float64{1, 0.1, 0}
	c := newCrowd(t, o.seed, o.transport, len(chances), conn.Config{Resume: resume})
	load := rand.New(rand.NewPCG(o.seed, 3))
	for step := range ordealSteps {
		o.inflict(c, step)
		for n, e := range c.ends() {
			if load.Float64() < chances[n%len(chances)] || step == ordealSteps-1 {
				// A shutdown refuses some.
				_ = e.send(pick(load, 10, 10, 900, 3000))
			}
		}
		c.Advance(ordealStep)
	}
	o.inflict(c, ordealSteps)
	for _, e := range c.diallers {
		_ = e.Close()
	}
	// The peer of an end that has given up may need as long again.
	const heartbeat, closing = 15 * time.Second, 30 * time.Second
	c.within(2*(resume+heartbeat)+closing, fmt.Sprintf("all end after %+v", o), c.all(func(e *end) bool { return e.closed > 0 }))
	for _, e := range c.diallers {
		for _, end := range []*end{e, e.peer} {
			if end.err == nil && (!e.caughtUp() || !e.peer.caughtUp()) {
				t.Errorf("%v, and has lost messages; %v", end, end.peer)
			}
		}
		survived = append(survived, e.err == nil && e.peer.err == nil)
		t.Logf("with Resume %v, %v; %v", resume, e, e.peer)
	}
	return survived
}

func TestWhatSurvivesWithoutResumeSurvivesWithIt(t *testing.T) {
	var connections, without, with int
	// With the first, the listener's time runs out just as the dialler has left the old link.
	// With the second, its device gives up on a link that the dialler still waits for.
	seeds := []uint64{1033, 182}
	for n := range *schedules / 4 {
		seeds = append(seeds, *firstSeed+n)
	}
	for _, seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			o := newOrdeal(seed)
			ordinary, resuming := o.undergo(t, 0), o.undergo(t, o.resume)
			for n := range ordinary {
				connections++
				if ordinary[n] {
					without++
				}
				if resuming[n] {
					with++
				} else if ordinary[n] {
					t.Errorf("connection %d survives %+v only without Resume", n, o)
				}
			}
		})
	}
	t.Logf("of %d connections, %d have survived without Resume and %d with it", connections, without, with)
	if without < connections/4 || with <= without {
		t.Error("the faults are too hard or too easy to show anything")
	}
}
