//go:build linux

package integration

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
)

// wantRefusal dials once, and expects a refusal that is not final.
func wantRefusal(t *testing.T, r *reactor.Reactor, ln *conn.Listener, reason string) {
	t.Helper()
	_, err := conn.Dial(bed.Context(t), r, ln.Addr().String(), conn.Config{NoRetry: true})
	if wantAs[*conn.RejectedError](t, err).Final {
		t.Errorf("the refusal is final: %v", err)
	}
	wantText(t, err, reason)
}

func TestPausedListenerRefusesForNow(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	p.Listener.Pause()
	wantRefusal(t, p.Client.Reactor(), p.Listener, "paused")
	_, err := conn.Start(bed.Context(t), p.Client.Reactor(), p.Listener.Addr().String(), conn.Config{})
	bed.Must(t, err)
	p.Listener.Resume()
	bed.Receive(t, p.Server.Opened)
}

func TestRequestIsAnsweredLaterFromAnotherGoroutine(t *testing.T) {
	testenv.CheckLeaks(t)
	r := bed.Reactor(t, reactor.Config{})
	requests := make(chan *conn.Request, 2)
	serverCfg := conn.Config{OnRequest: func(r *conn.Request) { requests <- r }}
	clientCfg := conn.Config{PrivateData: []byte("token"), Backoff: every(time.Millisecond)}
	server, client := bed.Record(&serverCfg), bed.Record(&clientCfg)
	_, err := conn.Start(bed.Context(t), r, bed.Listen(t, r, serverCfg).Addr().String(), clientCfg)
	bed.Must(t, err)

	bed.Must(t, bed.Receive(t, requests).RejectForNow("warming up"))
	request := bed.Receive(t, requests)
	if string(request.PrivateData()) != "token" || request.RemoteAddr().Addr() != testenv.Addr() {
		t.Errorf("the request has data %q and address %v", request.PrivateData(), request.RemoteAddr())
	}
	wantIs(t, request.Accept(make([]byte, 129)), verbs.ErrPrivateDataSize)
	wantIs(t, request.Reject(string(make([]byte, 129))), verbs.ErrPrivateDataSize)
	request.SetValue("tenant")
	bed.Must(t, request.Accept([]byte("welcome")))
	wantIs(t, request.Reject("twice"), net.ErrClosed)
	data := bed.Receive(t, client.Opened).Info().PeerData
	if string(data) != "welcome" {
		t.Errorf("the dialler got %q", data)
	}
	value := bed.Receive(t, server.Opened).Value()
	if value != "tenant" {
		t.Errorf("the connection's value is %v", value)
	}
}

func TestUnansweredRequestLapses(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	requests := make(chan *conn.Request, 1)
	ln := bed.Listen(t, r, conn.Config{HandshakeTimeout: 20 * time.Millisecond, OnRequest: func(r *conn.Request) { requests <- r }})
	wantRefusal(t, r, ln, "no answer")
	wantIs(t, bed.Receive(t, requests).Accept(nil), net.ErrClosed)
}

func TestConnectionLimit(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{MaxConns: 1})
	wantRefusal(t, p.Client.Reactor(), p.Listener, "limit of connections")
	p.Finish(t)
	bed.Dial(t, p.Client.Reactor(), p.Listener, conn.Config{})
}

func TestHandshakeLimit(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	requests := make(chan *conn.Request, 2)
	cfg := conn.Config{MaxHandshakes: 1, OnRequest: func(r *conn.Request) { requests <- r }}
	server := bed.Record(&cfg)
	ln := bed.Listen(t, r, cfg)
	for range 2 {
		_, err := conn.Start(bed.Context(t), r, ln.Addr().String(), conn.Config{})
		bed.Must(t, err)
		request := bed.Receive(t, requests)
		wantRefusal(t, r, ln, "limit of handshakes")
		bed.Must(t, request.Accept(nil))
		bed.Receive(t, server.Opened)
	}
}

func TestExhaustedPoolRefusesNewcomersAndSparesTheRest(t *testing.T) {
	server := bed.Reactor(t, reactor.Config{Pool: pool.Config{MaxBytes: 32 * 4096, SlabSize: 8 * 4096}})
	p := bed.ConnectOn(t, bed.Reactor(t, reactor.Config{}), server, conn.Config{}, echo)
	var err error
	admitted := 0
	for ; err == nil && admitted < 32; admitted++ {
		_, err = conn.Dial(bed.Context(t), p.Client.Reactor(), p.Listener.Addr().String(), conn.Config{NoRetry: true})
	}
	if admitted < 3 {
		t.Errorf("only %d connections fit", admitted)
	}
	wantRefusal(t, p.Client.Reactor(), p.Listener, "no room")
	message := bed.Payload(1, 20<<10)
	bed.Must(t, p.Client.Send(message))
	p.Client.Expect(t, message)
	u := bed.Usage(t, server)
	if u.Pool.Buffers != 32 || u.Promised > u.Posted {
		t.Errorf("got %+v", u)
	}
}

