//go:build linux && netns

package network

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/tcpport"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// socketSpy hands the test the stack that its reactor opens.
type socketSpy struct {
	iwarp.Provider
	opened chan tcpport.SocketStack
}

func (s socketSpy) Open(host verbs.Host, sink verbs.Sink) (verbs.Stack, error) {
	stack, err := s.Provider.Open(host, sink)
	if err == nil {
		s.opened <- stack.(tcpport.SocketStack)
	}
	return stack, err
}

func TestPairingGoesRoundNoTunnel(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		netns.NewHost(t)
		process.New(t, "sh", "-ec", `ip link add overlay0 up type vxlan id 1 dstport 4789
			ip address add 192.168.81.1/24 dev overlay0
			ip address add 2001:db8:81::1/64 dev overlay0 nodad
			ip address add 192.168.82.1/32 dev lo`).Start().Succeeds()
		spy := socketSpy{opened: make(chan tcpport.SocketStack, 1)}
		r := bed.Reactor(t, reactor.Config{Provider: spy})
		stack := bed.Receive(t, spy.opened)
		for addr, want := range map[string]string{
			netns.FarAddr:    "<nil>",
			netns.NearAddr:   "<nil>",
			"127.0.0.1":      "loopback",
			"192.168.82.1":   "loopback",
			"192.168.81.1":   "the tunnel overlay0",
			"192.168.81.2":   "the tunnel overlay0",
			"2001:db8:81::2": "the tunnel overlay0",
			"192.168.83.1":   "unreachable",
		} {
			verdict := make(chan error, 1)
			bed.Must(t, r.Post(func() {
				stack.CheckDirect(netip.Addr{}, netip.MustParseAddr(addr), func(err error) { verdict <- err })
			}))
			got := fmt.Sprint(bed.Receive(t, verdict))
			if !strings.Contains(got, want) {
				t.Errorf("the route to %s gives %q; want %q", addr, got, want)
			}
		}
	})
}
