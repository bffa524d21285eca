//go:build linux

package conn_test

import (
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestSlowCallbacksOfOnePeerLetOtherWorkRun(t *testing.T) {
	// A turn has time for 25 of these callbacks, and the clock is read at least every 32.
	const messages, work, mostInARow = 1000, 20 * time.Microsecond, 128
	raw := &conn.RawConfig{ReceiveDepth: messages, ReceiveSize: 8}
	for name, kind := range map[string]struct {
		raw   *conn.RawConfig
		abort bool
	}{"managed": {}, "raw": {raw: raw}, "after the end": {abort: true}} {
		t.Run(name, func(t *testing.T) {
			r, done := testbed.Reactor(t, reactor.Config{}), make(chan struct{})
			delivered, inARow, longest := 0, 0, 0
			server := conn.Config{Raw: kind.raw, OnMessage: func(*conn.Conn, conn.Message) {
				for start := time.Now(); time.Since(start) < work; {
					continue
				}
				if inARow == 0 {
					_ = r.Post(func() { inARow = 0 })
				}
				delivered, inARow = delivered+1, inARow+1
				longest = max(longest, inARow)
				if delivered == messages {
					close(done)
				}
			}}
			p := testbed.ConnectOn(t, testbed.Reactor(t, reactor.Config{}), r, conn.Config{Raw: kind.raw}, server)
			p.Server.Pause()
			sendAtOnce(t, p, messages)
			if kind.abort {
				p.Client.Abort()
			} else {
				p.Server.Resume()
			}
			testbed.Receive(t, done)
			if longest > mostInARow {
				t.Errorf("%d callbacks ran before a task could", longest)
			}
		})
	}
}