func TestClosedListenerFreesItsPortAndKeepsItsConnections(t *testing.T) {
	testenv.CheckLeaks(t)
	p := bed.Connect(t, conn.Config{}, echo)
	bed.Must(t, p.Listener.Close())
	bed.Must(t, p.Client.Send([]byte("alive")))
	p.Client.Expect(t, []byte("alive"))
	p.Finish(t)
	for range 3 {
		ln, err := conn.Listen(p.Server.Reactor(), p.Listener.Addr().String(), conn.Config{})
		bed.Must(t, err)
		bed.Must(t, ln.Close())
	}
}

func TestShutdownClosesConnectionsGracefully(t *testing.T) {
	testenv.CheckLeaks(t)
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	bed.Must(t, p.Server.Send([]byte("goodbye")))
	bed.Must(t, p.Listener.Shutdown(bed.Context(t)))
	bed.Must(t, bed.Receive(t, p.Server.Closed))
	bed.Must(t, bed.Receive(t, p.Client.Closed))
	p.Client.Expect(t, []byte("goodbye"))
}

func TestShutdownAbortsWhatOutlastsItsDeadline(t *testing.T) {
	lingering := conn.Config{OnPeerDrain: func(*conn.Conn) {}}
	p := bed.Connect(t, lingering, conn.Config{})
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Millisecond)
	defer cancel()
	wantIs(t, p.Listener.Shutdown(ctx), context.DeadlineExceeded)
	wantIs(t, bed.Receive(t, p.Server.Closed), conn.ErrCloseTimeout)

	p = bed.Connect(t, lingering, conn.Config{})
	result := make(chan error, 1)
	p.Listener.ShutdownFunc(20*time.Millisecond, func(err error) { result <- err })
	wantIs(t, bed.Receive(t, result), conn.ErrCloseTimeout)
}

func TestListenerSpreadsConnectionsOverReactors(t *testing.T) {
	testenv.CheckLeaks(t)
	client, front := bed.Reactor(t, reactor.Config{}), bed.Reactor(t, reactor.Config{})
	workers := []*reactor.Reactor{front, bed.Reactor(t, reactor.Config{CPUs: []int{0}}), bed.Reactor(t, reactor.Config{})}
	serverCfg, clientCfg := conn.Config{OnMessage: bed.Echo, Spread: workers}, conn.Config{}
	server, replies := bed.Record(&serverCfg), bed.Record(&clientCfg)
	ln := bed.Listen(t, front, serverCfg)
	serve := func(n int) map[*reactor.Reactor]int {
		served := map[*reactor.Reactor]int{}
		for range n {
			bed.Must(t, bed.Dial(t, client, ln, clientCfg).Send([]byte("hello")))
			replies.Expect(t, []byte("hello"))
			served[bed.Receive(t, server.Opened).Reactor()]++
		}
		return served
	}
	served := serve(6)
	if served[workers[0]] != 2 || served[workers[1]] != 2 || served[workers[2]] != 2 {
		t.Errorf("connections by reactor: %v", served)
	}
	bed.Must(t, workers[2].Shutdown(bed.Context(t)))
	served = serve(4)
	if served[workers[0]] != 2 || served[workers[1]] != 2 {
		t.Errorf("connections by reactor, with one closed: %v", served)
	}
	bed.Must(t, ln.Shutdown(bed.Context(t)))
	bed.Idle(t, client, front, workers[1])
}

func TestListenFuncWorksInsideACallback(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	listening := make(chan *conn.Listener, 1)
	bed.Must(t, r.Post(func() {
		_ = conn.ListenFunc(r, testenv.HostPort(0), conn.Config{}, func(ln *conn.Listener, _ error) { listening <- ln })
	}))
	bed.Dial(t, r, bed.Receive(t, listening), conn.Config{})
}

func TestManagedListenerTurnsAwayARawPeer(t *testing.T) {
	p := bed.Connect(t, conn.Config{}, conn.Config{})
	_, err := conn.Dial(bed.Context(t), p.Client.Reactor(), p.Listener.Addr().String(), conn.Config{Raw: &conn.RawConfig{}, NoRetry: true})
	wantText(t, wantAs[*conn.RejectedError](t, err), "does not speak")
	p.Finish(t)
}

func TestManagedDialOfARawListenerSaysSo(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	_, err := conn.Dial(bed.Context(t), r, bed.Listen(t, r, conn.Config{Raw: &conn.RawConfig{}}).Addr().String(), conn.Config{})
	wantIs(t, err, conn.ErrProtocol)
	wantText(t, err, "Config.Raw")
	bed.Idle(t, r)
}
