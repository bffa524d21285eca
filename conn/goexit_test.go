//go:build linux

package conn_test

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// exitBed is a reactor on which every call of exit ends the loop's goroutine.
type exitBed struct {
	*testing.T
	r     *reactor.Reactor
	exits atomic.Int32
	// ends holds the channels that must close by themselves.
	ends []<-chan struct{}
}

func (b *exitBed) exit() {
	b.exits.Add(1)
	runtime.Goexit()
}

func (b *exitBed) start(addr string, cfg conn.Config) {
	cfg.NoRetry = cfg.Backoff == nil
	c, err := conn.Start(testbed.Context(b), b.r, addr, cfg)
	testbed.Must(b, err)
	b.ends = append(b.ends, c.Done())
}

func (b *exitBed) listen(cfg conn.Config) string { return testbed.Listen(b, b.r, cfg).Addr().String() }

func (b *exitBed) connect(client, server conn.Config) *conn.Conn {
	c := testbed.Dial(b, b.r, testbed.Listen(b, b.r, server), client)
	b.ends = append(b.ends, c.Done())
	return c
}

func (b *exitBed) memory() conn.Slice {
	region, err := conn.Register(make([]byte, 64), conn.LocalWrite|conn.RemoteRead)
	testbed.Must(b, err)
	b.Cleanup(func() { _ = region.Close() })
	return region.All()
}

func TestGoexitInAnyCallbackHarmsNoOtherConnection(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	var plain conn.Config
	sendTwo := func(c *conn.Conn) { _, _ = c.Send(nil), c.Send(nil) }
	for name, provoke := range map[string]func(*exitBed){
		"OnRequest": func(b *exitBed) {
			b.start(b.listen(conn.Config{OnRequest: func(*conn.Request) { b.exit() }}), plain)
		},
		"OnOpen of a dial": func(b *exitBed) { b.start(b.listen(plain), conn.Config{OnOpen: func(*conn.Conn) { b.exit() }}) },
		"OnOpen of an accept": func(b *exitBed) {
			b.start(b.listen(conn.Config{OnOpen: func(*conn.Conn) { b.exit() }}), plain)
		},
		"OnMessage": func(b *exitBed) {
			sendTwo(b.connect(plain, conn.Config{OnMessage: func(*conn.Conn, conn.Message) { b.exit() }}))
		},
		"OnMessage, large": func(b *exitBed) {
			_ = b.connect(plain, conn.Config{OnMessage: func(*conn.Conn, conn.Message) { b.exit() }}).Send(make([]byte, 200<<10))
		},
		"OnMessage, raw": func(b *exitBed) {
			raw := &conn.RawConfig{}
			sendTwo(b.connect(conn.Config{Raw: raw}, conn.Config{Raw: raw, OnMessage: func(*conn.Conn, conn.Message) { b.exit() }}))
		},
		"OnWritable": func(b *exitBed) {
			b.start(b.listen(plain), conn.Config{MaxBacklog: 1, OnWritable: func(*conn.Conn) { b.exit() }, OnOpen: func(c *conn.Conn) {
				for c.Send(make([]byte, 64<<10)) == nil { //nolint:revive // It fills the backlog.
				}
			}})
		},
		"OnPeerClose": func(b *exitBed) {
			_ = b.connect(plain, conn.Config{OnPeerClose: func(*conn.Conn) { b.exit() }}).Close()
		},
		"OnPeerDrain": func(b *exitBed) {
			ln := testbed.Listen(b, b.r, plain)
			b.start(ln.Addr().String(), conn.Config{OnPeerDrain: func(*conn.Conn) { b.exit() }, OnOpen: func(*conn.Conn) { ln.ShutdownFunc(time.Hour, nil) }})
		},
		"OnClose": func(b *exitBed) {
			cfg := conn.Config{OnClose: func(*conn.Conn, error) { b.exit() }}
			_ = b.connect(cfg, cfg).Close()
		},
		"OnClose with Reconnect": func(b *exitBed) {
			b.start(b.listen(conn.Config{OnMessage: func(c *conn.Conn, _ conn.Message) { c.Abort() }}), conn.Config{
				Reconnect: true, OnOpen: sendTwo, OnClose: func(*conn.Conn, error) { b.exit() },
				Backoff: func() backoff.BackOff { return backoff.WithMaxRetries(&backoff.ZeroBackOff{}, 2) },
			})
		},
		"OnDialError": func(b *exitBed) {
			b.start(testbed.VacantAddr(b, b.r), conn.Config{OnDialError: func(*conn.Conn, *conn.DialError) { b.exit() }})
		},
		"Backoff": func(b *exitBed) {
			b.start(testbed.VacantAddr(b, b.r), conn.Config{Backoff: func() backoff.BackOff {
				b.exit()
				return nil
			}})
		},
		"Scatter": func(b *exitBed) {
			b.start(b.listen(conn.Config{Raw: &conn.RawConfig{}}), conn.Config{Raw: &conn.RawConfig{
				Scatter: func(*conn.Conn) [][]conn.Slice {
					b.exit()
					return nil
				},
			}})
		},
		"Done": func(b *exitBed) {
			op := conn.Op{Kind: conn.OpSend, Local: []conn.Slice{b.memory()}, Done: func(error) { b.exit() }}
			testbed.Must(b, b.connect(plain, plain).Post(op, op, op))
			testbed.Until(b, "every Done has been called", func() bool { return b.exits.Load() == 3 })
		},
		"DescribeFunc": func(b *exitBed) {
			testbed.Must(b, b.connect(plain, plain).DescribeFunc(b.memory(), func(conn.Descriptor, error) { b.exit() }))
		},
		"ListenFunc": func(b *exitBed) {
			testbed.Must(b, conn.ListenFunc(b.r, testenv.HostPort(0), plain, func(*conn.Listener, error) { b.exit() }))
		},
		"ShutdownFunc": func(b *exitBed) { testbed.Listen(b, b.r, plain).ShutdownFunc(time.Hour, func(error) { b.exit() }) },
	} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			b := &exitBed{T: t, r: testbed.Reactor(t, reactor.Config{})}
			bystander := testbed.ConnectOn(t, b.r, b.r, plain, conn.Config{OnMessage: testbed.Echo})
			provoke(b)
			testbed.Until(t, "the callback has run", func() bool { return b.exits.Load() > 0 })
			for _, done := range b.ends {
				testbed.Receive(t, done)
			}
			testbed.Must(t, bystander.Client.Send([]byte("alive")))
			bystander.Client.Expect(t, []byte("alive"))
			bystander.Finish(t)
		})
	}
}
