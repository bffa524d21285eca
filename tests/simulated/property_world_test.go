package simulated

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// maxSteps tells a loop that spins from one that works.
const maxSteps = 3_000_000

// rng is a source of choices.
type rng struct{ *rand.Rand }

func newRNG(a, b uint64) rng { return rng{rand.New(rand.NewPCG(a, b))} }

func (d rng) oneIn(n int) bool { return d.IntN(n) == 0 }

func oneOf[T any](d rng, choices ...T) T { return choices[d.IntN(len(choices))] }

// withOne calls act on one of those that suit, if any does.
func withOne[T any](d rng, all []T, suits func(T) bool, act func(T)) {
	start := d.IntN(1 << 20)
	for i := range all {
		one := all[(start+i)%len(all)]
		if suits == nil || suits(one) {
			act(one)
			return
		}
	}
}

// machine is a node with what has been done to it.
type machine struct {
	*verbstest.Node
	faulty *verbstest.Faulty
	// strict is nil without a profile.
	strict *verbstest.Strict
	// fallback is the second provider of every reactor on the machine, or nil.
	fallback *verbstest.Node
	devices  []*adapter
	frozen   bool
}

func (m *machine) has(addr netip.Addr) bool {
	return slices.ContainsFunc(m.devices, func(a *adapter) bool { return a.addr == addr })
}

type adapter struct {
	addr          netip.Addr
	removed, down bool
}

// process is a reactor.
type process struct {
	*reactor.Reactor
	name    string
	machine *machine
	closed  bool
}

func (p *process) running() bool { return !p.closed }

// world is one schedule: a fabric, the applications on it, and what they saw.
type world struct {
	fabric  *verbstest.Fabric
	profile verbstest.Profile
	began   time.Time
	tracers trace.TracerProvider
	// chance decides what callbacks do, and callbackActions is how many more of them may
	// take an action of their own.
	chance          rng
	callbackActions int
	actions         []action
	// What OnMessage may do.
	retains, panics bool

	machines  []*machine
	processes []*process
	listeners []*listener
	dials     []*dial
	requests  []*conn.Request
	sessions  []*session
	pairs     map[string]*pair
	retained  []retained
	loans     []*loan
	regions   []*conn.Region
	// due holds the callbacks that must run exactly once.
	due []*dueCallback

	cut, injecting, ending bool
	// scarce means that a pool may be too small for every connection.
	scarce bool
	// With either of these a message may rightly find no receive.
	anyRaw, refusedPosts bool
	// lastFault is when a fault last began or ended.
	lastFault time.Time
	messages  int
	steps     int
	history   []note
	failure   error
}

func newWorld(seed uint64, transport verbs.Transport, tracers trace.TracerProvider) *world {
	f := verbstest.NewFabric(seed)
	w := &world{fabric: f, began: f.Now(), tracers: tracers, chance: newRNG(seed, 1), pairs: map[string]*pair{}}
	for i, addrs := range [][]string{{"192.0.2.1", "198.51.100.1"}, {"192.0.2.2"}} {
		m := &machine{Node: f.AddNode(transport)}
		m.faulty = verbstest.NewFaulty(m.Provider(), seed+uint64(i))
		for _, addr := range addrs {
			m.devices = append(m.devices, &adapter{addr: netip.MustParseAddr(addr)})
			m.AddDevice(netip.MustParseAddr(addr))
		}
		w.machines = append(w.machines, m)
	}
	w.note("a %s fabric", transport)
	return w
}

// addFallbacks gives each machine iWARP beside its RoCE, before any reactor starts. No
// fault touches it.
func (w *world) addFallbacks() {
	w.note("every reactor has a fallback")
	for _, m := range w.machines {
		m.fallback = w.fabric.AddNode(verbs.IWARP)
		for _, a := range m.devices {
			m.fallback.AddDevice(a.addr)
		}
	}
}

// holdTo puts every machine under an adapter's profile, before any reactor starts.
func (w *world) holdTo(profile verbstest.Profile) {
	w.note("the devices are %s", profile)
	w.profile = profile
	for _, m := range w.machines {
		m.strict = verbstest.NewStrict(breaches{w: w}, m.Provider(), profile, 0)
		m.faulty = verbstest.NewFaulty(m.strict, w.chance.Uint64())
	}
}

// breaches fails the schedule, and not yet the test, which lets it be shrunk.
type breaches struct {
	testing.TB
	w *world
}

func (b breaches) Errorf(format string, args ...any) { b.w.failf(format, args...) }

