//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/localtls"
)

// ports is the first of a process's ports. The namespace has no other program.
type ports int

const (
	survivorPorts ports = 7100
	peerPorts     ports = 7200
	longestOutage       = 10 * time.Second
)

// addr is that of service 0, which echoes messages, or of a layer, counted from 1.
func (p ports) addr(service int, secure bool) string {
	port := int(p) + 2*service
	if secure {
		port++
	}
	return fmt.Sprintf("127.0.0.1:%d", port)
}

// node is the servers and the clients of one process.
type node struct {
	// The first reactor has the listeners and the clients, and the others accept.
	reactors []*reactor.Reactor
	tls      *tls.Config
	clients  *clients

	// resting stops new work, so that figures are taken with nothing in flight.
	resting atomic.Bool
	// working counts the layers' clients, and exchanges what each layer has completed.
	working   atomic.Int64
	exchanges [len(layers)]atomic.Int64
	// accepted counts the peer's open connections for messages.
	accepted       atomic.Int64
	resumes, rings atomic.Int64
}

// startNode serves everything twice, because lending and Reads happen only without TLS.
func startNode(own ports) (n *node, err error) {
	n = &node{tls: localtls.Config()}
	n.tls.ClientAuth = tls.RequireAndVerifyClientCert
	for range 3 {
		r, err := reactor.New(reactor.Config{Provider: reactor.Any{}})
		if err != nil {
			return nil, err
		}
		n.reactors = append(n.reactors, r)
	}
	for _, secure := range []bool{false, true} {
		cfg := n.config(secure, true)
		cfg.Spread = n.reactors[1:]
		for i, l := range layers {
			err = errors.Join(err, l.serve(n.reactors[0], own.addr(i+1, secure), cfg))
		}
		cfg.OnOpen = func(*conn.Conn) { n.accepted.Add(1) }
		cfg.OnMessage = func(c *conn.Conn, m conn.Message) { _ = c.Send(m.Bytes()) }
		cfg.OnClose = func(*conn.Conn, error) { n.accepted.Add(-1) }
		_, listenErr := conn.Listen(n.reactors[0], own.addr(0, secure), cfg)
		err = errors.Join(err, listenErr)
	}
	return n, err
}

func (n *node) config(secure, resumable bool) (cfg conn.Config) {
	if secure {
		cfg.TLS = n.tls
	}
	if resumable {
		cfg.Resume = longestOutage
	}
	return cfg
}

func (n *node) startClients(theirs ports, count int) (err error) {
	for i := range layers {
		go n.exercise(i, theirs, false)
		go n.exercise(i, theirs, true)
	}
	n.clients, err = startClients(n, theirs, count)
	return err
}

// shutdown fails unless every reactor releases all that it holds.
func (n *node) shutdown(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	n.resting.Store(true)
	for _, r := range n.reactors {
		err = errors.Join(err, r.Shutdown(ctx))
	}
	return err
}

// unused reports the features that a run was too short, or too broken, to reach.
func (n *node) unused() (err error) {
	counts := map[string]int64{"resuming": n.resumes.Load(), "shared memory": n.rings.Load()}
	for i, l := range layers {
		counts[l.name] = n.exchanges[i].Load()
	}
	for name, count := range counts {
		if count == 0 {
			err = errors.Join(err, fmt.Errorf("nothing used %s", name))
		}
	}
	return err
}
