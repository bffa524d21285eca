//go:build linux && netns

package network

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/netns"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func TestADialLeavesByTheInterfaceOfItsSource(t *testing.T) {
	netns.Run(t, func(t *testing.T) {
		// The routing table prefers this interface, which leads nowhere.
		const other = "192.168.77.3"
		for _, command := range []string{
			"link add name first0 type veth peer name first1", "address add " + other + "/24 dev first0",
			"link set first1 up", "link set first0 up",
		} {
			process.New(t, "ip", strings.Fields(command)...).Start().Succeeds()
		}
		for _, name := range []string{"all", "default"} {
			bed.Must(t, os.WriteFile("/proc/sys/net/ipv4/conf/"+name+"/rp_filter", []byte("0"), 0))
		}
		netns.NewHost(t)
		r, cfg := bed.Reactor(t, reactor.Config{}), conn.Config{Source: netns.NearAddr, NoRetry: true}
		_, err := conn.Dial(bed.Context(t), r, netns.FarAddr+":7471", cfg)
		if !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("the other host did not answer: %v", err)
		}

		ln, err := conn.Listen(r, other+":0", conn.Config{})
		bed.Must(t, err)
		bed.Dial(t, r, ln, cfg).Abort()
		bed.Must(t, ln.Close())
	})
}
