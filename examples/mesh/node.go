package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	maxMembers  = 256
	maxLogLines = 1024
)

// node is this process's part in the mesh. Once it is running, only the reactor's
// loop changes it, so it needs no lock.
type node struct {
	settings
	reactor  *reactor.Reactor
	self     identity
	listener *conn.Listener
	endpoint *datagram.Endpoint
	everyone datagram.Peer
	// log carries lines to print away from the loop, which must not block.
	log chan string

	running bool
	members map[uint64]*member
	count   uint64
}

// member is another node.
type member struct {
	identity
	link
	// peer is where its latest datagram came from.
	peer     datagram.Peer
	lastSeen time.Time
	// count is its latest update, and via names how that came.
	count uint64
	via   string
}

// start makes a node and says hello. After an error, the reactor's end tidies up.
func start(ctx context.Context, r *reactor.Reactor, s settings) (n *node, err error) {
	n = &node{settings: s, reactor: r, log: make(chan string, maxLogLines), members: map[uint64]*member{}}
	// Datagrams and connections have separate ports, so both can take one address.
	n.endpoint, err = datagram.Open(ctx, r, s.addr, datagram.Config{OnMessage: n.onDatagram})
	if err != nil {
		return nil, err
	}
	n.listener, err = conn.Listen(r, s.addr, n.connConfig())
	if err != nil {
		return nil, err
	}
	n.self = identity{ID: rand.Uint64(), Name: s.name, Addr: n.listener.Addr()}
	n.everyone, err = n.endpoint.Join(ctx, s.groupFor(n.self.Addr.Addr()))
	if err != nil {
		return nil, err
	}
	return n, r.Post(func() {
		n.running = true
		n.tick()
	})
}

// tick says hello to the group, and sends each member an update. Both may be lost,
// as the next tick makes up for that.
func (n *node) tick() {
	n.greet(n.everyone)
	n.count++
	update := message{n.self, n.count}.encode()
	for id, m := range n.members {
		switch {
		case m.open && m.conn.Send(update) == nil:
		case m.conn == nil && time.Since(m.lastSeen) > n.timeout:
			delete(n.members, id)
			n.logf("%v is gone", m)
		default:
			_ = n.endpoint.Send(m.peer, update)
		}
	}
}

func (n *node) greet(to datagram.Peer) { _ = n.endpoint.Send(to, message{identity: n.self}.encode()) }

func (n *node) onDatagram(_ *datagram.Endpoint, d datagram.Message) {
	msg, ok := decode(d.Bytes())
	if !ok || !n.running || msg.ID == n.self.ID {
		return
	}
	m := n.members[msg.ID]
	if m == nil {
		if len(n.members) == maxMembers {
			return
		}
		m = &member{identity: msg.identity}
		n.members[m.ID] = m
		n.logf("%v is at %v", m, m.Addr)
		// A newcomer need not wait for our next tick.
		n.greet(d.From())
	}
	m.peer = d.From()
	n.update(m, msg, "datagram")
	if msg.Count == 0 {
		// Hellos pace the dials, and a node that is gone gets none.
		n.connect(m)
	}
}

func (n *node) onMessage(c *conn.Conn, received conn.Message) {
	m := c.Value().(*member)
	msg, ok := decode(received.Bytes())
	if ok && msg.ID == m.ID {
		n.update(m, msg, "connection")
	}
}

// update takes a message unless a later one has overtaken it.
func (n *node) update(m *member, msg message, via string) {
	m.lastSeen = time.Now()
	if msg.Count <= m.count {
		return
	}
	m.count = msg.Count
	if m.via != via {
		m.via = via
		n.logf("%v sends its updates by %s, from number %d", m, via, m.count)
	}
}

// logf drops the line if the output is far behind.
func (n *node) logf(format string, args ...any) {
	select {
	case n.log <- fmt.Sprintf(format, args...):
	default:
	}
}

// stop closes every connection gracefully. Each ends within the timeout.
func (n *node) stop() error {
	closing := make(chan []*conn.Conn, 1)
	err := n.reactor.Post(func() {
		n.running = false
		_, _ = n.endpoint.Close(), n.listener.Close()
		var conns []*conn.Conn
		for _, m := range n.members {
			if m.conn != nil {
				conns = append(conns, m.conn)
				_ = m.conn.Close()
			}
		}
		closing <- conns
	})
	if err != nil {
		return err
	}
	for _, c := range <-closing {
		<-c.Done()
	}
	return nil
}
