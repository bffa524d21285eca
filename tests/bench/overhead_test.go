//go:build linux

package main

import (
	"context"
	"fmt"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// BenchmarkOverhead gives the framework's time for one message of 64 bytes, sent
// and received. Both ends are on one loop, which never waits.
func BenchmarkOverhead(b *testing.B) {
	for _, shape := range []struct{ conns, inFlight int }{{1, 1}, {64, 1}, {1, 8}, {1, 64}} {
		b.Run(fmt.Sprintf("conns=%d/inflight=%d", shape.conns, shape.inFlight), func(b *testing.B) {
			r, err := reactor.New(reactor.Config{Provider: new(noIO)})
			must(b, err)
			defer func() { must(b, r.Shutdown(context.Background())) }()
			left, finished := b.N, make(chan struct{})
			cfg := conn.Config{OnMessage: func(c *conn.Conn, m conn.Message) {
				left--
				if left > 0 {
					_ = c.Send(m.Bytes())
				} else if left == 0 {
					close(finished)
				}
			}}
			ln, err := conn.Listen(r, "127.0.0.1:0", cfg)
			must(b, err)
			conns := make([]*conn.Conn, shape.conns)
			for i := range conns {
				conns[i], err = conn.Dial(b.Context(), r, ln.Addr().String(), cfg)
				must(b, err)
			}
			b.ReportAllocs()
			b.ResetTimer()
			must(b, r.Post(func() {
				for i := range shape.conns * shape.inFlight {
					_ = conns[i%shape.conns].Send(make([]byte, smallSize))
				}
			}))
			select {
			case <-finished:
			case <-conns[0].Done():
				b.Fatal(conns[0].Err())
			}
			b.StopTimer()
		})
	}
}
