//go:build linux

package simulated

import (
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/transitions"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

var (
	schedules = flag.Uint64("schedules", 500, "the number of random schedules")
	firstSeed = flag.Uint64("seed", 0, "the seed of the first")
)

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// resumeSchedule is the life of one connection, whose links break at random steps.
type resumeSchedule struct {
	*site
	random   *rand.Rand
	retained []*conn.Retained
	// aborted means that an end has, so that errors are to be expected.
	aborted bool
}

// Wherever the links break, each message arrives once and in order, the connection opens
// and closes once and cleanly, and every resource comes back.
func TestResumingOnRandomSchedules(t *testing.T) {
	client, server := quickTLS(t)
	breaks := 0
	for seed := *firstSeed; seed < *firstSeed+*schedules && !t.Failed(); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { breaks += play(t, seed, client, server, nil) })
	}
	t.Logf("%d breaks were resumed from", breaks)
	if breaks < int(*schedules) {
		t.Error("that is too few to show anything")
	}
}

func quickTLS(t *testing.T) (client, server *tls.Config) {
	client, server = bed.MutualTLS(t, ip(1).String(), ip(2).String())
	client.CurvePreferences = []tls.CurveID{tls.X25519}
	return client, server
}

func play(t *testing.T, seed uint64, clientTLS, serverTLS *tls.Config, tracers trace.TracerProvider) (breaks int) {
	r := rand.New(rand.NewPCG(seed, 1))
	transport := pick(r, verbs.RoCE, verbs.IWARP)
	s := &resumeSchedule{site: newSite(t, seed, transport, transport == verbs.RoCE && r.IntN(3) == 0), random: r}
	s.tracers = tracers
	var configs [2]conn.Config
	for i := range configs {
		// No schedule lasts as long as these times.
		configs[i] = conn.Config{
			Resume: time.Hour, CloseTimeout: time.Hour, AllowMutualPause: true, HealthyAfter: time.Second,
			MaxBacklog: pick(r, 1, 20_000, 0), MaxWindow: pick(r, 1, 4, 0), MaxRetained: pick(r, 1, 0),
		}
	}
	if r.IntN(6) == 0 {
		configs[0].TLS, configs[1].TLS = clientTLS, serverTLS
	}
	if r.IntN(4) == 0 {
		configs[1].Spread = []*reactor.Reactor{s.start(s.server), s.start(s.server)}
	}
	s.connect(configs[0], configs[1])
	ends := []*end{s.dialler, s.acceptor}
	for _, e := range ends {
		e.onMessage = func(m conn.Message) { s.react(e, m) }
	}
	for range 40 {
		s.act(pick(r, ends...))
	}
	// The close is broken too.
	s.release(ends)
	_ = pick(r, ends...).Close()
	for range r.IntN(3) {
		s.steps()
		s.harm()
	}
	s.steps()
	s.heal()
	s.check(ends)
	return len(s.dialler.breaks)
}

func (s *resumeSchedule) size() int {
	r := s.random
	return pick(r, 0, r.IntN(100), r.IntN(100), 940+r.IntN(80), r.IntN(5000), r.IntN(50_000))
}

func (s *resumeSchedule) steps() {
	for range s.random.IntN(pick(s.random, 4, 30, 150)) {
		s.Step()
	}
}

func (s *resumeSchedule) act(e *end) {
	r := s.random
	switch r.IntN(20) {
	case 0, 1, 2, 3, 4, 5:
		_ = e.send(s.size())
	case 6, 7, 8:
		s.harm()
	case 9, 10:
		s.heal()
	case 11:
		pick(r, e.Pause, e.Resume, e.Resume)()
	case 12:
		s.Advance(pick(r, time.Millisecond, 300*time.Millisecond, time.Second))
	case 13:
		if r.IntN(100) == 0 {
			s.aborted = true
			e.Abort()
		} else if r.IntN(10) == 0 {
			_ = e.Close()
		}
	default:
		s.steps()
	}
}

