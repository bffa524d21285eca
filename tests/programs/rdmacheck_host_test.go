//go:build linux && !rdmavm

package programs

// These tests do not depend on the provider, and are left out of the slow guest.

import (
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func TestBothEndsHere(t *testing.T) {
	t.Parallel()
	p := start(t, words(t, "", "-quick"))
	process.Contains(t, p.Succeeds(), "ok    messages", "round trip, median", "\nPASS: ")
	process.Contains(t, p.Err.String(), "checking bandwidth (12 of 12)")
}

func TestTheServersTCPPort(t *testing.T) {
	t.Parallel()
	_, addr := server(t)
	fails(t, client(t, netip.AddrPortFrom(addr.Addr(), addr.Port()+1)), fmt.Sprint("the server's TCP port; give -addr port ", addr.Port()))
}

func TestAnotherProgramsPort(t *testing.T) {
	ln := bed.Listen(t, bed.Reactor(t, reactor.Config{}), conn.Config{OnMessage: bed.Echo})
	fails(t, client(t, ln.Addr()), "the peer is not rdmacheck", "another program has that port")
}

func TestInterruptedClientReports(t *testing.T) {
	_, addr := server(t)
	c := client(t, addr)
	c.Await(&c.Err, "checking Read")
	c.Signal(syscall.SIGINT)
	fails(t, c, "ok    Write", "interrupted")
}

func TestServerNeedsTheNextPort(t *testing.T) {
	taken, err := net.Listen("tcp", testenv.HostPort(0))
	bed.Must(t, err)
	defer taken.Close()
	fails(t, start(t, words(t, "server", "-addr", testenv.HostPort(taken.Addr().(*net.TCPAddr).Port-1))), "needs the port and the next one")
}
