//go:build linux

package programs

import (
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func rping(t *testing.T, addr, flags string) *process.Process {
	t.Helper()
	host, port, err := net.SplitHostPort(addr)
	bed.Must(t, err)
	return process.New(t, testenv.Example(t, "rping"), append([]string{"-provider", provider, "-a", host, "-p" + port}, strings.Fields(flags)...)...).Start()
}

func TestRpingServesOneClient(t *testing.T) {
	t.Parallel()
	const want = "ping data: rdma-ping-0: ABCDEFGHIJKLMNOPQR\nping data: rdma-ping-1: BCDEFGHIJKLMNOPQRS\n"
	server := rping(t, testenv.HostPort(0), "-sVv")
	got := rping(t, server.Listening(), "-c -Vv -C2 -S 32").Succeeds()
	if got != want {
		t.Errorf("the client printed %q", got)
	}
	process.Contains(t, server.Succeeds(), strings.ReplaceAll(want, "ping data", "server ping data"))
}

func TestPersistentRpingOutlivesBadClients(t *testing.T) {
	t.Parallel()
	server := rping(t, testenv.HostPort(0), "-s -P -V -S 60000")
	addr := server.Listening()
	endless := rping(t, addr, "-cvV")
	endless.Await(&endless.Out, "rdma-ping-1: ")
	endless.Signal(syscall.SIGINT)
	endless.Succeeds()

	rping(t, addr, "-c -C1 -S60001").Fails(1, "ping 0: ")
	server.Await(&server.Err, "the client offers 60001 bytes")
	stranger, err := conn.Dial(bed.Context(t), bed.Reactor(t, reactor.Config{}), addr, conn.Config{Raw: &conn.RawConfig{}})
	bed.Must(t, err)
	bed.Must(t, stranger.Send([]byte("hello")))
	server.Await(&server.Err, "a message of 5 bytes")

	rping(t, addr, "-cV -C3 -S60000").Succeeds()
	stop(server)
}

func TestRpingClientValidates(t *testing.T) {
	t.Parallel()
	// This server gives the go-ahead without having written.
	addr := fakeServer(t, conn.Config{Raw: &conn.RawConfig{}, OnMessage: bed.Echo})
	rping(t, addr, "-c -C1 -V").Fails(1, "ping 0: data mismatch: byte 0 of 64")
}

func TestRpingServerValidatesAndPrintsTextAsText(t *testing.T) {
	t.Parallel()
	server := rping(t, testenv.HostPort(0), "-sVv")
	c, err := conn.Dial(bed.Context(t), bed.Reactor(t, reactor.Config{}), server.Listening(), conn.Config{Raw: &conn.RawConfig{}})
	bed.Must(t, err)
	text, err := conn.Register([]byte("rdma\x1b[2J\x00"), conn.RemoteRead)
	bed.Must(t, err)
	defer text.Close()
	d, err := c.Describe(bed.Context(t), text.All())
	bed.Must(t, err)
	b, _ := d.MarshalBinary()
	bed.Must(t, c.Send(slices.Concat(b[:8], b[16:], b[12:16])))
	server.Fails(1, "data mismatch: byte 4 of 9")
	process.Contains(t, server.Out.String(), `server ping data: rdma\x1b[2J`)
}

func TestRpingRefusesBadFlags(t *testing.T) {
	t.Parallel()
	addr := bed.VacantAddr(t, bed.Reactor(t, reactor.Config{}))
	rping(t, addr, "-v").Fails(2, "one of -s (server) and -c (client)")
	rping(t, addr, "-c -S 65536").Fails(2, "-S is 65536")
	rping(t, addr, "-c -a localhost:7174").Fails(2, "the port with -p")
	rping(t, addr, "-c").Fails(1, "dial "+addr, "REJECTED")
}
