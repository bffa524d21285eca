package pairing

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmareactor/rdmareactor/verbs"
)

// ethernetMTU is the largest MTU whose packets fit Ethernet's usual frames.
const ethernetMTU = 1024

// path is an address at each end, and an MTU.
type path struct {
	local, remote verbs.PortAddress
	mtu           int
	// Only a dialler knows these. localPort counts our ports, remoteIndex is the address's
	// place in the listener's list, and pair numbers the pair of ports.
	localPort, remoteIndex, pair int
}

func (p path) String() string {
	return fmt.Sprintf("%v, MTU %d", verbs.Pairing{Local: p.local, Remote: p.remote}, p.mtu)
}

// scope sorts GIDs into those that can reach each other, the best first.
type scope uint8

const (
	infiniBand scope = iota
	routableIPv4
	routableIPv6
	linkLocal
	roceV1
)

func scopeOf(a verbs.PortAddress) scope {
	switch {
	case a.Kind == verbs.AddressInfiniBand:
		return infiniBand
	case a.Kind == verbs.AddressRoCEv1:
		return roceV1
	case a.GID.Is4():
		return routableIPv4
	case a.GID.IsLinkLocalUnicast():
		return linkLocal
	}
	return routableIPv6
}

func mayReach(a, b verbs.PortAddress) bool {
	return scopeOf(a) == scopeOf(b) && a.GID.Is4() == b.GID.Is4()
}

func samePort(a, b verbs.PortAddress) bool { return a.Device == b.Device && a.Port == b.Port }

// portNumbers numbers the port of each address, from 1.
func portNumbers(all []verbs.PortAddress) []int {
	numbers, last := make([]int, len(all)), 0
	for i, a := range all {
		if i == 0 || !samePort(a, all[i-1]) {
			last++
		}
		numbers[i] = last
	}
	return numbers
}

// usable keeps each port's first address of each scope, and as many of the best of those as fit.
func usable(all []verbs.PortAddress) (kept []verbs.PortAddress) {
	for _, a := range all {
		if !slices.ContainsFunc(kept, func(b verbs.PortAddress) bool { return samePort(a, b) && scopeOf(a) == scopeOf(b) }) {
			kept = append(kept, a)
		}
	}
	for len(kept) > maxAddresses {
		worst := 0
		for i, a := range kept {
			if scopeOf(a) >= scopeOf(kept[worst]) {
				worst = i
			}
		}
		kept = slices.Delete(kept, worst, worst+1)
	}
	return kept
}

// nearness tells, from 0 to 3, how much of their network's prefix two addresses share.
func nearness(a, b netip.Addr) (n int) {
	prefixes := []int{32, 48, 64}
	if a.Is4() {
		prefixes = []int{8, 16, 24}
	}
	for _, bits := range prefixes {
		if netip.PrefixFrom(a, bits).Contains(b) {
			n++
		}
	}
	return n
}

// rank lists every path, the best first, and numbers their pairs of ports in that order.
// Among equals, ports of the same number come first, because clusters are wired so.
func rank(own, peer []verbs.PortAddress) (paths []path, pairs int) {
	for i, port := range portNumbers(own) {
		for j, remote := range peer {
			if mayReach(own[i], remote) {
				paths = append(paths, path{local: own[i], remote: remote, mtu: min(own[i].MTU, remote.MTU), localPort: port, remoteIndex: j})
			}
		}
	}
	slices.SortStableFunc(paths, func(a, b path) int {
		return cmp.Or(
			min(b.local.Speed, b.remote.Speed)-min(a.local.Speed, a.remote.Speed),
			cmp.Compare(scopeOf(a.local), scopeOf(b.local)),
			nearness(b.local.GID, b.remote.GID)-nearness(a.local.GID, a.remote.GID),
			a.offset()-b.offset(),
		)
	})
	numbers := map[[2]int]int{}
	for i, p := range paths {
		ports := [2]int{p.localPort, p.remote.Port}
		if numbers[ports] == 0 {
			numbers[ports] = len(numbers) + 1
		}
		paths[i].pair = numbers[ports]
	}
	return paths, len(numbers)
}

func (p path) offset() int { return (p.remote.Port - p.localPort + maxAddresses) % maxAddresses }

// choose picks the paths that a dial probes, on one pair of ports unless that is zero. If they
// are too many, each pair's best comes before any second best. The best is also tried with a
// small MTU, since a switch may not carry what the two ends do.
func choose(ranked []path, pair int) []path {
	var best, others []path
	for _, p := range ranked {
		switch {
		case pair != 0 && p.pair != pair:
		case slices.ContainsFunc(best, func(q path) bool { return q.pair == p.pair }):
			others = append(others, p)
		default:
			best = append(best, p)
		}
	}
	chosen := slices.Concat(best, others)
	chosen = chosen[:min(len(chosen), maxProbes-1)]
	if len(chosen) > 0 && chosen[0].mtu > ethernetMTU {
		small := chosen[0]
		small.mtu = ethernetMTU
		chosen = append(chosen, small)
	}
	return chosen
}
