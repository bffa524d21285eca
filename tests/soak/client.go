//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

const (
	// Each client sends a burst once in every round of turns.
	turnPeriod = 50 * time.Millisecond
	turns      = 20
	burst      = 3
	headerSize = 16
)

// clients is the whole crowd. What is not atomic belongs to the loop.
type clients struct {
	reactor *reactor.Reactor
	all     []*client
	turn    int
	scratch []byte

	// resting stops new bursts, so that figures are taken with nothing in flight.
	resting atomic.Bool
	// proven counts the open connections that have had an echo, and awaited the
	// echoes that open connections are owed.
	proven, awaited atomic.Int64
	opens, echoes   atomic.Int64
	failure         atomic.Pointer[error]
}

// client numbers its messages through all its connections, so that one which is
// replayed on a later connection shows.
type client struct {
	*clients
	conn           *conn.Conn
	id             uint64
	sent, expected uint64
	open, echoed   bool
}

func startClients(addr string, count int) (*clients, error) {
	r, err := reactor.New(reactor.Config{Provider: iwarp.Provider{}})
	if err != nil {
		return nil, err
	}
	crowd := &clients{reactor: r}
	for id := range uint64(count) {
		c := &client{clients: crowd, id: id}
		c.conn, err = conn.Start(context.Background(), r, addr, conn.Config{
			Reconnect: true, HealthyAfter: time.Second,
			OnOpen: c.opened, OnMessage: c.received, OnClose: c.closed,
			OnDialError: func(_ *conn.Conn, err *conn.DialError) { c.fail("gave up: %v", err) },
		})
		if err != nil {
			return nil, err
		}
		crowd.all = append(crowd.all, c)
	}
	return crowd, r.Post(crowd.takeTurn)
}

func (cs *clients) takeTurn() {
	for i := cs.turn % turns; i < len(cs.all) && !cs.resting.Load(); i += turns {
		cs.all[i].send(cs.all[i].conn)
	}
	cs.turn++
	// This fails only when the reactor has closed.
	_, _ = cs.reactor.AfterFunc(turnPeriod, cs.takeTurn)
}

// verdict returns the first thing that went wrong.
func (cs *clients) verdict() error {
	if err := cs.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *client) fail(format string, args ...any) {
	err := fmt.Errorf("client %d %s", c.id, fmt.Sprintf(format, args...))
	c.failure.CompareAndSwap(nil, &err)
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
	switch got := m.Bytes(); {
	case !c.open || c.expected == c.sent:
		c.fail("got a message that it was not owed: %.16x", got)
		return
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
