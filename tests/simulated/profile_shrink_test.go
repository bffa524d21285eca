package simulated

import (
	"fmt"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// slab is the number of buffers in one, by default.
const slab = 256

// burst opens connections, and keeps each busy enough to widen its window.
func burst(near *profiledHost, addr string, connections int) (clients []*client) {
	for range connections {
		c := near.dial(addr, conn.Config{})
		c.echo(4000, 600)
		clients = append(clients, c)
	}
	return clients
}

func wantBuffers(h *profiledHost, least, most int) {
	h.t.Helper()
	u := h.usage()
	if u.Pool.Buffers < least || u.Pool.Buffers > most {
		h.t.Fatalf("want %d to %d buffers; got %+v", least, most, u)
	}
}

func TestPoolShrinksWhileConnectionsRest(t *testing.T) {
	for _, private := range []bool{false, true} {
		t.Run(fmt.Sprint("private queues: ", private), func(t *testing.T) {
			n := newNetwork(t, verbs.RoCE)
			near, server := n.host(setup{}), n.host(setup{})
			clients := burst(near, server.listen(conn.Config{PrivateQueue: private}), 12)
			for range 2 {
				wantBuffers(server, 6*slab, 20*slab)
				n.Advance(15 * time.Second)
				wantBuffers(server, slab, slab)
				wantBuffers(near, slab, slab)
				for _, c := range clients {
					c.echo(4000, 600)
				}
			}
		})
	}
}

func TestPoolKeepsItsSlabsBetweenFrequentBursts(t *testing.T) {
	n := newNetwork(t, verbs.RoCE)
	near, server := n.host(setup{}), n.host(setup{})
	addr := server.listen(conn.Config{})
	for range 5 {
		for _, c := range burst(near, addr, 6) {
			bed.Must(t, c.Close())
		}
		before := server.usage().Pool.Buffers
		n.Advance(1500 * time.Millisecond)
		wantBuffers(server, max(before, 4*slab), before+slab)
	}
}

func TestRetainedMessageKeepsOnlyItsOwnSlab(t *testing.T) {
	n := newNetwork(t, verbs.RoCE)
	near, server := n.host(setup{}), n.host(setup{})
	var kept *conn.Retained
	clients := burst(near, server.listen(conn.Config{OnMessage: func(c *conn.Conn, m conn.Message) {
		bed.Echo(c, m)
		if len(m.Bytes()) == 3000 {
			kept = m.Retain()
		}
	}}), 12)
	last := clients[len(clients)-1]
	last.echo(3000, 1)
	n.Advance(15 * time.Second)
	wantBuffers(server, slab, 2*slab)
	if string(kept.Bytes()) != string(last.last) {
		t.Error("the retained message changed")
	}
	kept.Release()
	n.Advance(5 * time.Second)
	wantBuffers(server, slab, slab)
}

// An adapter cannot give back a posted receive, so only traffic or a close can.
func TestPoolShrinksOnAnAdapter(t *testing.T) {
	for name, rest := range map[string]func(*network, []*client){
		"light traffic": func(n *network, clients []*client) {
			for range 300 {
				for _, c := range clients {
					c.echo(1, 1)
				}
				n.Advance(100 * time.Millisecond)
			}
		},
		"heartbeats": func(n *network, _ []*client) { n.Advance(25 * time.Minute) },
		"closed": func(n *network, clients []*client) {
			for _, c := range clients {
				bed.Must(n.t, c.Close())
			}
		},
	} {
		for _, profile := range []verbstest.Profile{verbstest.MLX5, verbstest.IRDMA} {
			t.Run(fmt.Sprint(name, "/", profile), func(t *testing.T) {
				n := newNetwork(t, profile.Transport())
				server := n.host(setup{profile: profile})
				clients := burst(n.host(setup{}), server.listen(conn.Config{}), 12)
				wantBuffers(server, 8*slab, 20*slab)
				before := server.strict.Pinned()
				n.Advance(7 * time.Second)
				rest(n, clients)
				n.Advance(5 * time.Second)
				wantBuffers(server, slab, 2*slab)
				after := server.strict.Pinned()
				if after > before-6*mib {
					t.Errorf("%d KiB were pinned, and %d still are", before/kib, after/kib)
				}
			})
		}
	}
}

func TestNewcomerGetsTheReceivesThatOthersGaveUp(t *testing.T) {
	for name, tc := range map[string]struct {
		profile verbstest.Profile
		private bool
	}{"shared": {}, "private": {private: true}, "adapter": {profile: verbstest.MLX5}} {
		t.Run(name, func(t *testing.T) {
			n := newNetwork(t, verbs.RoCE)
			near := n.host(setup{})
			server := n.host(setup{profile: tc.profile, reactor: reactor.Config{Pool: pool.Config{MaxBytes: 4 * mib}}})
			addr := server.listen(conn.Config{PrivateQueue: tc.private})
			burst(near, addr, 8)
			n.Advance(8 * time.Second)
			before := server.usage().Promised
			burst(near, addr, 1)
			window := server.usage().Promised - before
			if window < 128 {
				t.Errorf("the newcomer has %d credits: %+v", window, server.usage())
			}
		})
	}
}
