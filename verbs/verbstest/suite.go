package verbstest

import (
	"net/netip"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest/internal/suite"
)

// Target is a provider to check.
type Target struct {
	Provider verbs.Provider
	// Addr is a local address that one of the provider's devices serves. Both
	// ends of every connection use it.
	Addr netip.Addr
	// UncheckedReads admits one known defect, that of Linux's siw driver: the
	// device serves a Read from a region that lacks verbs.RemoteRead.
	UncheckedReads bool
	// FixedReadDepths admits a handshake that has no field for Read depths, as in
	// revision 1 of iWARP's MPA. Each side must then keep its own.
	FixedReadDepths bool
	// UnheldRegions admits a device that may deregister a region while a window is
	// bound to it. On mlx5 that is left to the firmware.
	UnheldRegions bool
}

// Run checks the target against the contract of package verbs, one subtest for
// each promise. It skips nothing: a capability that the device claims must
// work, and any other must give errors.ErrUnsupported.
func Run(t *testing.T, target Target) {
	t.Helper()
	if target.Provider == nil || !target.Addr.IsValid() {
		t.Fatal("verbstest: Target needs a Provider and the Addr of one of its devices")
	}
	for _, c := range suite.Cases() {
		t.Run(c.Name, func(t *testing.T) { c.Run(t, suite.Target(target)) })
	}
}
