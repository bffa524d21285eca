//go:build linux

package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/datagram"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// rig runs nodes on one reactor, and gives them only the ticks that a test asks for.
type rig struct {
	*testing.T
	reactor *reactor.Reactor
	groups  byte
}

// withRig runs a test. On siw it checks the refusal instead.
func withRig(t *testing.T, test func(*rig)) {
	testenv.CheckLeaks(t)
	g := &rig{T: t, reactor: bed.Reactor(t, reactor.Config{})}
	if !strings.HasPrefix(testenv.Device(), "siw") {
		test(g)
	} else {
		_, err := start(bed.Context(t), g.reactor, g.settings("a"))
		if !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("a node on siw gave %v", err)
		}
	}
}

// settings give each node a group of its own, so that the test decides who meets.
func (g *rig) settings(name string) settings {
	g.groups++
	pid := os.Getpid()
	group := netip.AddrFrom4([4]byte{239, 100 + g.groups, byte(pid >> 8), byte(pid)})
	return settings{name: name, addr: testenv.HostPort(0), group: group, timeout: testenv.Patience}
}

func (g *rig) node(name string) *node {
	g.Helper()
	n, err := start(bed.Context(g), g.reactor, g.settings(name))
	bed.Must(g, err)
	return n
}

func (g *rig) onLoop(fn func()) {
	g.Helper()
	done := make(chan struct{})
	bed.Must(g, g.reactor.Post(func() {
		defer close(done)
		fn()
	}))
	bed.Receive(g, done)
}

func (g *rig) peer(from *datagram.Endpoint, to *node) datagram.Peer {
	g.Helper()
	peer, err := from.Resolve(bed.Context(g), to.endpoint.Addr().String())
	bed.Must(g, err)
	return peer
}

// acquaint makes other a member of n, without a word between them.
func (g *rig) acquaint(n, other *node) *member {
	g.Helper()
	m := &member{identity: other.self, peer: g.peer(n.endpoint, other), lastSeen: time.Now()}
	g.onLoop(func() { n.members[m.ID] = m })
	return m
}

// logs checks a node's next line of log.
func (g *rig) logs(n *node, about identity, phrase string) {
	g.Helper()
	got, want := bed.Receive(g, n.log), about.String()+" "+phrase
	if !strings.HasPrefix(got, want) {
		g.Fatalf("%v logs %q, want %q", n.self, got, want)
	}
}

func TestCrossedDialsLeaveTheLowerNodesConnection(t *testing.T) {
	withRig(t, func(g *rig) {
		low, high := g.node("a"), g.node("b")
		if low.self.ID > high.self.ID {
			low, high = high, low
		}
		up, down := g.acquaint(low, high), g.acquaint(high, low)
		for round := range bed.Scale(40, 4) {
			// Both dials start before the loop can deliver either.
			var winner, loser *conn.Conn
			g.onLoop(func() {
				if round%2 == 0 {
					high.connect(down)
				}
				low.connect(up)
				high.connect(down)
				winner, loser = up.conn, down.conn
			})
			g.logs(low, high.self, "is connected")
			g.logs(high, low.self, "is connected")
			bed.Receive(t, loser.Done())
			if loser.Info().Remote.IsValid() {
				t.Fatal("the higher node's dial opened too")
			}
			g.onLoop(func() {
				if up.conn != winner || down.conn.Info().Remote != winner.Info().Local {
					t.Error("the nodes do not share the lower one's connection")
				}
			})
			bed.Until(t, "two endpoints and one connection remain", func() bool { return bed.Usage(t, g.reactor).QPs == 4 })

			bed.Must(t, winner.Close())
			g.logs(low, high.self, "has closed")
			g.logs(high, low.self, "has closed")
		}
	})
}

