//go:build linux

package debug

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/sysfs"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

func TestPageTellsOfPortsAndHowEachConnectionWasMade(t *testing.T) {
	root := t.TempDir()
	for name, text := range map[string]string{
		"device/numa_node": "0", "ports/1/hw_counters/out_of_sequence": "1234", "ports/1/counters/symbol_error": "0", "ports/1/counters/port_xmit_data": "7",
	} {
		path := filepath.Join(root, "sim0", name)
		bed.Must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)))
	}
	fabric := verbstest.NewFabric(1)
	// Each host has an ordinary address, and perhaps another on its adapter.
	host := func(ordinary, onAdapter string, noPairing bool) *reactor.Reactor {
		rdma, tcp := fabric.AddNode(verbs.RoCE, netip.MustParseAddr(onAdapter)), fabric.AddNode(verbs.IWARP, netip.MustParseAddr(ordinary))
		r := bed.Reactor(t, reactor.Config{Provider: reactor.Any{RDMA: rdma.Provider(), Fallback: tcp.Provider(), NoPairing: noPairing}})
		_, err := conn.Listen(r, ":7471", conn.Config{})
		bed.Must(t, err)
		return r
	}
	r := host("192.0.2.1", "198.51.100.1", false)
	host("192.0.2.2", "198.51.100.2", false)
	host("192.0.2.3", "198.51.100.3", true)
	for _, addr := range []string{"198.51.100.2", "192.0.2.2", "192.0.2.3"} {
		_, err := conn.Dial(bed.Context(t), r, addr+":7471", conn.Config{})
		bed.Must(t, err)
	}
	h := patient(r)
	h.probes[0].devices = sysfs.Class(root)

	got := fetch(t, h, "")
	for i, way := range []string{"rdma_cm", "pairing", "tcp"} {
		c := got.Connections[i]
		want(t, "the way to "+c.Target, c.MadeBy, way)
		want(t, "has ports", c.Pairing != "", way == "pairing")
		want(t, "has a reason", c.Fallback != "", way == "tcp")
	}
	want(t, "the counters", len(got.Reactors[0].Devices[0].Ports[0].Counters), 3)
	page := body(t, h, "")
	wantPhrases(t, page, "NUMA node 0", "out_of_sequence", "1,234", "packets lost or out of order", "on sim0 port 1 to GID 198.51.100.2", "Why not RDMA")
}
