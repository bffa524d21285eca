package main

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/verbs"
)

func TestEachProblemHasItsRemedy(t *testing.T) {
	port := func(transport verbs.Transport, p verbs.PortInfo) []string {
		return problems([]verbs.DeviceInfo{{Name: "dev", Transport: transport, Ports: []verbs.PortInfo{p}}}, nil)
	}
	for _, c := range []struct {
		found []string
		want  string
	}{
		{port(verbs.InfiniBand, verbs.PortInfo{}), "subnet manager"},
		{port(verbs.RoCE, verbs.PortInfo{Interface: "eth1"}), "ip link set eth1 up"},
		{port(verbs.RoCE, verbs.PortInfo{Active: true}), "has no IP address"},
		{port(verbs.RoCE, verbs.PortInfo{Active: true, Addrs: []netip.Addr{netip.IPv6Loopback()}}), ""},
		{memoryProblems(64 << 10), "64 KiB is too low"},
		{memoryProblems(8 << 20), "8 MiB is low"},
		{memoryProblems(unlimited), ""},
	} {
		if got := strings.Join(c.found, "\n"); !strings.Contains(got, c.want) || c.want == "" && got != "" {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}
