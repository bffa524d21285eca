//go:build linux

package stream_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func TestAddresses(t *testing.T) {
	b := newBed(t, stream.Config{})
	client, server := b.connect(t)
	want := testenv.HostPort(b.ln.Addr().(*net.TCPAddr).Port)
	if client.RemoteAddr().String() != want || server.LocalAddr().String() != want {
		t.Errorf("dialled %v and accepted at %v, want %s", client.RemoteAddr(), server.LocalAddr(), want)
	}
	from := client.LocalAddr().(*net.TCPAddr)
	if from.Port == 0 || from.String() != server.RemoteAddr().String() {
		t.Errorf("dialled from %v and accepted from %v", from, server.RemoteAddr())
	}
}

func TestAcceptQueueIsBounded(t *testing.T) {
	b := newBed(t, stream.Config{AcceptQueue: 2})
	var waiting []*stream.Conn
	// A dial can return before the listener has queued its stream.
	for {
		c, err := b.dial(t)
		rejected, ok := errors.AsType[*conn.RejectedError](err)
		if ok && !rejected.Final && len(waiting) >= 2 {
			break
		}
		testbed.Must(t, err)
		waiting = append(waiting, c)
		if len(waiting) > 20 {
			t.Fatal("the queue has no limit")
		}
	}
	for range waiting {
		_, err := b.ln.Accept()
		testbed.Must(t, err)
	}
	unaccepted, err := b.dial(t)
	testbed.Must(t, errors.Join(err, b.ln.Close()))
	expectBroken(t, readOne(unaccepted), "read")
	testbed.Must(t, errors.Join(waiting[0].CloseWrite(), waiting[0].Shutdown(testbed.Context(t))))
}

func TestShutdownDeliversAndClosesIdleStreams(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	b := newParallelBed(t, stream.Config{})
	client, server := b.connect(t)
	idleClient, idleServer := b.connect(t)
	want := testbed.Payload(1, 200<<10)
	testbed.Must(t, errors.Join(write(server, want), server.Close(), write(idleServer, []byte("all"))))
	testbed.Must(t, b.ln.Shutdown(testbed.Context(t)))
	testbed.Must(t, b.serverSide.Shutdown(testbed.Context(t)))

	testbed.Must(t, errors.Join(readToEnd(client, want), readToEnd(idleClient, []byte("all"))))
	expect(t, readOne(idleServer), "read", net.ErrClosed)
	expect(t, write(idleServer, want), "write", net.ErrClosed)
}

func TestDialMakesOneAttempt(t *testing.T) {
	b := newBed(t, stream.Config{})
	_, err := stream.Dial(testbed.Context(t), b.clientSide, testbed.VacantAddr(t, b.serverSide), stream.Config{})
	expect(t, err, "dial", syscall.ECONNREFUSED)
	dialErr, ok := errors.AsType[*conn.DialError](err)
	if !ok || dialErr.Attempts != 1 || isTimeout(err) {
		t.Errorf("got %v, want one refused attempt", err)
	}

	silent := testbed.Listen(t, b.serverSide, conn.Config{OnRequest: func(*conn.Request) {}})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err = stream.Dial(ctx, b.clientSide, silent.Addr().String(), stream.Config{})
	expect(t, err, "dial", context.DeadlineExceeded)
	if !isTimeout(err) {
		t.Errorf("%v is not a timeout", err)
	}
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}

func TestBadInput(t *testing.T) {
	b := newBed(t, stream.Config{})
	for want, cfg := range map[string]stream.Config{
		"ReadBuffer is -1":   {ReadBuffer: -1},
		"WriteBuffer is 5":   {WriteBuffer: 5},
		"ReactorBuffer is 9": {ReactorBuffer: 9},
		"AcceptQueue is -1":  {AcceptQueue: -1},
		"Conn.OnMessage":     {Conn: conn.Config{OnMessage: testbed.Echo}},
		"Conn.Reconnect":     {Conn: conn.Config{Reconnect: true}},
		"CloseTimeout":       {Conn: conn.Config{CloseTimeout: -1}},
	} {
		_, listenErr := stream.Listen(b.serverSide, testenv.HostPort(0), cfg)
		_, dialErr := stream.Dial(t.Context(), b.clientSide, b.ln.Addr().String(), cfg)
		for _, err := range []error{listenErr, dialErr} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want a mention of %q", err, want)
			}
		}
	}
	_, err := stream.Listen(b.serverSide, "7471", stream.Config{})
	expect(t, err, "listen", conn.ErrAddress)
	_, err = stream.Listen(b.serverSide, b.ln.Addr().String(), stream.Config{})
	expect(t, err, "listen", syscall.EADDRINUSE)
}
