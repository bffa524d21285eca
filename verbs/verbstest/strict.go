package verbstest

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// Profile names the driver of a real adapter. What it does was read from the
// driver's source, and has not been compared with the hardware.
type Profile string

// The profiles.
const (
	// MLX5 is an NVIDIA ConnectX.
	MLX5 Profile = "mlx5"
	// BnxtRE is a Broadcom NetXtreme-E, which inflates its CQs and has no windows or SRQs.
	BnxtRE Profile = "bnxt_re"
	// IRDMA is an Intel E810 on iWARP, where a Read's sink needs RemoteWrite. It has
	// no SRQs or windows.
	IRDMA Profile = "irdma"
	// ERDMA is Alibaba's iWARP adapter, which is like IRDMA but takes one segment in
	// a request.
	ERDMA Profile = "erdma"
	// EFA is Amazon's adapter, which is unusable: it has no reliable QPs.
	EFA Profile = "efa"
	// MLX5NoRoCE is a ConnectX on Ethernet with RoCE switched off, which is unusable.
	MLX5NoRoCE Profile = "mlx5-no-roce"
)

// Transport is the one that the adapter speaks, for [Fabric.AddNode]. It is empty
// for an unknown profile.
func (p Profile) Transport() verbs.Transport {
	profile := faulttest.ProfileNamed(string(p))
	if profile != nil {
		return profile.Transport
	}
	return ""
}

// Strict is a [verbs.Provider] that moves its bytes with another, and holds that
// one's devices to a profile. They get the driver's limits and rounding, lose the
// capabilities that it lacks, and count their pinned memory. The calls that sleep in
// the driver take 0.4 to 6 ms, and are offered in their asynchronous forms.
// Its methods may be called anywhere.
type Strict struct {
	wrapped
	strict *faulttest.Provider
}

// NewStrict wraps a provider. The reactors that share the result may pin
// lockedMemory bytes between them, or any amount if that is zero.
//
// The test fails if a call that sleeps is made on the loop, a queue overflows, or
// a request is posted that the adapter would refuse or fail on. So the reactors
// must end before the test does.
func NewStrict(t testing.TB, provider verbs.Provider, profile Profile, lockedMemory int) *Strict {
	rules := faulttest.ProfileNamed(string(profile))
	if rules == nil || provider == nil || lockedMemory < 0 {
		t.Helper()
		t.Fatalf("verbstest: NewStrict needs a provider, a profile such as %q and a limit that is not negative; got %v, %q and %d",
			MLX5, provider, profile, lockedMemory)
	}
	strict := faulttest.Strict(provider, rules, lockedMemory, func(breach error) { t.Errorf("verbstest: %v", breach) })
	return &Strict{strict, strict}
}

// Pinned is the number of bytes that count against the locked-memory limit now.
func (s *Strict) Pinned() int { return s.strict.Pinned() }
