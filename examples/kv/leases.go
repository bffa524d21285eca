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
	held    map[*conn.Conn]map[leaseID]hold
	count   int
}

type hold struct {
	value     *value
	stopTimer func()
}

func (l *leases) grant(c *conn.Conn, v *value) (id leaseID, err error) {
	if len(l.held[c]) == maxLeases {
		return id, errBusy
	}
	_, _ = rand.Read(id[:])
	stop, err := l.reactor.AfterFunc(l.limit, func() { l.end(c, id) })
	if err != nil {
		return id, err
	}
	if l.held[c] == nil {
		l.held[c] = make(map[leaseID]hold)
	}
	l.held[c][id] = hold{v, stop}
	v.holders++
	l.count++
	return id, nil
}

func (l *leases) end(c *conn.Conn, id leaseID) (found bool) {
	h, found := l.held[c][id]
	if found {
		delete(l.held[c], id)
		h.stopTimer()
		l.store.drop(h.value)
		l.count--
	}
	return found
}

func (l *leases) endAll(c *conn.Conn) {
	for id := range l.held[c] {
		l.end(c, id)
	}
	delete(l.held, c)
}
