//go:build linux && rdmavm

package kernel

import (
	"testing"
	"time"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// attemptDelay is how long a dial gives an address before it also tries the next.
const attemptDelay = 250 * time.Millisecond

// The addresses of the guest's Soft-RoCE and siw.
const onRoCE, onSIW = "192.0.2.1", "198.51.100.1"

// onceInGuest is for a test that names its own devices.
func onceInGuest(t *testing.T) {
	t.Helper()
	if !testenv.InGuest() {
		t.Fatal("this test runs only under tests/vm/run")
	}
	if testenv.OnSIW() {
		t.Skip("it uses both devices in the run on Soft-RoCE")
	}
}

func shell(t *testing.T, script string) string {
	t.Helper()
	return process.New(t, "sh", "-ec", script).Start().Succeeds()
}

func onAny(t *testing.T) *reactor.Reactor {
	return bed.Reactor(t, reactor.Config{Provider: reactor.Any{}})
}
