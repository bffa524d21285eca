package simulated

import (
	"net/netip"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// onManySchedules plays one script with many timings. The world does the checking.
func onManySchedules(t *testing.T, transport verbs.Transport, script func(*world)) {
	t.Helper()
	for seed := range uint64(200) {
		w := newWorld(seed, transport, nil)
		w.play(func() { script(w) })
		w.check(t)
	}
}

// On iWARP the peer's disconnect fails the QP before its event arrives.
func TestReceivesRefusedAfterTheDisconnectDoNotSpoilACleanClose(t *testing.T) {
	onManySchedules(t, verbs.IWARP, func(w *world) {
		cfg := baseConfig()
		cfg.PrivateQueue = true
		s := w.connect(cfg, cfg)
		if s == nil {
			return
		}
		_ = w.send(s, w.content(w.chance.IntN(40_000)))
		_ = w.send(s.peer(), w.content(w.chance.IntN(40_000)))
		w.close(s)
		w.close(s.peer())
		w.await("closing", func() bool { return s.closed && s.peer().closed })
	})
}

// A listener learns of a removal through its ID alone, so Faults must not drop that.
func TestListenerOutlivesARemovalWhileEventsAreDropped(t *testing.T) {
	onManySchedules(t, verbs.RoCE, func(w *world) {
		l, m := w.serve(baseConfig()), w.machines[0]
		w.injecting = true
		w.require(m.faulty.Set(verbstest.Faults{Events: verbstest.Chances{Drop: 1}}) == nil, "bad faults")
		w.raise(m, m.devices[0], verbs.DeviceRemoved)
		w.advance(time.Second)
		w.endFaults()
		d := w.call(l, baseConfig())
		w.await("opening", func() bool { return d.session() != nil })
	})
}

func TestSimulatedReactorsDoNotOfferSharedMemory(t *testing.T) {
	node := verbstest.NewFabric(1).AddNode(verbs.RoCE, netip.MustParseAddr("192.0.2.1"))
	r, err := reactor.New(reactor.Config{Provider: node.Provider(), SharedMemory: reactor.SharedMemoryOn})
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	if (*engine.Engine)(r).Config().SharedMemory.On {
		t.Error("a busy connection would wait on a real socket")
	}
}

// On an adapter a worker creates the SRQ, so its error can come before the loop knows it.
func TestSRQThatFailsWhileItIsCreatedIsReplaced(t *testing.T) {
	for steps := range 60 {
		w := newWorld(uint64(steps), verbs.RoCE, nil)
		w.holdTo(verbstest.MLX5)
		w.play(func() {
			// The first connection keeps the CQ in use.
			shared, private := baseConfig(), baseConfig()
			shared.Reconnect, private.PrivateQueue = true, true
			l := w.serve(baseConfig())
			first := w.call(l, private)
			w.await("opening", func() bool { return first.session() != nil })
			second := w.dial(w.chance, first.process, l.addr, shared)
			for range steps {
				w.fabric.Step()
			}
			w.raise(w.machines[1], w.machines[1].devices[0], verbs.SRQError)
			w.await("opening again", func() bool { return second.session() != nil })
		})
		w.check(t)
	}
}
