//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	// Each client sends a burst once in every round of turns.
	turnPeriod = 50 * time.Millisecond
	turns      = 20
	burst      = 3
	headerSize = 16
	// The first few clients send in every turn, and enough to get rings.
	busyClients = 4
	busyBursts  = 8
)

// clients is the whole crowd.
type clients struct {
	node *node
	all  []*conn.Conn

	// proven counts the open connections that have had an echo, and awaited the
	// echoes that open connections are owed.
	proven, awaited atomic.Int64
	opens, echoes   atomic.Int64
}

// group is the clients of one reactor, and belongs to its loop.
type group struct {
	*clients
	reactor *reactor.Reactor
	members []*client
	turn    int
	scratch []byte
}

// client numbers its messages through all its connections, so that one which is
// replayed on a later connection shows.
type client struct {
	*group
	conn           *conn.Conn
	id             uint64
	sent, expected uint64
	open, echoed   bool
}

// startClients has an eighth of them pair.
func startClients(n *node, theirs ports, count int) (*clients, error) {
	crowd := &clients{node: n}
	n.features.expect("resuming", "shared memory", "pairing")
	paired, unpaired := &group{clients: crowd, reactor: n.home}, &group{clients: crowd, reactor: n.unpaired}
	split := uint64(count+7) / 8
	return crowd, errors.Join(paired.start(theirs, 0, split), unpaired.start(theirs, split, uint64(count)))
}

// start gives TLS to half of the clients, and resuming to half of each half.
func (g *group) start(theirs ports, firstID, endID uint64) (err error) {
	n := g.node
	for id := firstID; id < endID; id++ {
		c, secure := &client{group: g, id: id}, id&1 != 0
		cfg := n.config(secure, id&2 != 0)
		cfg.Reconnect, cfg.HealthyAfter = true, time.Second
		cfg.OnOpen, cfg.OnMessage, cfg.OnClose = c.opened, c.received, c.closed
		cfg.OnResume = func(*conn.Conn, conn.Break) {
			n.resumes.Add(1)
			n.features.add("resuming")
		}
		cfg.OnDialError = func(_ *conn.Conn, err *conn.DialError) {
			if !errors.Is(err, reactor.ErrClosed) {
				c.fail("gave up: %v", err)
			}
		}
		c.conn, err = conn.Start(context.Background(), g.reactor, theirs.addr(0, secure), cfg)
		if err != nil {
			return err
		}
		g.members, g.all = append(g.members, c), append(g.all, c.conn)
	}
	return g.reactor.Post(g.takeTurn)
}

func (g *group) takeTurn() {
	for i, c := range g.members {
		switch {
		case g.node.resting.Load():
		case i < busyClients:
			for range busyBursts {
				c.send(c.conn)
			}
			info := c.conn.Info()
			if info.SharedMemory {
				g.node.features.add("shared memory")
			}
			if info.Pairing != nil {
				g.node.features.add("pairing")
			}
		case i%turns == g.turn%turns:
			c.send(c.conn)
		}
	}
	g.turn++
	// This fails only when the reactor has closed.
	_, _ = g.reactor.AfterFunc(turnPeriod, g.takeTurn)
}

// paired counts the connections that are, each of which has a second descriptor.
func (cs *clients) paired() (n int) {
	for _, c := range cs.all {
		if c.Info().Pairing != nil {
			n++
		}
	}
	return n
}

func (c *client) fail(format string, args ...any) {
	fail(fmt.Errorf("client %d %s", c.id, fmt.Sprintf(format, args...)))
}

// message follows from its number. Most are small; some are split, and some are
// large enough to go by Read.
func (c *client) message(number uint64) []byte {
	random := rand.NewPCG(c.id, number)
	words := random.Uint64() % 32
	switch random.Uint64() % 200 {
	case 0:
		words += 8 << 10
	case 1, 2, 3, 4:
		words += 1 << 10
	}
	b := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(c.scratch[:0], c.id), number)
	for range words {
		b = binary.BigEndian.AppendUint64(b, random.Uint64())
	}
	c.scratch = b
	return b
}

func (c *client) send(on *conn.Conn) {
	for range burst {
		if on.Send(c.message(c.sent)) != nil {
			return
		}
		c.sent++
		c.awaited.Add(1)
	}
}

func (c *client) opened(on *conn.Conn) {
	if c.open {
		c.fail("was opened twice without a close")
	}
	c.open = true
	c.opens.Add(1)
	c.send(on)
}

func (c *client) received(_ *conn.Conn, m conn.Message) {
	got := m.Bytes()
	switch {
	case !c.open || c.expected == c.sent:
		c.fail("got a message that it was not owed: %.16x", got)
	case len(got) >= headerSize && binary.BigEndian.Uint64(got[8:]) != c.expected:
		c.fail("got message %d when %d was due", binary.BigEndian.Uint64(got[8:]), c.expected)
	case !bytes.Equal(got, c.message(c.expected)):
		c.fail("got message %d corrupt", c.expected)
	}
	c.expected++
	c.awaited.Add(-1)
	c.echoes.Add(1)
	if !c.echoed {
		c.echoed = true
		c.proven.Add(1)
	}
}

func (c *client) closed(*conn.Conn, error) {
	if !c.open {
		c.fail("was closed without being open")
	}
	if c.echoed {
		c.proven.Add(-1)
	}
	c.awaited.Add(-int64(c.sent - c.expected))
	c.open, c.echoed, c.expected = false, false, c.sent
}
