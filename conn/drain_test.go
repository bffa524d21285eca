//go:build linux

package conn_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func wantError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got the error %v, want %v", got, want)
	}
}

// inBackground runs a shutdown, and returns its result.
func inBackground(t *testing.T, shutDown func(context.Context) error) <-chan error {
	result, ctx := make(chan error, 1), testbed.Context(t)
	go func() { result <- shutDown(ctx) }()
	return result
}

// serverShutdowns are the two ways to drain an accepted connection.
var serverShutdowns = map[string]func(*testbed.Pair) func(context.Context) error{
	"Drain":    func(p *testbed.Pair) func(context.Context) error { return p.Server.Reactor().Drain },
	"Shutdown": func(p *testbed.Pair) func(context.Context) error { return p.Listener.Shutdown },
}

func forEachShutdown(t *testing.T, test func(*testing.T, func(*testbed.Pair) func(context.Context) error)) {
	for name, shutdown := range serverShutdowns {
		t.Run(name, func(t *testing.T) { test(t, shutdown) })
	}
}

// closeOnRequest makes a dialler close when it is asked to, and report that.
func closeOnRequest(cfg *conn.Config) <-chan struct{} {
	asked := make(chan struct{})
	cfg.OnPeerDrain = func(c *conn.Conn) {
		_ = c.Close()
		close(asked)
	}
	return asked
}

func TestDrainWaitsForARetainedRequest(t *testing.T) {
	forEachShutdown(t, func(t *testing.T, shutdown func(*testbed.Pair) func(context.Context) error) {
		requests := make(chan *conn.Retained, 1)
		p := testbed.Connect(t, conn.Config{}, conn.Config{OnMessage: func(_ *conn.Conn, m conn.Message) { requests <- m.Retain() }})
		testbed.Must(t, p.Client.Send([]byte("request")))
		request := testbed.Receive(t, requests)
		result := inBackground(t, shutdown(p))
		testbed.Until(t, "the dialler has been asked to close", func() bool { return p.Client.Post() != nil })
		testbed.Must(t, p.Server.Send([]byte("reply")))
		request.Release()
		p.Client.Expect(t, []byte("reply"))
		testbed.Must(t, testbed.Receive(t, result))
		testbed.Must(t, testbed.Receive(t, p.Client.Closed))
	})
}

func TestDrainWaitsForAnApplicationThatClosesItself(t *testing.T) {
	peerClosed := make(chan struct{})
	p := testbed.Connect(t, conn.Config{}, conn.Config{OnPeerClose: func(*conn.Conn) { close(peerClosed) }})
	result := inBackground(t, p.Server.Reactor().Drain)
	testbed.Receive(t, peerClosed)
	testbed.Usage(t, p.Server.Reactor())
	testbed.Must(t, p.Server.Send([]byte("last")))
	testbed.Must(t, p.Server.Close())
	p.Client.Expect(t, []byte("last"))
	testbed.Must(t, testbed.Receive(t, result))
}

func TestDiallerAnswersWhatWasSentBeforeTheDrain(t *testing.T) {
	const requests = 2000
	p := testbed.Connect(t, conn.Config{OnMessage: testbed.Echo}, conn.Config{})
	p.Client.Pause()
	for i := range requests {
		testbed.Must(t, p.Server.Send(testbed.Payload(i, 1000)))
	}
	result := inBackground(t, p.Server.Reactor().Drain)
	testbed.Receive(t, p.Listener.Done())
	p.Client.Resume()
	for i := range requests {
		p.Server.Expect(t, testbed.Payload(i, 1000))
	}
	testbed.Must(t, testbed.Receive(t, result))
}

func TestDiallerThatIsAskedToCloseKeepsSendingWhileItRetains(t *testing.T) {
	requests := make(chan *conn.Retained, 2)
	p := testbed.Connect(t, conn.Config{OnMessage: func(_ *conn.Conn, m conn.Message) { requests <- m.Retain() }}, conn.Config{})
	testbed.Must(t, p.Server.Send(nil))
	first := testbed.Receive(t, requests)
	result := inBackground(t, p.Server.Reactor().Drain)
	testbed.Receive(t, p.Listener.Done())
	// This one follows the request to close.
	testbed.Must(t, p.Server.Send(nil))
	testbed.Receive(t, requests).Release()
	testbed.Must(t, p.Client.Send([]byte("reply")))
	first.Release()
	p.Server.Expect(t, []byte("reply"))
	testbed.Must(t, testbed.Receive(t, result))
}

