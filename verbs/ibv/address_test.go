//go:build rdmavm && ibverbs

package ibv_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func ipv6() string {
	if testenv.OnSIW() {
		return "2001:db8:2::1"
	}
	return "2001:db8:1::1"
}

func at(addr string, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr(addr), port)
}

func TestListenersOfEveryFormAreReached(t *testing.T) {
	ipv4 := testenv.Addr().String()
	for _, c := range [][2]string{
		{"0.0.0.0", ipv4}, {"::", ipv4}, {"::", ipv6()}, {ipv6(), ipv6()}, {"::ffff:" + ipv4, "::ffff:" + ipv4},
		{"127.0.0.1", "127.0.0.1"}, {"127.0.0.1", ipv4}, {"::1", "::1"}, {"0.0.0.0", "0.0.0.0"},
	} {
		t.Run(c[0]+" from "+c[1], func(t *testing.T) {
			testenv.CheckLeaks(t)
			n := newNode(t)
			listener, local := n.listen(at(c[0], 0))
			if local.Addr() != at(c[0], 0).Addr().Unmap() {
				t.Fatalf("listening on %v", local)
			}
			client, server := connect(n, n, listener, at(c[1], local.Port()))
			from, to := read(n, client.id.Path), read(n, server.id.Path)
			if from.Remote != to.Local {
				t.Fatalf("dialled %v and reached %v", from.Remote, to.Local)
			}
		})
	}
}

func TestAPortClashWithAWildcardIsAddressInUse(t *testing.T) {
	n, ipv4 := newNode(t), testenv.Addr().String()
	for _, c := range [][2]string{{"0.0.0.0", ipv4}, {ipv4, "0.0.0.0"}, {ipv4, "::"}, {"127.0.0.1", "127.0.0.1"}} {
		_, local := n.listen(at(c[0], 0))
		id := n.newID(verbs.Reliable)
		err := read(n, func() error { return id.Bind(at(c[1], local.Port())) })
		if !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("binding %s after %s: %v", c[1], c[0], err)
		}
	}
}

// holdTCPPorts takes every other port of a short range, to which it confines the kernel's choice.
func holdTCPPorts(t *testing.T) {
	const setting, first, last = "/proc/sys/net/ipv4/ip_local_port_range", 20000, 20599
	usual, err := os.ReadFile(setting)
	testbed.Must(t, err)
	t.Cleanup(func() { testbed.Must(t, os.WriteFile(setting, usual, 0)) })
	testbed.Must(t, os.WriteFile(setting, fmt.Appendf(nil, "%d %d", first, last), 0))
	for port := first; port <= last; port += 2 {
		ln, err := net.Listen("tcp", testenv.HostPort(port))
		testbed.Must(t, err)
		t.Cleanup(func() { _ = ln.Close() })
	}
}

func TestAPortLeftToTheKernelIsNotOneThatTCPHas(t *testing.T) {
	holdTCPPorts(t)
	n := newNode(t)
	for range 10 {
		pair(n, n)
	}
}

func TestDatagramsRefuseALoopbackAddress(t *testing.T) {
	n := newNode(t)
	id := n.newID(verbs.Datagram)
	err := read(n, func() error { return id.Bind(at("127.0.0.1", 0)) })
	if !errors.Is(err, syscall.EADDRNOTAVAIL) {
		t.Fatal(err)
	}
}

func TestReadDepthsFollowTheHandshake(t *testing.T) {
	n := newNode(t)
	listener, dst := n.listen(here())
	client := n.equip(n.resolve(verbs.Reliable, dst))
	n.do(func() error { return client.id.Connect(verbs.ConnParams{InitiatorDepth: 2, ResponderResources: 8}) })
	request := n.next(listener, verbs.EventConnectRequest)
	server := n.equip(request.ID)
	n.do(func() error { return server.id.Accept(verbs.ConnParams{InitiatorDepth: 16, ResponderResources: 16}) })
	answer := n.next(client.id, verbs.EventEstablished)
	if request.InitiatorDepth != 8 || request.ResponderResources != 2 || answer.InitiatorDepth != 2 || answer.ResponderResources != 8 {
		t.Fatalf("request %+v, answer %+v", request, answer)
	}
	for _, e := range []*endpoint{client, server} {
		status := get(n, e.qp.Query)
		if !testenv.OnSIW() && status.RNRTimer != 12 {
			t.Errorf("the RNR timer is not the short one: %+v", status)
		}
	}
}

// More dials than the teardown lane has workers wait on a silent TCP listener.
// On RoCE, where no dial waits, they are refused.
func TestStuckDialsDoNotStarveTeardown(t *testing.T) {
	testenv.CheckLeaks(t)
	silent, err := net.Listen("tcp", testenv.HostPort(0))
	if err != nil {
		t.Fatal(err)
	}
	n, peer := newNode(t), newNode(t)
	defer silent.Close()
	client, server := pair(n, peer)
	stuck := 0
	for range 12 {
		e := n.dial(netip.MustParseAddrPort(silent.Addr().String()))
		if testenv.OnSIW() {
			accepted, err := silent.Accept()
			if err != nil {
				t.Fatal(err)
			}
			defer accepted.Close()
		}
		n.loop.Post(func() {
			stuck++
			e.id.Close(func() { stuck-- })
		})
	}
	client.says(server, "still here")
	n.wait(client.id.Close)
	peer.next(server.id, verbs.EventDisconnected)
	left := read(n, func() int { return stuck })
	if testenv.OnSIW() && left < 9 {
		t.Fatalf("the teardown ended only when just %d dials were stuck", left)
	}
}

// The other machine is a network namespace, which only iWARP can reach.
func TestALoopbackListenerRefusesAnotherMachine(t *testing.T) {
	n := newNode(t)
	for _, command := range []string{
		"ip netns add far", "ip link add near0 type veth peer name far0 netns far",
		"ip addr add 192.168.77.1/24 dev near0", "ip link set near0 up",
		"ip -n far addr add 192.168.77.2/24 dev far0", "ip -n far link set far0 up",
		"rdma link add siw9 type siw netdev near0",
	} {
		run(t, command)
	}
	t.Cleanup(func() {
		n.closeOwned()
		run(t, "rdma link delete siw9")
		run(t, "ip link delete near0")
		run(t, "ip netns delete far")
	})
	// dial sends an MPA request, and returns what comes before the connection ends.
	dial := func(port uint16) <-chan string {
		answer := make(chan string, 1)
		script := fmt.Sprintf(`exec 3<>/dev/tcp/192.168.77.1/%d; printf 'MPA ID Req Frame\0\1\0\0' >&3; cat <&3`, port)
		go func() {
			output, _ := exec.CommandContext(t.Context(), "ip", "netns", "exec", "far", "bash", "-c", script).Output()
			answer <- string(output)
		}()
		return answer
	}
	wildcard, local := n.listen(at("0.0.0.0", 0))
	dial(local.Port())
	n.next(wildcard, verbs.EventConnectRequest)

	_, local = n.listen(at("127.0.0.1", 0))
	answer := dial(local.Port())
	n.until("the refusal", func() bool { return len(answer) > 0 })
	const rejected = 0x20
	got := <-answer
	if len(got) < 17 || got[16]&rejected == 0 || read(n, func() int { return len(n.events) }) > 0 {
		t.Fatalf("the answer was %q", got)
	}
}
