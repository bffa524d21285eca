// Package testbed sets up reactors and connections for tests, on the provider that
// package testenv names, and checks afterwards that they gave everything back.
package testbed

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// Context ends when a test has run out of patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

// Reactor starts a reactor, by default on the provider under test, held to the
// profile that RDMAREACTOR_TEST_PROFILE names. If RDMAREACTOR_TEST_SHM is a number, it
// uses shared memory with that engine.SharedMemory.Churn. The test fails unless the reactor
// ends when the test does.
func Reactor(t testing.TB, cfg reactor.Config) *reactor.Reactor {
	t.Helper()
	if cfg.Provider == nil {
		cfg.Provider = testenv.Provider()
		profile := os.Getenv("RDMAREACTOR_TEST_PROFILE")
		if profile != "" {
			cfg.Provider = verbstest.NewStrict(t, cfg.Provider, verbstest.Profile(profile), 0)
		}
	}
	cfg = PairedIfAsked(cfg)
	churn, err := strconv.Atoi(os.Getenv("RDMAREACTOR_TEST_SHM"))
	forced := err == nil && cfg.SharedMemory == reactor.SharedMemoryDefault
	if forced {
		cfg.SharedMemory = reactor.SharedMemoryOn
	}
	r, err := reactor.New(cfg)
	Must(t, err)
	if forced {
		(*engine.Engine)(r).Config().SharedMemory.Churn = churn
	}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
		defer cancel()
		err := r.Shutdown(ctx)
		if err != nil {
			t.Errorf("the reactor did not end: %v", err)
		}
	})
	return r
}

// PairedIfAsked puts the kernel's provider under reactor.Any if only pairing reaches the
// address under test.
func PairedIfAsked(cfg reactor.Config) reactor.Config {
	if !testenv.Paired() || cfg.Provider.Name() != "ibv" {
		return cfg
	}
	cfg.Provider = reactor.Any{RDMA: cfg.Provider}
	if cfg.SharedMemory == reactor.SharedMemoryDefault {
		cfg.SharedMemory = reactor.SharedMemoryOff
	}
	return cfg
}

// Listen listens on a free port of the address under test.
func Listen(t testing.TB, r *reactor.Reactor, cfg conn.Config) *conn.Listener {
	t.Helper()
	ln, err := conn.Listen(r, testenv.HostPort(0), cfg)
	Must(t, err)
	return ln
}

// Dial connects to a listener.
func Dial(t testing.TB, r *reactor.Reactor, ln *conn.Listener, cfg conn.Config) *conn.Conn {
	t.Helper()
	c, err := conn.Dial(Context(t), r, ln.Addr().String(), cfg)
	Must(t, err)
	info := c.Info()
	// An emulated machine can miss a probe's time, which is then a fair fallback.
	late := strings.Contains(fmt.Sprint(info.Fallback), "no answer within")
	if testenv.Paired() && cfg.Raw == nil && info.Pairing == nil && !late {
		t.Errorf("the connection was not paired: %v", info.Fallback)
	}
	return c
}

// VacantAddr returns an address on which r has just stopped listening.
func VacantAddr(t testing.TB, r *reactor.Reactor) string {
	t.Helper()
	ln := Listen(t, r, conn.Config{})
	Must(t, ln.Close())
	Receive(t, ln.Done())
	return ln.Addr().String()
}

// Echo is an OnMessage that sends each message back.
func Echo(c *conn.Conn, m conn.Message) { _ = c.Send(m.Bytes()) }

// Must stops the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Receive waits for a value, or for the channel to close.
func Receive[T any](t testing.TB, from <-chan T) T {
	t.Helper()
	timer := time.NewTimer(testenv.Patience)
	defer timer.Stop()
	select {
	case value := <-from:
		return value
	case <-timer.C:
		t.Fatalf("nothing came within %v", testenv.Patience)
		panic("unreachable")
	}
}

// Until waits for a condition that no event announces.
func Until(t testing.TB, what string, holds func() bool) {
	t.Helper()
	ticker := time.NewTicker(2 * time.Millisecond)
	defer ticker.Stop()
	for deadline := time.Now().Add(testenv.Patience); !holds(); <-ticker.C {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Usage sums what a reactor holds on all its devices.
func Usage(t testing.TB, r *reactor.Reactor) (sum reactor.Usage) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	all, err := r.Usage(ctx)
	Must(t, err)
	for _, u := range all {
		sum.QPs, sum.CQs, sum.Regions = sum.QPs+u.QPs, sum.CQs+u.CQs, sum.Regions+u.Regions
		sum.Posted, sum.Promised = sum.Posted+u.Posted, sum.Promised+u.Promised
		sum.Pool.Buffers, sum.Pool.InUse = sum.Pool.Buffers+u.Pool.Buffers, sum.Pool.InUse+u.Pool.InUse
		sum.Pool.Shortages += u.Pool.Shortages
	}
	return sum
}

// Idle waits until the reactors have no QP and all their buffers are back.
func Idle(t testing.TB, reactors ...*reactor.Reactor) {
	t.Helper()
	for _, r := range reactors {
		Until(t, "every QP and buffer has returned", func() bool {
			u := Usage(t, r)
			return u.QPs == 0 && u.CQs == 0 && u.Pool.InUse == 0
		})
	}
}

// Payload returns bytes that follow from their seed.
func Payload(seed, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

// AllocsPerRun is testing.AllocsPerRun for the batch of runs that allocates least. That
// leaves out what follows the clock, such as the scan for devices.
func AllocsPerRun(run func()) float64 {
	const batches = 20
	least := math.Inf(1)
	for range batches {
		least = min(least, testing.AllocsPerRun(Scale(50, 8), run))
	}
	return least
}

// Scale returns the first number, or in the slow guest the second.
func Scale(native, guest int) int {
	if testenv.InGuest() {
		return guest
	}
	return native
}