func TestSendThatADrainRefusesFailsIt(t *testing.T) {
	forEachShutdown(t, func(t *testing.T, shutdown func(*testbed.Pair) func(context.Context) error) {
		var answer error
		p := testbed.Connect(t, conn.Config{}, conn.Config{OnClose: func(c *conn.Conn, _ error) { answer = c.Send([]byte("late")) }})
		wantError(t, shutdown(p)(testbed.Context(t)), conn.ErrClosed)
		wantError(t, answer, conn.ErrClosed)
	})
}

func TestSendAfterTheApplicationsOwnCloseDoesNotFailADrain(t *testing.T) {
	p := testbed.Connect(t, conn.Config{}, conn.Config{OnPeerClose: func(c *conn.Conn) {
		_ = c.Close()
		_ = c.Send(nil)
	}})
	testbed.Must(t, p.Server.Reactor().Drain(testbed.Context(t)))
}

func TestConnectionThatFailsDuringAShutdownFailsIt(t *testing.T) {
	forEachShutdown(t, func(t *testing.T, shutdown func(*testbed.Pair) func(context.Context) error) {
		p := testbed.Connect(t, conn.Config{OnPeerDrain: (*conn.Conn).Abort}, conn.Config{})
		testbed.Must(t, p.Server.Send([]byte("news")))
		wantError(t, shutdown(p)(testbed.Context(t)), conn.ErrPeerDisconnected)
	})
}

func TestPeerThatCouldReachMemoryFailsAShutdownByDisconnecting(t *testing.T) {
	ways := map[string]func(context.Context, *conn.Conn, conn.Slice) error{
		"Describe": func(ctx context.Context, c *conn.Conn, s conn.Slice) error {
			_, err := c.Describe(ctx, s)
			return err
		},
		"Lend": func(ctx context.Context, c *conn.Conn, s conn.Slice) error {
			_, err := c.Lend(ctx, s, conn.RemoteWrite)
			return err
		},
	}
	for name, share := range ways {
		t.Run(name, func(t *testing.T) {
			p := testbed.Connect(t, conn.Config{OnPeerDrain: (*conn.Conn).Abort}, conn.Config{})
			if name == "Lend" && !p.Server.Info().Capabilities.Windows {
				t.Skip("the device has no windows")
			}
			region := testbed.Register(t, make([]byte, 64), conn.LocalWrite|conn.RemoteWrite)
			testbed.Must(t, share(testbed.Context(t), p.Server.Conn, region.All()))
			wantError(t, p.Listener.Shutdown(testbed.Context(t)), conn.ErrPeerDisconnected)
		})
	}
}

func TestDisconnectThatLosesNothingFailsNoShutdown(t *testing.T) {
	forEachShutdown(t, func(t *testing.T, shutdown func(*testbed.Pair) func(context.Context) error) {
		for _, greeted := range []bool{false, true} {
			p := testbed.Connect(t, conn.Config{OnPeerDrain: (*conn.Conn).Abort}, conn.Config{})
			if greeted {
				p.Server.AllowDisconnect(true)
				testbed.Must(t, p.Server.Send([]byte("greeting")))
			}
			testbed.Must(t, shutdown(p)(testbed.Context(t)))
			wantError(t, testbed.Receive(t, p.Server.Closed), conn.ErrPeerDisconnected)
		}
	})
}

func TestDrainClosesFirstIfThePeerNeverDoes(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	p := testbed.Connect(t, conn.Config{OnPeerDrain: func(*conn.Conn) {}}, conn.Config{CloseTimeout: closeTimeout})
	testbed.Must(t, p.Server.Reactor().Drain(testbed.Context(t)))
	testbed.Must(t, testbed.Receive(t, p.Client.Closed))
}

func TestDrainFailsIfARequestIsNeverReleased(t *testing.T) {
	requests := make(chan *conn.Retained, 1)
	p := testbed.Connect(t, conn.Config{}, conn.Config{
		CloseTimeout: 50 * time.Millisecond, OnMessage: func(_ *conn.Conn, m conn.Message) { requests <- m.Retain() },
	})
	testbed.Must(t, p.Client.Send(nil))
	defer testbed.Receive(t, requests).Release()
	wantError(t, p.Server.Reactor().Drain(testbed.Context(t)), conn.ErrCloseTimeout)
}

