package pairing

import (
	"fmt"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// asPeer gives addresses the form in which the other end sees them.
func asPeer(t *testing.T, all []verbs.PortAddress) []verbs.PortAddress {
	t.Helper()
	parsed, err := parseAddresses(encodeAddresses(usable(all)))
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

func TestRoutableRoCEv2ComesFirst(t *testing.T) {
	host := func(n int) []verbs.PortAddress {
		v1 := roce("a", fmt.Sprint("fe80::", n), 100)
		v1.Kind = verbs.AddressRoCEv1
		return []verbs.PortAddress{v1, roce("a", fmt.Sprint("fe80::", n), 100), roce("a", fmt.Sprint("2001:db8::", n), 100), roce("a", fmt.Sprint("192.0.2.", n), 100)}
	}
	ranked, pairs := rank(host(1), asPeer(t, host(2)))
	var got []string
	for _, p := range ranked {
		got = append(got, p.remote.String())
	}
	want := []string{"GID 192.0.2.2", "GID 2001:db8::2", "GID fe80::2", "RoCE v1 GID fe80::2"}
	if pairs != 1 || !slices.Equal(got, want) {
		t.Errorf("%d pairs have the paths %q", pairs, got)
	}
}

// Eight rails, each a subnet of its own, have far more paths than a dial may try.
func TestEveryRailIsAmongTheProbes(t *testing.T) {
	const rails = 8
	host := func(n int, order []int) (all []verbs.PortAddress) {
		for port, rail := range order {
			device := fmt.Sprint("mlx5_", port)
			for _, gid := range []string{"10.1.%d.%d", "2001:db8:0:%d::%d", "fe80::%d:%d", "10.2.%d.%d"} {
				all = append(all, roce(device, fmt.Sprintf(gid, rail, n), 400))
			}
		}
		return all
	}
	ranked, pairs := rank(usable(host(1, []int{0, 1, 2, 3, 4, 5, 6, 7})), asPeer(t, host(2, []int{3, 7, 0, 5, 1, 6, 2, 4})))
	chosen := choose(ranked, 0)
	if pairs != rails*rails || len(chosen) > maxProbes {
		t.Fatalf("%d pairs give %d probes", pairs, len(chosen))
	}
	for i, p := range chosen[:rails] {
		if p.pair != i+1 || !p.local.GID.Is4() || p.local.GID.As4()[2] != p.remote.GID.As4()[2] {
			t.Errorf("probe %d is on pair %d: %v", i, p.pair, p)
		}
	}
}

func TestAHostWithManyPortsKeepsTheBestAddressOfEach(t *testing.T) {
	var all []verbs.PortAddress
	for i := range maxAddresses {
		all = append(all, roce(fmt.Sprint(i), fmt.Sprint("fe80::", i+1), 1), roce(fmt.Sprint(i), fmt.Sprint("192.0.2.", i+1), 1))
	}
	kept := usable(all)
	if len(kept) != maxAddresses || slices.ContainsFunc(kept, func(a verbs.PortAddress) bool { return !a.GID.Is4() }) {
		t.Errorf("kept %v", kept)
	}
}
