package verbstest

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	"github.com/rdmareactor/rdmareactor/internal/loop"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// ErrInjected is wrapped by the errors of the calls and events that a [Faulty]
// made fail.
var ErrInjected = faulttest.ErrInjected

// Faults says how often a [Faulty] misbehaves, in probabilities from 0 to 1. The
// zero value is no faults.
type Faults struct {
	// Calls is the chance that a call fails which creates an object or is a step
	// of a connection. Closing never fails.
	Calls float64
	// Posts is the chance that a batch of sends or receives is refused.
	Posts float64
	// Events applies to connection-manager and device events. A device's removal
	// is never dropped, because the kernel would wait for ever.
	Events Chances
	// Completions keep their order within each work queue, as on any device. No
	// working device drops or duplicates one either, so with those two faults
	// expect connections to fail.
	Completions Chances
	// MaxDelay is the longest that anything is kept back. Zero means 10 ms.
	MaxDelay time.Duration
}

// Chances are those of each thing that can befall an event or a completion. They
// add up to at most 1.
type Chances struct {
	// Fail turns a success into the matching failure. A failed completion has
	// verbs.StatusGeneral, and fails its queue pair.
	Fail float64
	// Drop loses it. The dialler of a dropped request is refused.
	Drop float64
	// Delay keeps it back, with all that follows on its ID or work queue.
	Delay float64
	// Duplicate reports it twice.
	Duplicate float64
	// Reorder lets the next one overtake it.
	Reorder float64
}

// Faulty is a [verbs.Provider] that passes everything to another and injects
// faults on the way. Each loop that opens it draws them from the seed, so on a
// simulated fabric a run repeats exactly. Its methods may be called anywhere.
type Faulty struct {
	wrapped
	faults *faulttest.Provider
}

// wrapped passes on a provider's simulator without showing it.
type wrapped = loop.Simulated

// NewFaulty wraps a provider. It has no faults until Set is called.
func NewFaulty(provider verbs.Provider, seed uint64) *Faulty {
	faults := faulttest.Wrap(provider, seed)
	return &Faulty{faults, faults}
}

// Set replaces the faults, also on reactors that are running.
func (f *Faulty) Set(faults Faults) error {
	err := errors.Join(
		checkChances("Calls", faults.Calls), checkChances("Posts", faults.Posts),
		faults.Events.check("Events"), faults.Completions.check("Completions"))
	if err != nil {
		return err
	}
	if faults.MaxDelay < 0 {
		return fmt.Errorf("verbstest: Faults.MaxDelay is %v; it cannot be negative", faults.MaxDelay)
	}
	f.faults.SetOdds(faulttest.Odds{
		Calls: faults.Calls, Posts: faults.Posts, MaxDelay: faults.MaxDelay,
		Events: faulttest.Chances(faults.Events), Completions: faulttest.Chances(faults.Completions),
	})
	return nil
}

// Injected counts the faults so far, so that a test can tell that it met some.
func (f *Faulty) Injected() int { return f.faults.Injected() }

func (c Chances) check(field string) error {
	return checkChances(field, c.Fail, c.Drop, c.Delay, c.Duplicate, c.Reorder)
}

func checkChances(field string, chances ...float64) error {
	const rounding = 1e-9
	sum := 0.0
	for _, chance := range chances {
		sum += chance
		if !(chance >= 0 && sum <= 1+rounding) {
			return fmt.Errorf("verbstest: Faults.%s is %v; use chances from 0 to 1 that add up to at most 1", field, chances)
		}
	}
	return nil
}