func TestReconnectingDialOutlivesItsServersDrain(t *testing.T) {
	p := testbed.Connect(t, conn.Config{Reconnect: true}, conn.Config{})
	testbed.Receive(t, p.Client.Opened)
	testbed.Must(t, p.Listener.Shutdown(testbed.Context(t)))
	testbed.Must(t, testbed.Receive(t, p.Client.Closed))
	_, err := conn.Listen(p.Server.Reactor(), p.Listener.Addr().String(), conn.Config{})
	testbed.Must(t, err)
	testbed.Receive(t, p.Client.Opened)
}

func TestRawConnectionDrainsWhenNothingIsRetained(t *testing.T) {
	raw, requests := &conn.RawConfig{}, make(chan *conn.Retained, 1)
	p := testbed.Connect(t, conn.Config{Raw: raw}, conn.Config{Raw: raw, OnMessage: func(_ *conn.Conn, m conn.Message) { requests <- m.Retain() }})
	testbed.Must(t, p.Client.Send([]byte("request")))
	request := testbed.Receive(t, requests)
	result := inBackground(t, p.Server.Reactor().Drain)
	testbed.Receive(t, p.Listener.Done())
	testbed.Must(t, p.Server.Send([]byte("reply")))
	request.Release()
	p.Client.Expect(t, []byte("reply"))
	testbed.Must(t, testbed.Receive(t, result))
}

func TestDrainCoversAListenersConnectionsOnOtherReactors(t *testing.T) {
	for name, closeListener := range map[string]bool{"open listener": false, "closed listener": true} {
		t.Run(name, func(t *testing.T) {
			front, worker := testbed.Reactor(t, reactor.Config{}), testbed.Reactor(t, reactor.Config{})
			var client conn.Config
			asked, requests := closeOnRequest(&client), make(chan *conn.Retained, 1)
			p := testbed.ConnectOn(t, testbed.Reactor(t, reactor.Config{}), front, client, conn.Config{
				Spread: []*reactor.Reactor{worker}, OnMessage: func(_ *conn.Conn, m conn.Message) { requests <- m.Retain() },
			})
			if closeListener {
				testbed.Must(t, p.Listener.Close())
				testbed.Receive(t, p.Listener.Done())
			}
			testbed.Must(t, p.Client.Send(nil))
			defer testbed.Receive(t, requests).Release()
			result := inBackground(t, front.Drain)
			testbed.Receive(t, asked)
			p.Client.Abort()
			wantError(t, testbed.Receive(t, result), conn.ErrPeerDisconnected)
		})
	}
}

// closeTimeout is short, and yet more than a busy machine keeps a loop waiting.
var closeTimeout = min(time.Second, testenv.Patience/30)

func TestCloseOutlastsItsTimeoutWhileThePeerReads(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	// They fit in one frame, so nothing but the peer's reports shows that it reads.
	const messages = 24
	var read atomic.Int32
	p := testbed.Connect(t, conn.Config{CloseTimeout: closeTimeout}, conn.Config{OnMessage: func(c *conn.Conn, _ conn.Message) {
		read.Add(1)
		c.Pause()
		_, _ = c.Reactor().AfterFunc(2*closeTimeout/messages, c.Resume)
	}})
	for range messages {
		testbed.Must(t, p.Client.Send([]byte("part")))
	}
	testbed.Must(t, p.Client.Close())
	testbed.Must(t, testbed.Receive(t, p.Client.Closed))
	if read.Load() != messages {
		t.Fatalf("the peer read %d of %d messages", read.Load(), messages)
	}
}

func TestDrainReportsACloseThatWasCutShortEarlier(t *testing.T) {
	p := testbed.Connect(t, conn.Config{CloseTimeout: 50 * time.Millisecond}, conn.Config{})
	p.Server.Pause()
	testbed.Must(t, p.Client.Send(make([]byte, 2<<20)))
	testbed.Must(t, p.Client.Close())
	wantError(t, testbed.Receive(t, p.Client.Closed), conn.ErrCloseTimeout)
	wantError(t, p.Client.Reactor().Drain(testbed.Context(t)), conn.ErrCloseTimeout)
}