func (s *resumeSchedule) react(e *end, m conn.Message) {
	switch s.random.IntN(10) {
	case 0:
		s.retained = append(s.retained, m.Retain())
	case 1:
		e.Pause()
	case 2, 3, 4:
		_ = e.send(len(m.Bytes()) / 2)
	}
}

func (s *resumeSchedule) harm() {
	r := s.random
	h, addr := s.server, ip(1+r.IntN(2))
	if r.IntN(3) == 0 {
		h, addr = s.client, ip(3)
	}
	switch r.IntN(8) {
	case 0:
		s.cut()
	case 1:
		h.rdma.Raise(addr, verbs.PortDown)
	case 2:
		h.rdma.Freeze()
	case 3:
		h.rdma.Raise(addr, verbs.DeviceFatal)
	case 4:
		bed.Must(s.t, h.faulty.Set(verbstest.Faults{Calls: 0.1, Posts: 0.05, Completions: verbstest.Chances{Fail: 0.02}}))
	default:
		h.rdma.Raise(addr, verbs.QPFatal)
	}
}

func (s *resumeSchedule) heal() {
	s.mend()
	for n, h := range []host{s.server, s.server, s.client} {
		h.rdma.Thaw()
		h.rdma.Raise(ip(n+1), verbs.PortUp)
		bed.Must(s.t, h.faulty.Set(verbstest.Faults{}))
	}
}

func (s *resumeSchedule) release(ends []*end) {
	for _, m := range s.retained {
		m.Release()
	}
	for _, e := range ends {
		e.onMessage = nil
		e.Resume()
	}
}

func (s *resumeSchedule) check(ends []*end) {
	if s.aborted {
		// An abort's own notice may have been lost. Then a dialler learns of it from the listener,
		// and an acceptor stops waiting when that has closed.
		s.within(time.Minute, "the dialler closes", func() bool { return s.dialler.closed > 0 })
		s.Advance(time.Second)
		_ = s.listener.Close()
	}
	s.within(time.Minute, "both ends close", func() bool { return s.dialler.closed > 0 && s.acceptor.closed > 0 })
	for _, e := range ends {
		if e.opened != 1 || e.closed != 1 || errors.Is(e.err, conn.ErrProtocol) || (e.err != nil && !s.aborted) || (e.err == nil && (!e.caughtUp() || !e.peer.caughtUp())) {
			s.t.Errorf("%v, and opened %d times and closed %d; %v", e, e.opened, e.closed, e.peer)
		}
	}
}

func TestEveryTransitionOfTLSAndResumingIsReached(t *testing.T) {
	unreached, tracers := transitions.New(true)
	client, server := quickTLS(t)
	for name, interrupt := range map[string]func(*site){
		"cut":   (*site).cut,
		"error": func(s *site) { s.client.rdma.Raise(ip(3), verbs.QPFatal) },
		"abort": func(s *site) { s.dialler.Abort() },
		"exit":  func(s *site) { _ = s.reactors[0].Close() },
	} {
		for step, opened := 0, false; !opened; step += 3 {
			t.Run(fmt.Sprint(name, step), func(t *testing.T) {
				s := newSite(t, 1, verbs.RoCE, false)
				s.tracers = tracers
				cfg := conn.Config{Resume: 3 * time.Second, HandshakeTimeout: time.Second, NoRetry: true}
				s.begin(withTLS(cfg, client), withTLS(cfg, server))
				for range step {
					s.Step()
				}
				opened = s.dialler.opened > 0
				interrupt(s)
				s.Advance(5 * time.Second)
			})
		}
	}
	for seed := uint64(0); seed < 2000 && len(unreached.Left) > 0; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { play(t, seed, client, server, tracers) })
	}
	if len(unreached.Left) > 0 {
		t.Errorf("never reached, so test them or take them from the table: %v", unreached.Left)
	}
}

func withTLS(cfg conn.Config, t *tls.Config) conn.Config {
	cfg.TLS = t
	return cfg
}
