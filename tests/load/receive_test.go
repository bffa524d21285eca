//go:build linux

package load

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
)

var readThresholds = map[string]int{"split": -1, "lent": 0}

func TestWindowsMoveToTheConnectionThatIsBusy(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const wide = 128
	client, server := newReactor(t), bed.Reactor(t, reactor.Config{Pool: pool.Config{MaxBytes: 4 << 20}})
	ln := bed.Listen(t, server, conn.Config{OnMessage: ignore})
	burst := func(c *conn.Conn) {
		frame := make([]byte, 4000)
		for range 2000 {
			bed.Must(t, c.SendWait(bed.Context(t), frame))
		}
		bed.Must(t, c.Flush(bed.Context(t)))
	}
	ctx, cancel := context.WithCancel(t.Context())
	var tricklers sync.WaitGroup
	defer tricklers.Wait()
	defer cancel()
	for range 8 {
		c := bed.Dial(t, client, ln, conn.Config{})
		burst(c)
		tricklers.Go(func() {
			for c.Send([]byte{1}) == nil {
				select {
				case <-ctx.Done():
					return
				case <-time.After(time.Second):
				}
			}
		})
	}

	newcomer, last := bed.Dial(t, client, ln, conn.Config{}), status{}
	defer func() { t.Log("windows:", last.Connections) }()
	bed.Until(t, "the newcomer has a wide window", func() bool {
		time.Sleep(100 * time.Millisecond)
		burst(newcomer)
		last = statusOf(t, server)
		return last.Connections[8].Window >= wide
	})
}

func TestLargeMessagesAllFinishWhenFewFit(t *testing.T) {
	const peers, room = 200, 1 << 20
	data := bed.Payload(1, room)
	for name, threshold := range readThresholds {
		t.Run(name, func(t *testing.T) {
			client, server := newReactor(t), bed.Reactor(t, reactor.Config{MaxReassembly: room})
			intact := make(chan bool, 2*peers)
			ln := bed.Listen(t, server, conn.Config{OnMessage: func(_ *conn.Conn, m conn.Message) { intact <- bytes.HasPrefix(data, m.Bytes()) }})
			conns, region := make([]*conn.Conn, peers), bed.Register(t, data, 0)
			for i := range conns {
				conns[i] = bed.Dial(t, client, ln, conn.Config{ReadThreshold: threshold})
			}
			for i, c := range conns {
				for _, size := range []int{room - i*5000, 70_000} {
					bed.Must(t, c.Post(conn.Op{Kind: conn.OpSend, Local: []conn.Slice{region.Slice(0, size)}}))
				}
			}
			for range 2 * peers {
				if !bed.Receive(t, intact) {
					t.Fatal("a message is damaged")
				}
			}
		})
	}
}

// crawl relays one connection to addr. After fast bytes from the dialler, it passes
// only 16 kbit/s of them and closes slowed.
func crawl(t *testing.T, addr string, fast int64) (relayAddr string, slowed <-chan struct{}, cut func()) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	bed.Must(t, err)
	server, err := net.Dial("tcp", addr)
	bed.Must(t, err)
	slow := make(chan struct{})
	cut = func() { _, _ = ln.Close(), server.Close() }
	t.Cleanup(cut)
	go func() {
		client, err := ln.Accept()
		if err != nil {
			return
		}
		defer client.Close()
		go func() { _, _ = io.Copy(client, server) }()
		_, err = io.CopyN(server, client, fast)
		for close(slow); err == nil; time.Sleep(100 * time.Millisecond) {
			_, err = io.CopyN(server, client, 200)
		}
	}()
	return ln.Addr().String(), slow, cut
}

func TestUnfinishedMessageGivesWayToAnother(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	const room = 4 << 20
	for name, threshold := range readThresholds {
		for how, stall := range map[string]time.Duration{"too slow": 2 * time.Second, "gone": time.Hour} {
			t.Run(name+"/"+how, func(t *testing.T) {
				t.Parallel()
				client, server := newReactor(t), bed.Reactor(t, reactor.Config{MaxReassembly: room})
				dialling := conn.Config{ReadThreshold: threshold, HeartbeatTimeout: -1, StallTimeout: time.Hour}
				p := bed.ConnectOn(t, client, server, dialling, conn.Config{HeartbeatTimeout: -1, StallTimeout: stall})
				relay, slowed, cut := crawl(t, p.Listener.Addr().String(), room*3/4)
				slow, err := conn.Dial(bed.Context(t), client, relay, dialling)
				bed.Must(t, err)
				accepted := bed.Receive(t, p.Server.Opened)
				bed.Must(t, slow.Send(make([]byte, room)))
				bed.Receive(t, slowed)

				bed.Must(t, p.Client.Send(bed.Payload(1, room)))
				if how == "gone" {
					cut()
				}
				p.Server.Expect(t, bed.Payload(1, room))
				bed.Receive(t, accepted.Done())
				if accepted.Err() == nil {
					t.Error("the slow peer's connection ended cleanly")
				}
			})
		}
	}
}
