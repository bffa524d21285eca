//go:build linux

package load

import (
	"io"
	"net"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// The server admits connections until its pool is spoken for, and they all then use their
// credit at once while it holds every frame.
func TestIdleEmbeddedConnectionsHoldNoReceivesAndKeepTheirPromises(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const buffers = 4500
	client := bed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	server := bed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}, Pool: pool.Config{SlabSize: 16 << 10, MaxBytes: buffers * 4 << 10}})
	accepted, echoes := make(chan *conn.Conn, buffers), make(chan struct{}, buffers)
	ln := bed.Listen(t, server, conn.Config{OnMessage: bed.Echo, OnOpen: func(c *conn.Conn) {
		c.Pause()
		accepted <- c
	}})
	var conns []*conn.Conn
	for cfg := (conn.Config{NoRetry: true, OnMessage: func(*conn.Conn, conn.Message) { echoes <- struct{}{} }}); ; {
		c, err := conn.Dial(bed.Context(t), client, ln.Addr().String(), cfg)
		if err != nil {
			break
		}
		conns = append(conns, c)
	}
	idle := bed.Usage(t, server)
	if len(conns) < buffers/4 || idle.Promised > buffers || idle.Pool.InUse > len(conns) {
		t.Fatalf("%d connections were admitted, with %+v", len(conns), idle)
	}
	for _, c := range conns {
		bed.Must(t, c.Send(make([]byte, 4000)))
	}
	bed.Until(t, "every frame has arrived", func() bool {
		u := bed.Usage(t, server)
		return u.Pool.InUse-u.Posted >= len(conns)
	})
	for range conns {
		bed.Receive(t, accepted).Resume()
	}
	for range conns {
		bed.Receive(t, echoes)
	}
	bed.Until(t, "the buffers have gone back", func() bool { return bed.Usage(t, server).Pool.InUse <= len(conns) })
	for _, c := range conns {
		bed.Must(t, c.Close())
	}
	bed.Idle(t, client, server)
}

// halfFrames relays connections to an address. Once holding is set, it passes on only the
// first half of what a dialler sends next, and then reports to cut.
func halfFrames(t *testing.T, to string, holding *atomic.Bool, cut chan<- struct{}) string {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	bed.Must(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	relay := func(near, far net.Conn) {
		defer near.Close()
		defer far.Close()
		go func() { _, _ = io.Copy(near, far) }()
		p := make([]byte, 4096)
		n, err := near.Read(p)
		for ; err == nil && (!holding.Load() || n < 1000); n, err = near.Read(p) {
			_, _ = far.Write(p[:n])
		}
		_, _ = far.Write(p[:n/2])
		cut <- struct{}{}
		_, _ = io.Copy(io.Discard, near)
	}
	go func() {
		for near, err := ln.Accept(); err == nil; near, err = ln.Accept() {
			far, err := net.Dial("tcp", to)
			if err == nil {
				go relay(near, far)
			}
		}
	}()
	return ln.Addr().String()
}

func TestPeersThatStopInTheMiddleOfAFrameStarveNobody(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const stuck = 700
	client, server := bed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}}), bed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	ln := bed.Listen(t, server, conn.Config{OnMessage: bed.Echo, HeartbeatTimeout: -1})
	var holding atomic.Bool
	cut, conns := make(chan struct{}, stuck), make([]*conn.Conn, stuck)
	addr := halfFrames(t, ln.Addr().String(), &holding, cut)
	for i := range conns {
		var err error
		conns[i], err = conn.Dial(bed.Context(t), client, addr, conn.Config{HeartbeatTimeout: -1})
		bed.Must(t, err)
	}
	var cfg conn.Config
	healthy := bed.End{Recorder: bed.Record(&cfg)}
	healthy.Conn = bed.Dial(t, client, ln, cfg)
	holding.Store(true)
	for i, c := range conns {
		bed.Must(t, c.Send(make([]byte, 2000)))
		bed.Receive(t, cut)
		message := bed.Payload(i, 64)
		bed.Must(t, healthy.Send(message))
		healthy.Expect(t, message)
	}
}
