//go:build linux

package conn_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

// sendAtOnce has messages share frames, and waits until a paused server has them all.
func sendAtOnce(t *testing.T, p *testbed.Pair, messages int) {
	t.Helper()
	testbed.Must(t, p.Client.Reactor().Post(func() {
		for range messages {
			_ = p.Client.Send([]byte{1})
		}
	}))
	testbed.Until(t, "all have arrived", func() bool { return p.Server.Stats().MessagesReceived == uint64(messages) })
}

func TestLongDeliveryThatWakesGoroutinesGoesInParts(t *testing.T) {
	const messages = 64
	var parts []int
	delivered, posted, done := 0, false, make(chan struct{})
	p := testbed.Connect(t, conn.Config{}, conn.Config{OnMessage: func(c *conn.Conn, _ conn.Message) {
		delivered++
		c.Reactor().Yield()
		if posted {
			return
		}
		posted = true
		_ = c.Reactor().Post(func() {
			posted, parts = false, append(parts, delivered)
			if delivered == messages {
				close(done)
			}
		})
	}})
	p.Server.Pause()
	sendAtOnce(t, p, messages)
	p.Server.Resume()
	testbed.Receive(t, done)
	// A busy machine may end a turn sooner, and so move the later parts.
	if len(parts) < 3 || !slices.IsSorted(parts) {
		t.Errorf("the delivery gave way after %v of %d messages", parts, messages)
	}
}

func TestOnMessageCanAnswerOnceWhenAnotherGoroutineFillsTheBacklog(t *testing.T) {
	for _, size := range []int{10, 50_000} {
		results := make(chan [2]error, 1)
		p := testbed.Connect(t, conn.Config{}, conn.Config{MaxBacklog: 20_000, OnMessage: func(c *conn.Conn, _ conn.Message) {
			filled := make(chan struct{})
			go func() {
				defer close(filled)
				for c.Send(make([]byte, 100)) == nil {
					continue
				}
			}()
			<-filled
			results <- [2]error{c.Send(make([]byte, size)), c.Send(make([]byte, size))}
		}})
		testbed.Must(t, p.Client.Send(nil))
		got := testbed.Receive(t, results)
		if got[0] != nil || !errors.Is(got[1], conn.ErrBacklogFull) {
			t.Errorf("the answer of %d bytes got %v, and a second one %v", size, got[0], got[1])
		}
		p.Finish(t)
	}
}
