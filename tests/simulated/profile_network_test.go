package simulated

import (
	"bytes"
	"net/netip"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/faulttest"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

const kib, mib = 1 << 10, 1 << 20

var usable = []verbstest.Profile{verbstest.MLX5, verbstest.BnxtRE, verbstest.IRDMA, verbstest.ERDMA}

// network is a fabric. The test fails unless its reactors give everything back.
type network struct {
	*verbstest.Fabric
	t         *testing.T
	transport verbs.Transport
	last      netip.Addr
}

func newNetwork(t *testing.T, transport verbs.Transport) *network {
	n := &network{verbstest.NewFabric(1), t, transport, netip.MustParseAddr("192.0.2.0")}
	t.Cleanup(func() {
		live := n.Live()
		if live != (verbstest.Resources{}) || n.Err() != nil || n.MissedReceives() > 0 {
			t.Errorf("open: %+v; missed receives: %d; breaches: %v", live, n.MissedReceives(), n.Err())
		}
	})
	return n
}

func (n *network) until(what string, holds func() bool) {
	n.t.Helper()
	if !n.RunUntil(time.Minute, holds) {
		n.t.Fatalf("gave up waiting until %s", what)
	}
}

// profiledHost is a machine with one device and one reactor.
type profiledHost struct {
	*reactor.Reactor
	*network
	node   *verbstest.Node
	addr   netip.Addr
	strict *verbstest.Strict
	faults *faulttest.Provider
}

// setup describes a host. Without a profile it has the fabric's own device.
type setup struct {
	profile      verbstest.Profile
	lockedMemory int
	reactor      reactor.Config
	script       faulttest.Script
	// unscripted lets the profile see each call in the turn in which it is made.
	unscripted bool
}

func (n *network) host(s setup) *profiledHost {
	n.last = n.last.Next()
	h := &profiledHost{network: n, node: n.AddNode(n.transport, n.last), addr: n.last}
	provider := h.node.Provider()
	if s.profile != "" {
		h.strict = verbstest.NewStrict(n.t, provider, s.profile, s.lockedMemory)
		provider = h.strict
		n.t.Cleanup(func() {
			left := h.strict.Pinned()
			if left != 0 {
				n.t.Errorf("%d bytes are still pinned", left)
			}
		})
	}
	h.faults = faulttest.Wrap(provider, 1)
	h.faults.SetScript(s.script)
	s.reactor.Provider = h.faults
	if s.unscripted {
		s.reactor.Provider = provider
	}
	h.Reactor = bed.Reactor(n.t, s.reactor)
	return h
}

func (h *profiledHost) listen(cfg conn.Config) string {
	if cfg.OnMessage == nil {
		cfg.OnMessage = bed.Echo
	}
	ln, err := conn.Listen(h.Reactor, netip.AddrPortFrom(h.addr, 0).String(), cfg)
	bed.Must(h.t, err)
	return ln.Addr().String()
}

func (h *profiledHost) usage() reactor.Usage { return bed.Usage(h.t, h.Reactor) }

// client is the dialler's end of a connection to an echo server.
type client struct {
	*conn.Conn
	network  *network
	received int
	last     []byte
}

func (h *profiledHost) tryDial(addr string, cfg conn.Config) (*client, error) {
	c := &client{network: h.network}
	cfg.NoRetry, cfg.OnMessage = true, func(_ *conn.Conn, m conn.Message) {
		c.received, c.last = c.received+1, append(c.last[:0], m.Bytes()...)
	}
	var err error
	c.Conn, err = conn.Dial(bed.Context(h.t), h.Reactor, addr, cfg)
	return c, err
}

func (h *profiledHost) dial(addr string, cfg conn.Config) *client {
	h.t.Helper()
	c, err := h.tryDial(addr, cfg)
	bed.Must(h.t, err)
	return c
}

// echo sends a message some times over, and waits for them all to come back.
func (c *client) echo(size, times int) {
	t, message, want := c.network.t, bed.Payload(c.received, size), c.received+times
	t.Helper()
	for range times {
		bed.Must(t, c.Send(message))
	}
	c.network.until("the echo has come", func() bool { return c.received == want })
	if !bytes.Equal(c.last, message) {
		t.Fatal("the echo differs from the message")
	}
}
