//go:build linux

package integration

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const (
	smallBacklog = 32 << 10
	floodSize    = 1000
)

// fill sends numbered messages until the backlog is full, and returns the next number.
func fill(t *testing.T, c *conn.Conn, next int) int {
	t.Helper()
	for ; ; next++ {
		err := c.Send(bed.Payload(next, floodSize))
		if errors.Is(err, conn.ErrBacklogFull) {
			return next
		} else if err != nil {
			t.Fatal(err)
		}
	}
}

// jam sends to an echo server until both its backlog and the client's are full.
func jam(t *testing.T, p *bed.Pair) (sent int) {
	t.Helper()
	p.Client.Pause()
	bed.Until(t, "both backlogs are full", func() bool {
		serverFull := p.Server.Stats().Backlog >= smallBacklog && p.Server.Stats().CreditStalls > 0
		before := sent
		sent = fill(t, p.Client.Conn, sent)
		return serverFull && sent == before
	})
	return sent
}

func TestClientThatNeverReadsStallsOnlyItself(t *testing.T) {
	testenv.CheckLeaks(t)
	cfg := conn.Config{MaxBacklog: smallBacklog, MaxWindow: 16}
	server := cfg
	server.OnMessage = func(c *conn.Conn, m conn.Message) {
		err := c.Send(m.Bytes())
		if err != nil {
			t.Errorf("the echo server could not answer: %v", err)
		}
	}
	p := bed.Connect(t, cfg, server)
	sent := jam(t, p)
	bound := 2*(smallBacklog+floodSize) + 2*16*4096
	if os.Getenv("RDMAREACTOR_TEST_SHM") != "" {
		bound += 2 * 256 << 10 // a ring each way
	}
	if sent*floodSize > bound {
		t.Errorf("%d bytes are buffered, over the bound of %d", sent*floodSize, bound)
	}

	otherCfg := conn.Config{}
	other := bed.Record(&otherCfg)
	c := bed.Dial(t, p.Client.Reactor(), p.Listener, otherCfg)
	bed.Must(t, c.Send([]byte("unaffected")))
	other.Expect(t, []byte("unaffected"))
	bed.Must(t, c.Close())
	bed.Must(t, bed.Receive(t, p.Server.Closed))

	p.Client.Resume()
	for i := range sent {
		p.Client.Expect(t, bed.Payload(i, floodSize))
	}
	p.Finish(t)
}

func TestTwoPausedSidesEndWithATypedError(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	cfg := conn.Config{MaxBacklog: smallBacklog, MaxWindow: 16}
	server := cfg
	server.OnMessage, server.StallTimeout = bed.Echo, time.Duration(bed.Scale(500, 5000))*time.Millisecond
	p := bed.Connect(t, cfg, server)
	p.Client.Pause()
	go func() {
		for ctx := bed.Context(t); p.Client.SendWait(ctx, make([]byte, floodSize)) == nil; {
			continue
		}
	}()
	wantIs(t, bed.Receive(t, p.Server.Closed), conn.ErrStalled, os.ErrDeadlineExceeded, net.ErrClosed)
	wantIs(t, bed.Receive(t, p.Client.Closed), conn.ErrPeerDisconnected)
	bed.Idle(t, p.Client.Reactor(), p.Server.Reactor())
}

func TestPeersFloodingEachOtherLoseNothing(t *testing.T) {
	testenv.CheckLeaks(t)
	total := bed.Scale(3000, 150)
	sizeOf := func(i int) int { return []int{10, 3000, 9000, 64 << 10}[i%4] }
	flooder := func() conn.Config {
		next := 0
		flood := func(c *conn.Conn) {
			for ; next < total && c.Send(bed.Payload(next, sizeOf(next))) == nil; next++ {
				backlog := c.Stats().Backlog
				if backlog > smallBacklog+64<<10 {
					t.Errorf("the backlog has grown to %d", backlog)
				}
			}
		}
		return conn.Config{MaxBacklog: smallBacklog, OnOpen: flood, OnWritable: flood}
	}
	clientCfg, serverCfg := flooder(), flooder()
	client, server := bed.Record(&clientCfg), bed.Record(&serverCfg)
	near, far := bed.Reactor(t, reactor.Config{}), bed.Reactor(t, reactor.Config{})
	c := bed.Dial(t, near, bed.Listen(t, far, serverCfg), clientCfg)
	for i := range total {
		client.Expect(t, bed.Payload(i, sizeOf(i)))
		server.Expect(t, bed.Payload(i, sizeOf(i)))
	}
	bed.Must(t, c.Close())
	bed.Must(t, bed.Receive(t, client.Closed))
	bed.Idle(t, near, far)
}

