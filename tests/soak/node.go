//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/debug"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/badlink"
	"github.com/rdmareactor/rdmareactor/tests/internal/localtls"
	"github.com/rdmareactor/rdmareactor/tests/internal/traffic"
)

// ports is the first of a process's ports. The namespace has no other program.
type ports int

const (
	survivorPorts ports = 7100
	peerPorts     ports = 7200
	longestOutage       = 10 * time.Second
	// switchAddr is where the queue pairs of paired connections meet.
	switchAddr = "127.0.0.1:7000"
)

// errorsOnly leaves out the warnings, which every kill brings by the thousand.
var errorsOnly = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))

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
	// home has the listeners, whose connections the spread reactors take. The clients on
	// home pair, and those on unpaired do not.
	home, unpaired *reactor.Reactor
	spread         []*reactor.Reactor
	tls            *tls.Config
	clients        *clients

	// resting stops new work, so that figures are taken with nothing in flight.
	resting atomic.Bool
	// working counts the layers' clients that are at work.
	working atomic.Int64
	// exchanges has those of the layers, and features what the clients of messages have used.
	exchanges, features tally
	// accepted counts the peer's open connections for messages.
	accepted, resumes atomic.Int64
}

func newPairingReactor() (*reactor.Reactor, error) {
	rdma, fallback := badlink.Providers(netip.MustParseAddrPort(switchAddr))
	return reactor.New(reactor.Config{Provider: reactor.Any{RDMA: rdma, Fallback: fallback}, Logger: errorsOnly})
}

// startNode serves everything twice, because lending and Reads happen only without TLS.
func startNode(own ports) (n *node, err error) {
	n = &node{tls: localtls.Config(), spread: make([]*reactor.Reactor, 2)}
	n.tls.ClientAuth = tls.RequireAndVerifyClientCert
	n.unpaired, err = reactor.New(reactor.Config{Provider: reactor.Any{NoPairing: true}, Logger: errorsOnly})
	for _, r := range []**reactor.Reactor{&n.home, &n.spread[0], &n.spread[1]} {
		if err == nil {
			*r, err = newPairingReactor()
		}
	}
	if err != nil {
		return nil, err
	}
	return n, errors.Join(n.serve(own, false), n.serve(own, true))
}

func (n *node) serve(own ports, secure bool) error {
	for i, l := range traffic.Layers {
		cfg := n.config(secure, resumes(l.Name))
		cfg.Spread = n.spread
		_, err := l.Serve(n.home, own.addr(i+1, secure), cfg, true)
		if err != nil {
			return err
		}
	}
	cfg := n.config(secure, true)
	cfg.Spread = n.spread
	cfg.OnOpen = func(*conn.Conn) { n.accepted.Add(1) }
	cfg.OnMessage = func(c *conn.Conn, m conn.Message) { _ = c.Send(m.Bytes()) }
	cfg.OnClose = func(*conn.Conn, error) { n.accepted.Add(-1) }
	_, err := conn.Listen(n.home, own.addr(0, secure), cfg)
	return err
}

func (n *node) reactors() []*reactor.Reactor {
	return append([]*reactor.Reactor{n.home, n.unpaired}, n.spread...)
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

func (n *node) startClients(own, theirs ports, count int) (err error) {
	n.startUsers(own, theirs)
	n.clients, err = startClients(n, theirs, count)
	return err
}

// drain ends the process's work gracefully. A connection may fail meanwhile, as after a
// cut, but the drain must not hang.
func (n *node) drain() {
	var drains sync.WaitGroup
	// The drain of home covers its listeners' connections.
	for _, r := range []*reactor.Reactor{n.home, n.unpaired} {
		drains.Go(func() { _ = r.Drain(context.Background()) })
	}
	defer time.AfterFunc(patience, func() { n.hang(errors.New("the drain hung")) }).Stop()
	drains.Wait()
}

// hang is fail with the stack of every goroutine, and the status page.
func (n *node) hang(err error) {
	_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
	page := httptest.NewRecorder()
	debug.Handler(n.reactors()...).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/?format=json", nil))
	fmt.Fprintln(os.Stderr, page.Body)
	fail(err)
}

// shutdown fails unless every reactor releases all that it holds.
func (n *node) shutdown(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	n.resting.Store(true)
	for _, r := range n.reactors() {
		err = errors.Join(err, r.Shutdown(ctx))
	}
	return err
}
