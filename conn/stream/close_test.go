//go:build linux

package stream_test

import (
	"context"
	"errors"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// freeze stops a reactor's loop until thaw is called or the test ends.
func freeze(t *testing.T, r *reactor.Reactor) (thaw func()) {
	t.Helper()
	frozen, thawed := make(chan struct{}), make(chan struct{})
	testbed.Must(t, r.Post(func() {
		close(frozen)
		<-thawed
	}))
	testbed.Receive(t, frozen)
	thaw = sync.OnceFunc(func() { close(thawed) })
	t.Cleanup(thaw)
	return thaw
}

func TestCloseNeedsNoReader(t *testing.T) {
	b := newBed(t, stream.Config{Conn: conn.Config{CloseTimeout: time.Second}})
	client, server := b.connect(t)
	want := testbed.Payload(1, testbed.Scale(8<<20, 4<<20))
	testbed.Must(t, errors.Join(write(client, want), client.Close(), b.clientSide.Shutdown(testbed.Context(t))))
	testbed.Must(t, errors.Join(readToEnd(server, want), server.Close()))
}

func TestCloseWithoutProgressFailsAndDeliveryGoesOn(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	b := newParallelBed(t, stream.Config{})
	client, server := b.connect(t)
	thaw := freeze(t, b.serverSide)
	want := testbed.Payload(1, 100_000)
	testbed.Must(t, write(client, want))
	expect(t, client.Close(), "close", conn.ErrCloseTimeout)
	thaw()
	testbed.Must(t, errors.Join(readToEnd(server, want), client.Shutdown(testbed.Context(t))))
}

func TestCloseWaitsForNoFrozenPeerThatHasEverything(t *testing.T) {
	b := newBed(t, stream.Config{})
	client, server := b.connect(t)
	testbed.Must(t, errors.Join(write(client, []byte("a")), readOne(server)))
	testbed.Until(t, "the peer has confirmed the byte", func() bool { return client.Stats().MessagesReceived >= 2 })
	freeze(t, b.serverSide)
	testbed.Must(t, client.Close())
}

func TestCloseOnALoopDoesNotWait(t *testing.T) {
	b := newBed(t, stream.Config{})
	client, server := b.connect(t)
	second, secondServer := b.connect(t)
	// On either loop, a Close that waited would keep the peer from confirming.
	for r, c := range map[*reactor.Reactor]*stream.Conn{b.clientSide: client, b.serverSide: second} {
		closed := make(chan error, 1)
		testbed.Must(t, r.Post(func() { closed <- errors.Join(write(c, []byte("a")), c.Close()) }))
		testbed.Must(t, testbed.Receive(t, closed))
	}
	testbed.Must(t, errors.Join(readToEnd(server, []byte("a")), readToEnd(secondServer, []byte("a"))))
}

func TestCloseReportsBytesThatABreakHasLost(t *testing.T) {
	b := newBed(t, stream.Config{})
	client, _ := b.connect(t)
	thaw := freeze(t, b.serverSide)
	testbed.Must(t, errors.Join(write(client, []byte("a")), b.clientSide.Shutdown(testbed.Context(t))))
	expect(t, client.Close(), "close", reactor.ErrClosed)
	thaw()
}

func TestFrozenPeerEndsAShutdown(t *testing.T) {
	for name, want := range map[string]error{"timeout": conn.ErrCloseTimeout, "context": context.Canceled} {
		t.Run(name, func(t *testing.T) {
			var cfg stream.Config
			ctx, cancel := context.WithCancel(testbed.Context(t))
			defer cancel()
			if name == "timeout" {
				cfg.Conn.CloseTimeout = 20 * time.Millisecond
			} else {
				cancel()
			}
			b := newBed(t, cfg)
			client, server := b.connect(t)
			thaw := freeze(t, b.serverSide)
			// More than the first credits of the connection can carry.
			testbed.Must(t, write(client, make([]byte, 128<<10)))
			expect(t, client.Shutdown(ctx), "close", want)
			testbed.Idle(t, b.clientSide)
			thaw()
			_, err := io.ReadAll(server)
			expectBroken(t, err, "read")
		})
	}
}
