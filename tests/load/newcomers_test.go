//go:build linux

package load

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// With a listener that accepts only in its own turn, the newcomers wait for ten echoes on
// each established connection.
func TestNewcomersGetAShareOfASaturatedLoop(t *testing.T) {
	const established, newcomers, mostEchoes = 1000, 960, 4
	var opened, served, servedAtLastOpen atomic.Int64
	far := reactor.Config{SharedMemory: reactor.SharedMemoryOff}
	client, server := bed.Reactor(t, far), bed.Reactor(t, far)
	ln := bed.Listen(t, server, conn.Config{
		OnOpen: func(*conn.Conn) {
			servedAtLastOpen.Store(served.Load())
			opened.Add(1)
		},
		OnMessage: func(c *conn.Conn, m conn.Message) {
			served.Add(1)
			bed.Echo(c, m)
		},
	})
	dialAll := func(r *reactor.Reactor, count int, cfg conn.Config) (conns []*conn.Conn) {
		for range count {
			c, err := conn.Start(t.Context(), r, ln.Addr().String(), cfg)
			bed.Must(t, err)
			conns = append(conns, c)
		}
		return conns
	}
	var stopped atomic.Bool
	defer stopped.Store(true)
	request := func(c *conn.Conn) {
		if !stopped.Load() {
			_ = c.Send([]byte("work"))
		}
	}
	// With both ends on it, the loop never runs out of work.
	dialAll(server, established, conn.Config{OnOpen: request, OnMessage: func(c *conn.Conn, _ conn.Message) { request(c) }})
	bed.Until(t, "the first are open", func() bool { return opened.Load() == established })

	// The server stands still while the dials start, so that their pace does not count.
	held := make(chan struct{})
	hold, resume := context.WithCancel(t.Context())
	defer resume()
	bed.Must(t, server.Post(func() {
		close(held)
		<-hold.Done()
	}))
	bed.Receive(t, held)
	waiting := dialAll(client, newcomers, conn.Config{})
	bed.Until(t, "the dials have started", func() bool {
		return !slices.ContainsFunc(waiting, func(c *conn.Conn) bool { return c.State() != fsm.Connecting })
	})
	before := served.Load()
	resume()
	bed.Until(t, "the newcomers are open", func() bool { return opened.Load() == established+newcomers })
	echoes := (servedAtLastOpen.Load() - before) / established
	if echoes > mostEchoes {
		t.Errorf("they have waited for %d echoes on each", echoes)
	}
}
