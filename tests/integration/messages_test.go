//go:build linux

package integration

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
)

var echo = conn.Config{OnMessage: bed.Echo}

func wantIs(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Fatalf("got error %v, want one that is %q", err, target)
		}
	}
}

func wantAs[E error](t *testing.T, err error) E {
	t.Helper()
	found, ok := errors.AsType[E](err)
	if !ok {
		t.Fatalf("got error %v, want a %T", err, found)
	}
	return found
}

func TestMessagesOfEverySizeEchoInOrder(t *testing.T) {
	sizes := []int{0, 1, 50, 51, 174, 175, 4081, 4082, 4083, 4084, 8164, 8165, 64<<10 - 1, 64 << 10, 7, 1<<20 + 3, 0, 64}
	tiny := pool.Config{BufferSize: 1024, MaxBytes: 16 << 10}
	for name, tc := range map[string]struct {
		conn           conn.Config
		client, server reactor.Config
	}{
		"default":         {},
		"split only":      {conn: conn.Config{ReadThreshold: -1}},
		"private queue":   {conn: conn.Config{PrivateQueue: true}},
		"window of one":   {conn: conn.Config{MaxWindow: 1, ReadDepth: -1}},
		"smallest pool":   {client: reactor.Config{Pool: tiny}, server: reactor.Config{Pool: tiny}},
		"unequal buffers": {server: reactor.Config{Pool: pool.Config{BufferSize: 64 << 10}}},
		"spinning":        {client: reactor.Config{Spin: 200 * time.Microsecond}, server: reactor.Config{Spin: 200 * time.Microsecond}},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			server := tc.conn
			server.OnMessage = bed.Echo
			p := bed.ConnectOn(t, bed.Reactor(t, tc.client), bed.Reactor(t, tc.server), tc.conn, server)
			for i, size := range sizes {
				bed.Must(t, p.Client.Send(bed.Payload(i, size)))
			}
			for i, size := range sizes {
				p.Client.Expect(t, bed.Payload(i, size))
			}
			p.Finish(t)
		})
	}
}

func TestLargestMessageEchoesAndOneMoreByteIsRefused(t *testing.T) {
	limit := bed.Scale(64<<20, 4<<20)
	p := bed.Connect(t, conn.Config{}, conn.Config{OnMessage: bed.Echo, MaxMessageSize: limit})
	message := bed.Payload(1, limit+1)
	wantIs(t, p.Client.Send(message), conn.ErrMessageSize)
	bed.Must(t, p.Client.Send(message[:limit]))
	p.Client.Expect(t, message[:limit])
	p.Finish(t)
}

func TestLargeMessagesGoByReadExactlyWhereWindowsExist(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	// More than one window can be bound for, so that one is retired on the way.
	rounds := bed.Scale(2100, 20)
	for i := range rounds {
		bed.Must(t, p.Client.SendWait(bed.Context(t), bed.Payload(i, 64<<10)))
		bed.Must(t, p.Client.SendWait(bed.Context(t), bed.Payload(i, 8)))
	}
	for i := range rounds {
		p.Server.Expect(t, bed.Payload(i, 64<<10))
		p.Server.Expect(t, bed.Payload(i, 8))
	}
	want := uint64(0)
	if p.Client.Info().Capabilities.Windows {
		want = uint64(rounds)
	}
	lent, fetched := p.Client.Stats().MessagesLent, p.Server.Stats().MessagesFetched
	if lent != want || fetched != want {
		t.Errorf("%d messages were lent and %d fetched, want %d", lent, fetched, want)
	}
	p.Finish(t)
}

func TestConcurrentSendersKeepTheirOwnOrder(t *testing.T) {
	const senders = 8
	each := bed.Scale(3000, 200)
	p := bed.Connect(t, conn.Config{MaxBacklog: 2048}, echo)
	ctx := bed.Context(t)
	var group sync.WaitGroup
	for sender := range senders {
		group.Go(func() {
			for i := range each {
				err := p.Client.SendWait(ctx, binary.BigEndian.AppendUint32([]byte{byte(sender)}, uint32(i)))
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	var next [senders]uint32
	for range senders * each {
		m := bed.Receive(t, p.Client.Messages)
		got := binary.BigEndian.Uint32(m[1:])
		if got != next[m[0]] {
			t.Fatalf("sender %d: got message %d, want %d", m[0], got, next[m[0]])
		}
		next[m[0]]++
	}
	group.Wait()
	p.Finish(t)
}

func TestEitherSideMaySendFirst(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	bed.Must(t, p.Server.Send([]byte("greeting")))
	p.Client.Expect(t, []byte("greeting"))
	p.Finish(t)
}

func TestRetainedMessagesOutliveTheirReactor(t *testing.T) {
	sizes := []int{10, 4000, 4000, 4000, 4000, 4000, 4000, 100 << 10}
	kept := make(chan *conn.Retained, len(sizes))
	p := bed.Connect(t, conn.Config{}, conn.Config{OnMessage: func(_ *conn.Conn, m conn.Message) { kept <- m.Retain() }})
	for i, size := range sizes {
		bed.Must(t, p.Client.Send(bed.Payload(i, size)))
	}
	var all []*conn.Retained
	for range sizes {
		all = append(all, bed.Receive(t, kept))
	}
	bed.Must(t, p.Server.Reactor().Shutdown(bed.Context(t)))
	for i, r := range all {
		if !bytes.Equal(r.Bytes(), bed.Payload(i, sizes[i])) {
			t.Errorf("retained message %d changed", i)
		}
		r.Release()
		r.Release()
	}
}

func TestRetentionLimitPausesDeliveryUntilRelease(t *testing.T) {
	const size, limit, total = 1000, 10, 2000
	kept := make(chan *conn.Retained, total)
	p := bed.Connect(t, conn.Config{}, conn.Config{
		MaxRetained: limit * size,
		OnMessage:   func(_ *conn.Conn, m conn.Message) { kept <- m.Retain() },
	})
	for i := range total {
		bed.Must(t, p.Client.Send(bed.Payload(i, size)))
	}
	for i := range total {
		r := bed.Receive(t, kept)
		waiting := len(kept)
		if waiting >= limit {
			t.Fatalf("%d messages are retained, and the limit allows %d", waiting+1, limit)
		}
		if !bytes.Equal(r.Bytes(), bed.Payload(i, size)) {
			t.Fatalf("message %d is wrong", i)
		}
		r.Release()
	}
	p.Finish(t)
}

func TestPanicInCallbackEndsOnlyItsConnection(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{OnMessage: func(c *conn.Conn, m conn.Message) {
		if string(m.Bytes()) == "boom" {
			panic(fmt.Errorf("bad message"))
		}
		bed.Echo(c, m)
	}})
	victim := bed.Dial(t, p.Client.Reactor(), p.Listener, conn.Config{})
	bed.Must(t, victim.Send([]byte("boom")))
	wantIs(t, bed.Receive(t, p.Server.Closed), conn.ErrPanic)
	bed.Receive(t, victim.Done())
	wantIs(t, victim.Err(), conn.ErrPeerDisconnected)
	bed.Must(t, p.Client.Send([]byte("fine")))
	p.Client.Expect(t, []byte("fine"))
	p.Finish(t)
}