func TestCloseWithRepliesOwedLosesNothing(t *testing.T) {
	testenv.CheckLeaks(t)
	cfg := conn.Config{MaxBacklog: smallBacklog, MaxWindow: 16}
	server := cfg
	server.OnMessage = bed.Echo
	p := bed.Connect(t, cfg, server)
	sent := jam(t, p)
	bed.Must(t, p.Client.Close())
	wantIs(t, p.Client.Send(nil), net.ErrClosed)
	p.Client.Resume()
	bed.Must(t, bed.Receive(t, p.Client.Closed))
	got := len(p.Client.Messages)
	if got != sent {
		t.Fatalf("%d replies came before the close, want %d", got, sent)
	}
	bed.Must(t, bed.Receive(t, p.Server.Closed))
	bed.Idle(t, p.Client.Reactor(), p.Server.Reactor())
}

func TestPeerMayAnswerAfterOurClose(t *testing.T) {
	t.Run("when it asks to be told", func(t *testing.T) {
		told := make(chan *conn.Conn, 1)
		p := bed.Connect(t, conn.Config{}, conn.Config{OnPeerClose: func(c *conn.Conn) { told <- c }})
		bed.Must(t, p.Client.Close())
		bed.Must(t, bed.Receive(t, told).Send([]byte("late")))
		p.Client.Expect(t, []byte("late"))
		bed.Must(t, p.Server.Close())
		p.Finish(t)
	})
	t.Run("while it retains the question", func(t *testing.T) {
		kept := make(chan *conn.Retained, 1)
		p := bed.Connect(t, conn.Config{}, conn.Config{OnMessage: func(_ *conn.Conn, m conn.Message) { kept <- m.Retain() }})
		bed.Must(t, p.Client.Reactor().Post(func() {
			_ = p.Client.Send([]byte("question"))
			_ = p.Client.Close()
		}))
		question := bed.Receive(t, kept)
		for range 3 {
			bed.Must(t, p.Server.Send(question.Bytes()))
			p.Client.Expect(t, []byte("question"))
		}
		question.Release()
		p.Finish(t)
	})
}

func TestCloseThatPassesItsDeadlineIsAnError(t *testing.T) {
	p := bed.Connect(t, conn.Config{CloseTimeout: 50 * time.Millisecond}, conn.Config{OnPeerClose: func(*conn.Conn) {}})
	bed.Must(t, p.Client.Close())
	wantIs(t, bed.Receive(t, p.Client.Closed), conn.ErrCloseTimeout)
	wantIs(t, bed.Receive(t, p.Server.Closed), conn.ErrPeerDisconnected)
	wantIs(t, p.Server.Send(nil), conn.ErrPeerDisconnected, net.ErrClosed)
}

func TestPausedMessagesAreDeliveredWhenThePeerFails(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	p.Server.Pause()
	bed.Must(t, p.Client.Send([]byte("last words")))
	bed.Until(t, "the message has arrived", func() bool { return p.Server.Stats().MessagesReceived == 1 })
	if len(p.Server.Messages) != 0 {
		t.Fatal("a paused connection delivered")
	}
	p.Client.Abort()
	wantIs(t, bed.Receive(t, p.Client.Closed), conn.ErrAborted)
	wantIs(t, bed.Receive(t, p.Server.Closed), conn.ErrPeerDisconnected)
	p.Server.Expect(t, []byte("last words"))
}

func TestLargeMessagesTakeTurnsInTheReassemblyBudget(t *testing.T) {
	const senders, size = 4, 200 << 10
	var got atomic.Int32
	server := bed.Reactor(t, reactor.Config{MaxReassembly: 256 << 10})
	cfg := conn.Config{OnMessage: func(*conn.Conn, conn.Message) { got.Add(1) }}
	p := bed.ConnectOn(t, bed.Reactor(t, reactor.Config{}), server, conn.Config{}, cfg)
	limit := p.Client.Info().MaxMessageSize
	if limit != 256<<10 {
		t.Errorf("the largest message is %d, which the budget could not hold", limit)
	}
	// A paused connection must not sit on the budget.
	p.Server.Pause()
	bed.Must(t, p.Client.Send(make([]byte, size)))
	for i := range senders {
		c := bed.Dial(t, p.Client.Reactor(), p.Listener, conn.Config{ReadThreshold: -(i % 2)})
		bed.Must(t, errors.Join(c.Send(make([]byte, size)), c.Send(make([]byte, size))))
	}
	bed.Until(t, "the other connections' messages have come", func() bool { return got.Load() == 2*senders })
	p.Server.Resume()
	bed.Until(t, "the paused one's has too", func() bool { return got.Load() == 2*senders+1 })
}
