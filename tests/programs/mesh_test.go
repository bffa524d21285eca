//go:build linux

package programs

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

// mesh prepares a node. The group keeps tests that run at once apart.
func mesh(t *testing.T, args ...string) *process.Process {
	t.Helper()
	group := fmt.Sprintf("239.99.%d.%d", byte(os.Getpid()>>8), byte(os.Getpid()))
	common := []string{"-provider", provider, "-addr", testenv.HostPort(0), "-group", group}
	return process.New(t, testenv.Example(t, "mesh"), append(common, args...)...)
}

// refusedBySiw checks that a device without datagrams is named as the obstacle.
func refusedBySiw(t *testing.T) bool {
	t.Helper()
	if !testenv.OnSIW() {
		return false
	}
	mesh(t).Start().Fails(1, "siw0 has no datagrams", "-provider iwarp")
	return true
}

type meshNode struct {
	*process.Process
	// label is what other nodes print for it.
	label, addr, page string
}

func startMeshNodes(t *testing.T, addr string, names ...string) (nodes []*meshNode) {
	t.Helper()
	for _, name := range names {
		nodes = append(nodes, &meshNode{Process: mesh(t, "-name", name, "-addr", addr, "-debug", "127.0.0.1:0",
			"-interval", fmt.Sprint(bed.Scale(50, 500), "ms"), "-timeout", fmt.Sprint(bed.Scale(2, 10), "s")).Start()})
	}
	for i, n := range nodes {
		n.page, n.addr = n.Await(&n.Out, "status page at "), n.Listening()
		n.label = names[i] + "#" + n.Await(&n.Out, names[i]+"#")[:4]
	}
	return nodes
}

type meshConnection struct{ State, Local, Remote string }

func (n *meshNode) connections(t *testing.T) []meshConnection {
	t.Helper()
	request, err := http.NewRequestWithContext(bed.Context(t), http.MethodGet, n.page+"?format=json", nil)
	bed.Must(t, err)
	response, err := http.DefaultClient.Do(request)
	bed.Must(t, err)
	defer response.Body.Close()
	var status struct{ Connections []meshConnection }
	bed.Must(t, json.NewDecoder(response.Body).Decode(&status))
	return status.Connections
}

// awaitWholeMesh waits until each node has updates by connection from every other,
// and the reactors themselves report one connection for each pair and no more.
func awaitWholeMesh(t *testing.T, nodes ...*meshNode) {
	t.Helper()
	for _, n := range nodes {
		for _, other := range nodes {
			if other != n {
				n.Await(&n.Out, other.label+" sends its updates by connection")
			}
		}
	}
	bed.Until(t, "each pair has exactly one connection", func() bool {
		var all [][]meshConnection
		for _, n := range nodes {
			all = append(all, n.connections(t))
		}
		for i, own := range all {
			if len(own) != len(nodes)-1 {
				return false
			}
			for _, others := range all[:i] {
				if !slices.ContainsFunc(own, func(c meshConnection) bool {
					return c.State == "Established" && slices.Contains(others, meshConnection{c.State, c.Remote, c.Local})
				}) {
					return false
				}
			}
		}
		return true
	})
}

func TestMeshIsWholeAgainAfterANodeIsKilled(t *testing.T) {
	t.Parallel()
	if refusedBySiw(t) {
		return
	}
	nodes := startMeshNodes(t, testenv.HostPort(0), "a", "b", "c")
	a, b, killed := nodes[0], nodes[1], nodes[2]
	awaitWholeMesh(t, a, b, killed)

	killed.Signal(syscall.SIGKILL)
	killed.Fails(-1)
	c := startMeshNodes(t, killed.addr, "c")[0]
	awaitWholeMesh(t, a, b, c)
	for _, n := range []*meshNode{a, b} {
		n.Await(&n.Out, killed.label+" is disconnected")
		n.Await(&n.Out, killed.label+" is gone")
	}
	awaitWholeMesh(t, a, b, c)
	n := strings.Count(a.Out.String(), b.label+" is connected")
	if n != 1 {
		t.Errorf("the survivors connected %d times", n)
	}

	stop(c.Process)
	a.Await(&a.Out, c.label+" has closed its connection")
	stop(a.Process)
	stop(b.Process)
}

func TestMeshDefaultsStayOnLoopback(t *testing.T) {
	n := process.New(t, testenv.Example(t, "mesh"), "-provider", "iwarp").Start()
	n.Await(&n.Out, " is in group 239.255.74.71, listening on 127.0.0.1:")
	stop(n)
}

func TestMeshNamesBadInput(t *testing.T) {
	cases := []struct {
		flag, value string
		status      int
		phrase      string
	}{
		{"-group", "127.0.0.1", 2, "want a multicast address"},
		{"-group", "239.255.74.71:7471", 2, "without a port"},
		{"-name", "two\nlines", 2, "printable text"},
		{"-interval", "2s", 2, "a third of -timeout"},
		{"-timeout", "0", 2, "use 300ms to 1h"},
		{"-addr", "127.0.0.1", 1, "write HOST:PORT"},
		{"-addr", ":0", 1, "name one of this machine's addresses"},
	}
	// Only the last two get as far as a provider, and the guest is slow to start a program.
	for _, c := range cases[bed.Scale(0, len(cases)-2):] {
		mesh(t, c.flag, c.value).Start().Fails(c.status, c.phrase)
	}
}