func TestUpdatesGoByDatagramWhileTheConnectionIsDown(t *testing.T) {
	withRig(t, func(g *rig) {
		a, b := g.node("a"), g.node("b")
		// From one hello they find each other and connect.
		toB := g.peer(a.endpoint, b)
		a.greet(toB)
		bothLog := func(phrase string) {
			t.Helper()
			g.logs(a, b.self, phrase)
			g.logs(b, a.self, phrase)
		}
		bothTick := func() {
			g.onLoop(func() {
				a.tick()
				b.tick()
			})
		}
		bothLog("is at ")
		bothLog("is connected")
		bothTick()
		bothLog("sends its updates by connection, from number 2")

		g.onLoop(func() { a.members[b.self.ID].conn.Abort() })
		bothLog("is disconnected")
		bothTick()
		bothLog("sends its updates by datagram, from number 3")

		// A dial that fails is told, and changes nothing.
		a.listener.Pause()
		a.greet(toB)
		g.logs(b, a.self, "cannot be dialled")
		bothTick()
		bed.Until(t, "the next updates have come", func() (both bool) {
			g.onLoop(func() { both = a.members[b.self.ID].count == 4 && b.members[a.self.ID].count == 4 })
			return both
		})

		a.listener.Resume()
		a.greet(toB)
		bothLog("is connected")
		bothTick()
		bothLog("sends its updates by connection, from number 5")

		bed.Must(t, a.stop())
		g.logs(b, a.self, "has closed")
		g.onLoop(func() {
			b.members[a.self.ID].lastSeen = time.Now().Add(-2 * b.timeout)
			b.tick()
		})
		g.logs(b, a.self, "is gone")
		bed.Must(t, b.stop())
		bed.Idle(t, g.reactor)
	})
}

func TestOnlyAMembersFirstDialIsTaken(t *testing.T) {
	withRig(t, func(g *rig) {
		a, b := g.node("a"), g.node("b")
		m := g.acquaint(b, a)
		g.acquaint(a, b)
		g.onLoop(func() { b.connect(m) })
		g.logs(a, b.self, "is connected")
		for _, c := range []struct {
			data   []byte
			reason string
		}{
			{nil, reasonWrongNode},
			{introduction(b.self.ID, a.self.ID+1), reasonWrongNode},
			{introduction(b.self.ID+1, a.self.ID), reasonStranger},
			{introduction(b.self.ID, a.self.ID), reasonConnected},
		} {
			_, err := conn.Dial(bed.Context(t), g.reactor, a.self.Addr.String(), conn.Config{PrivateData: c.data})
			rejected, ok := errors.AsType[*conn.RejectedError](err)
			if !ok || rejected.Reason != c.reason {
				t.Errorf("introduced as %x: got %v, want %q", c.data, err, c.reason)
			}
		}
	})
}

func TestJunkAndOldUpdatesAreIgnoredAndMembersBounded(t *testing.T) {
	withRig(t, func(g *rig) {
		n := g.node("a")
		sender, err := datagram.Open(bed.Context(t), g.reactor, testenv.HostPort(0), datagram.Config{})
		bed.Must(t, err)
		to := g.peer(sender, n)
		send := func(b []byte) { bed.Must(t, sender.Send(to, b)) }
		// These are all updates, which lead to no dial.
		update := func(id int, name, addr string) []byte {
			return fmt.Appendf(nil, `{"id":%d,"name":%q,"addr":%q,"count":1}`, id, name, addr)
		}
		addr := n.self.Addr.String()
		for _, junk := range [][]byte{
			nil, []byte("null"), []byte("[1]"), bed.Payload(1, 200), update(-1, "x", addr),
			update(1, "", addr), update(1, "two\nlines", addr), update(1, strings.Repeat("x", maxName+1), addr),
			update(1, "x", ""), update(1, "x", "localhost:1"), update(1, "x", "0.0.0.0:1"), update(1, "x", "[::1%a\nb]:1"),
		} {
			send(junk)
		}
		for id := range uint64(maxMembers) {
			member := identity{ID: 2 + id, Name: "b", Addr: n.self.Addr}
			send(message{member, 7}.encode())
			g.logs(n, member, "is at "+addr)
			g.logs(n, member, "sends its updates by datagram, from number 7")
		}

		first, second := identity{2, "b", n.self.Addr}, identity{3, "b", n.self.Addr}
		send(update(1, "surplus", addr))
		send(message{first, 6}.encode())
		send(message{second, 8}.encode())
		bed.Until(t, "the last update has come", func() (come bool) {
			g.onLoop(func() { come = n.members[second.ID].count == 8 })
			return come
		})
		g.onLoop(func() {
			if len(n.members) != maxMembers || n.members[first.ID].count != 7 {
				t.Errorf("%d members, the first at update %d", len(n.members), n.members[first.ID].count)
			}
		})
	})
}

func TestLongestMessageFits(t *testing.T) {
	addr := netip.MustParseAddrPort("[fe80:ffff:ffff:ffff:ffff:ffff:ffff:ffff%fifteen-letters]:65535")
	longest := message{identity{^uint64(0), strings.Repeat("<", maxName), addr}, ^uint64(0)}
	got, ok := decode(longest.encode())
	if !ok || got != longest || len(longest.encode()) > maxMessage {
		t.Errorf("%d bytes decode to %+v, %v", len(longest.encode()), got, ok)
	}
}
