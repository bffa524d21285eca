//go:build linux

package verbstest_test

import (
	"math"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestFaultyWithoutFaultsConforms(t *testing.T) {
	wrapped := faulttest.Wrap(testenv.Provider(), 1)
	verbstest.Run(t, verbstest.Target{
		Provider: verbstest.NewFaulty(wrapped, 1), Addr: testenv.Addr(),
		UncheckedReads: testenv.OnSIW(),
	})
	live := wrapped.Live()
	if live != (faulttest.Objects{}) || wrapped.Injected() != 0 {
		t.Errorf("%d faults were injected, and still open are %+v", wrapped.Injected(), live)
	}
}

func TestFaultyRefusesImpossibleChances(t *testing.T) {
	for field, faults := range map[string]verbstest.Faults{
		"Calls":       {Calls: 5},
		"Posts":       {Posts: math.NaN()},
		"Events":      {Events: verbstest.Chances{Drop: 0.6, Delay: 0.6}},
		"Completions": {Completions: verbstest.Chances{Fail: -1}},
		"MaxDelay":    {MaxDelay: -1},
	} {
		err := verbstest.NewFaulty(testenv.Provider(), 1).Set(faults)
		if err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
}
