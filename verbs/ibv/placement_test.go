//go:build rdmavm && ibverbs

package ibv

import (
	"net/netip"
	"runtime"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

func TestOnlyTheWorkPrefersTheAdaptersNode(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// The guest has node 0 alone.
	for node, want := range map[numaNode]int{0: policyPreferred, -1: policyDefault, 7: policyDefault, maxNodes: policyDefault} {
		during := -2
		node.prefer(func() {
			// A policy that is in force stays so.
			node.prefer(nothing)
			during = memoryPolicy()
		})
		if during != want || memoryPolicy() != policyDefault {
			t.Errorf("node %d: the policy was %d, and then %d", node, during, memoryPolicy())
		}
	}
}

func TestStrictOrderingDropsOnlyTheHint(t *testing.T) {
	const access = verbs.LocalWrite | verbs.RelaxedOrdering
	relaxed, strict := encodeAccess(Provider{}.allowedAccess(access)), encodeAccess(Provider{StrictOrdering: true}.allowedAccess(access))
	if relaxed != 1|1<<20 || strict != 1 {
		t.Errorf("the flags are %#x and %#x", relaxed, strict)
	}
}

// Without a VLAN or traffic classes on the interface, every class has level 0.
func TestTheKernelTellsTheServiceLevelOfAClass(t *testing.T) {
	err := Provider{}.Check()
	if err != nil {
		t.Fatal(err)
	}
	for addr, want := range map[string]bool{"192.0.2.1": true, "2001:db8:1::1": true, "192.0.2.9": false} {
		level, ok := serviceLevelOf(netip.MustParseAddr(addr), 106)
		if ok != want || level != 0 {
			t.Errorf("%s: got %d, %v", addr, level, ok)
		}
	}
}