func (w *world) startProcess(m *machine, buffers pool.Config, maxReassembly int) *process {
	p := &process{name: fmt.Sprint("reactor", len(w.processes)), machine: m}
	var provider verbs.Provider = m.faulty
	if m.fallback != nil {
		provider = reactor.Any{RDMA: m.faulty, Fallback: m.fallback.Provider()}
	}
	var err error
	p.Reactor, err = reactor.New(reactor.Config{
		Provider: provider, Pool: buffers, MaxReassembly: maxReassembly, TracerProvider: w.tracers, Logger: slog.New(logChecker{w}),
	})
	w.note("%s at %v with %+v and %d for reassembly: %v", p.name, m.devices[0].addr, buffers, maxReassembly, err)
	if err != nil {
		w.require(w.faulty(), "a reactor did not start: %v", err)
		return nil
	}
	w.processes = append(w.processes, p)
	return p
}

// runUntil is the fabric's, but checks each step, stops at a failure and notices spinning.
func (w *world) runUntil(limit time.Duration, finished func() bool) bool {
	return w.fabric.RunUntil(limit, func() bool {
		w.steps++
		if w.steps == maxSteps {
			w.failf("the schedule took %d steps", maxSteps)
		}
		w.checkCredits()
		return w.failure != nil || finished()
	})
}

func (w *world) advance(d time.Duration) { w.runUntil(d, func() bool { return false }) }

func (w *world) takeSteps(n int) {
	w.runUntil(10*time.Millisecond, func() bool {
		n--
		return n < 0
	})
}

// checkCredits compares the library's accounts, and asks the devices too.
func (w *world) checkCredits() {
	for _, p := range w.processes {
		for _, d := range (*engine.Engine)(p.Reactor).Hub().Devices() {
			u := d.Usage()
			if u.Promised > u.Posted {
				w.failf("%s has promised %d credits and posted %d receives", p.name, u.Promised, u.Posted)
			}
		}
	}
	w.require(w.anyRaw || w.refusedPosts || w.fabric.MissedReceives() == 0, "a message found no receive")
	err := w.fabric.Err()
	if err != nil {
		w.failf("the verbs contract was broken: %w", err)
	}
}

// note is a line of the history, which is formatted only if someone reads it.
type note struct {
	at     time.Time
	format string
	args   []any
}

func (w *world) note(format string, args ...any) {
	if w.failure == nil {
		w.history = append(w.history, note{w.fabric.Now(), format, args})
	}
}

func (w *world) story() string {
	var b strings.Builder
	for _, n := range w.history {
		fmt.Fprintf(&b, "%14.9f %s\n", n.at.Sub(w.began).Seconds(), fmt.Sprintf(n.format, n.args...))
	}
	return b.String()
}

// failf keeps the first failure. It cannot panic, as callbacks' panics are caught.
func (w *world) failf(format string, args ...any) {
	if w.failure == nil {
		w.note("FAILED")
		w.failure = fmt.Errorf(format, args...)
	}
}

func (w *world) require(ok bool, format string, args ...any) {
	if !ok {
		w.failf(format, args...)
	}
}

// play runs a script and then ends everything, checking all the way.
func (w *world) play(script func()) {
	defer func() {
		value := recover()
		if value != nil {
			w.failf("panic: %v\n%s", value, debug.Stack())
		}
	}()
	script()
	w.end()
}

// logChecker fails the schedule on whatever is logged that a fault cannot explain.
type logChecker struct{ w *world }

func (logChecker) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelWarn }
func (c logChecker) WithAttrs([]slog.Attr) slog.Handler             { return c }
func (c logChecker) WithGroup(string) slog.Handler                  { return c }

func (c logChecker) Handle(_ context.Context, r slog.Record) error {
	var attrs []slog.Attr
	r.Attrs(func(a slog.Attr) bool {
		attrs = append(attrs, a)
		return true
	})
	switch {
	case strings.HasPrefix(r.Message, "close "), strings.HasPrefix(r.Message, "deregister "),
		r.Level >= slog.LevelError && (len(attrs) == 0 || attrs[0].Value.String() != deliberatePanic):
		c.w.failf("logged %q %v", r.Message, attrs)
	case r.Level < slog.LevelError:
		c.w.note("logged %q %v", r.Message, attrs)
	}
	return nil
}

// dueCallback is a callback that is due.
type dueCallback struct {
	what string
	ran  bool
}

// expectOnce returns what a callback must call, exactly once. Tell expectIf whether
// the call that was given the callback succeeded: if not, it must never run.
func (w *world) expectOnce(what string) (called func(), expectIf func(bool)) {
	d := &dueCallback{what: what}
	called = func() {
		w.require(!d.ran, "%s ran twice, or although its call had failed", what)
		d.ran = true
	}
	return called, func(ok bool) {
		if !ok {
			called()
		}
		w.due = append(w.due, d)
	}
}
