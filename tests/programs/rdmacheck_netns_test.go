//go:build linux && netns

package programs

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func TestTwoNamespaces(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		const addr = netns.FarAddr + ":7471"
		far := netns.NewHost(t)
		serve := words(t, "server", "-addr", addr)
		s := far.Command(serve[0], serve[1:]...).Start()
		s.Listening()
		passes(t, client(t, addr, "-json"))

		link := func(args ...string) {
			start(t, append([]string{"ip", "link", "set", netns.NearDevice}, args...)).Succeeds()
		}
		link("mtu", "1400")
		process.Contains(t, client(t, addr, "-quick").Succeeds(), "warn  MTU", "interfaces 1400 and 1500")

		link("down")
		fails(t, client(t, addr), "is down", "ip link set "+netns.NearDevice+" up")
		fails(t, start(t, words(t, "server", "-addr", netns.NearAddr+":7471")), "is down", "ip link set "+netns.NearDevice+" up")
		stop(s)
	})
}
