//go:build linux

package load

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
)

func liveHeap() int {
	// The second collection empties sync.Pools.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestFullBacklogHoldsWhatItReports(t *testing.T) {
	const limit = 4 << 20
	message := make([]byte, 70_000)
	for name, queue := range map[string]func(c *conn.Conn, write conn.Op) error{
		"writes and messages": func(c *conn.Conn, write conn.Op) error { return errors.Join(c.Post(write), c.Send(message[:1])) },
		"flushes and messages": func(c *conn.Conn, _ conn.Op) error {
			return errors.Join(c.Post(conn.Op{Kind: conn.OpFlush}), c.Send(nil))
		},
		"writes":          func(c *conn.Conn, write conn.Op) error { return c.Post(write) },
		"empty messages":  func(c *conn.Conn, _ conn.Op) error { return c.Send(nil) },
		"half frames":     func(c *conn.Conn, _ conn.Op) error { return c.Send(message[:2100]) },
		"small and split": func(c *conn.Conn, _ conn.Op) error { return errors.Join(c.Send(nil), c.Send(message[:4100])) },
		"lent messages":   func(c *conn.Conn, _ conn.Op) error { return c.Send(message) },
	} {
		t.Run(name, func(t *testing.T) {
			p := bed.Connect(t, conn.Config{MaxBacklog: limit}, conn.Config{OnMessage: ignore})
			write := conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{bed.Register(t, make([]byte, 1), 0).All()}, Remote: expose(t, p.Server.Conn, make([]byte, 1))}
			// Messages that the peer does not take hold up whatever follows them.
			p.Server.Pause()
			bed.Until(t, "the credits have run out", func() bool {
				bed.Must(t, p.Client.Send(message[:4000]))
				return p.Client.Stats().Backlog > 50_000
			})

			before := liveHeap()
			err := queue(p.Client.Conn, write)
			for err == nil {
				err = queue(p.Client.Conn, write)
			}
			if !errors.Is(err, conn.ErrBacklogFull) {
				t.Fatal(err)
			}
			// The allocator's rounding and the queue's spare room are not counted.
			held := liveHeap() - before
			if held > limit*3/2 {
				t.Errorf("the backlog reports %d bytes and holds %d", p.Client.Stats().Backlog, held)
			}
		})
	}
}

func TestAnswerIsTakenWhileGoroutinesFillTheBacklog(t *testing.T) {
	const requests, limit, size = 500, 64 << 10, 20_000
	for name, send := range map[string]func(context.Context, *conn.Conn, []byte) error{
		"SendWait": func(ctx context.Context, c *conn.Conn, b []byte) error { return c.SendWait(ctx, b) },
		"Send": func(_ context.Context, c *conn.Conn, b []byte) error {
			err := c.Send(b)
			if errors.Is(err, conn.ErrBacklogFull) {
				time.Sleep(20 * time.Microsecond)
				return nil
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			answers, largest := make(chan error, 1), 0
			p := bed.Connect(t, conn.Config{OnMessage: ignore}, conn.Config{MaxBacklog: limit, OnMessage: func(c *conn.Conn, m conn.Message) {
				// The work of a handler, during which the goroutines run.
				time.Sleep(100 * time.Microsecond)
				err := c.Send(m.Bytes())
				largest = max(largest, c.Stats().Backlog)
				answers <- err
			}})
			ctx, cancel := context.WithCancel(t.Context())
			var senders sync.WaitGroup
			defer senders.Wait()
			defer cancel()
			for range 2 {
				senders.Go(func() {
					for message := make([]byte, size); ctx.Err() == nil && send(ctx, p.Server.Conn, message) == nil; {
						continue
					}
				})
			}
			for i := range requests {
				bed.Must(t, p.Client.Send([]byte("request")))
				err := bed.Receive(t, answers)
				if err != nil {
					t.Fatalf("answer %d: %v", i, err)
				}
			}
			if largest > 4*limit {
				t.Errorf("a backlog of at most %d bytes grew to %d", limit, largest)
			}
		})
	}
}
