package main

import (
	"crypto/rand"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// maxLeases is how many large values one connection may be reading.
const maxLeases = 256

// leases keep values for the clients that are reading them. A lease ends when it
// is released, at its time limit, or with its connection.
type leases struct {
	reactor *reactor.Reactor
	store   *store
	limit   time.Duration
	granted map[*conn.Conn]map[leaseID]grant
	count   int
}

type grant struct {
	value     *value
	stopTimer func()
}

func (l *leases) grant(c *conn.Conn, v *value) (id leaseID, err error) {
	if len(l.granted[c]) == maxLeases {
		return id, errBusy
	}
	_, _ = rand.Read(id[:])
	stop, err := l.reactor.AfterFunc(l.limit, func() { l.end(c, id) })
	if err != nil {
		return id, err
	}
	if l.granted[c] == nil {
		l.granted[c] = make(map[leaseID]grant)
	}
	l.granted[c][id] = grant{v, stop}
	v.refs++
	l.count++
	return id, nil
}

func (l *leases) end(c *conn.Conn, id leaseID) (found bool) {
	g, found := l.granted[c][id]
	if found {
		delete(l.granted[c], id)
		g.stopTimer()
		l.store.drop(g.value)
		l.count--
	}
	return found
}

func (l *leases) endAll(c *conn.Conn) {
	for id := range l.granted[c] {
		l.end(c, id)
	}
	delete(l.granted, c)
}
