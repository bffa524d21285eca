//go:build linux

package stream_test

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// newSharedBed has a listener on the embedded provider, whose port is a TCP port.
func newSharedBed(t *testing.T, cfg stream.Config) *bed {
	t.Helper()
	testenv.CheckLeaks(t)
	r := testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	cfg.PlainTCP = true
	ln, err := stream.Listen(r, "127.0.0.1:0", cfg)
	testbed.Must(t, err)
	return &bed{clientSide: r, serverSide: r, ln: ln}
}

func (b *bed) dialPlain(t *testing.T, first string) *net.TCPConn {
	t.Helper()
	c, err := net.DialTCP("tcp", nil, b.ln.Addr().(*net.TCPAddr))
	testbed.Must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	testbed.Must(t, errors.Join(c.SetDeadline(time.Now().Add(testenv.Patience)), write(c, []byte(first))))
	return c
}

func (b *bed) accept(t *testing.T) net.Conn {
	t.Helper()
	var c net.Conn
	testbed.Must(t, testbed.Receive(t, background(func() (err error) {
		c, err = b.ln.Accept()
		return err
	})))
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func expectHangUp(t *testing.T, c net.Conn) {
	t.Helper()
	_, err := io.ReadAll(c)
	if isTimeout(err) {
		t.Fatal("the client was not turned away")
	}
}

func TestPlainClientsArriveWithEveryByte(t *testing.T) {
	b := newSharedBed(t, stream.Config{})
	// Some begin like the embedded provider's request.
	for _, parts := range [][]string{{"GET / HTTP/1.1\r\n\r\n"}, {"x"}, {"M", "OVE"}, {"MPA ID ", "Req", " Fram!"}, {"MPA"}} {
		client := b.dialPlain(t, "")
		for _, part := range parts {
			testbed.Must(t, write(client, []byte(part)))
			// The listener looks at each part alone.
			testbed.Usage(t, b.serverSide)
		}
		testbed.Must(t, client.CloseWrite())
		server := b.accept(t).(*net.TCPConn)
		testbed.Must(t, errors.Join(readToEnd(server, []byte(strings.Join(parts, ""))), write(server, []byte("hi")), server.Close()))
		testbed.Must(t, readToEnd(client, []byte("hi")))
	}
	client, server := b.connect(t)
	testbed.Must(t, errors.Join(write(client, []byte("a")), readOne(server)))
}

func TestPlainClientThatBeganLikeARequestIsReadByteByByte(t *testing.T) {
	b := newSharedBed(t, stream.Config{})
	client := b.dialPlain(t, "MPA ID")
	testbed.Usage(t, b.serverSide)
	testbed.Must(t, write(client, []byte("!")))
	server := b.accept(t)
	_, err := io.ReadFull(server, make([]byte, 7))
	read := background(func() error { return readOne(server) })
	testbed.Must(t, errors.Join(err, write(client, []byte("?")), testbed.Receive(t, read)))
}

func TestServerMaySpeakFirst(t *testing.T) {
	const delay = 300 * time.Millisecond
	b := newSharedBed(t, stream.Config{SilentAfter: delay})
	// A health check comes and goes.
	testbed.Must(t, b.dialPlain(t, "").Close())
	start, client := time.Now(), b.dialPlain(t, "")
	server := b.accept(t)
	if time.Since(start) < delay || server.RemoteAddr().String() != client.LocalAddr().String() {
		t.Errorf("accepted %v after %v", server.RemoteAddr(), time.Since(start))
	}
	testbed.Must(t, errors.Join(write(server, []byte("220")), server.Close(), readToEnd(client, []byte("220"))))
	b.connect(t)
}

func TestPlainClientsCountAgainstMaxConns(t *testing.T) {
	b := newSharedBed(t, stream.Config{Conn: conn.Config{MaxConns: 2}})
	b.connect(t)
	b.dialPlain(t, "x")
	plain := b.accept(t)
	expectHangUp(t, b.dialPlain(t, "x"))
	_, err := b.dial(t)
	_, rejected := errors.AsType[*conn.RejectedError](err)
	if !rejected {
		t.Fatalf("a stream beyond the limit got %v", err)
	}
	testbed.Must(t, plain.Close())
	_ = plain.Close()
	b.dialPlain(t, "x")
	b.accept(t)
	expectHangUp(t, b.dialPlain(t, "x"))
}

func TestPlainClientsWaitInTheAcceptQueue(t *testing.T) {
	b := newSharedBed(t, stream.Config{AcceptQueue: 1})
	waiting := b.dialPlain(t, "x")
	testbed.Until(t, "the queue is full", func() bool {
		c := b.dialPlain(t, "x")
		testbed.Must(t, c.SetDeadline(time.Now().Add(100*time.Millisecond)))
		return !isTimeout(readOne(c))
	})
	testbed.Must(t, b.ln.Shutdown(testbed.Context(t)))
	expectHangUp(t, waiting)
}

func TestNoPlainClientGetsRoundTLS(t *testing.T) {
	trusted, server := testbed.MutualTLS(t, "127.0.0.1")
	b := newSharedBed(t, stream.Config{Conn: conn.Config{TLS: server, MaxHandshakes: 50}})
	trusted.ServerName = "127.0.0.1"
	anonymous, old := trusted.Clone(), trusted.Clone()
	anonymous.Certificates = nil
	old.MinVersion, old.MaxVersion = tls.VersionTLS12, tls.VersionTLS12
	expectHangUp(t, b.dialPlain(t, "GET / HTTP/1.1\r\n\r\n"))
	expectHangUp(t, tls.Client(b.dialPlain(t, ""), anonymous))
	expectHangUp(t, tls.Client(b.dialPlain(t, ""), old))
	unfinished := b.dialPlain(t, "\x16\x03")

	client := tls.Client(b.dialPlain(t, ""), trusted)
	testbed.Must(t, write(client, []byte("a")))
	accepted := b.accept(t).(*tls.Conn)
	if len(accepted.ConnectionState().VerifiedChains) == 0 || accepted.RemoteAddr().String() != client.LocalAddr().String() {
		t.Errorf("accepted %v with %+v", accepted.RemoteAddr(), accepted.ConnectionState())
	}
	testbed.Must(t, b.ln.Close())
	expectHangUp(t, unfinished)
}

func TestPlainHandshakesAreBounded(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	_, server := testbed.MutualTLS(t, "127.0.0.1")
	b := newSharedBed(t, stream.Config{Conn: conn.Config{TLS: server, MaxHandshakes: 1, HandshakeTimeout: time.Second}})
	slow := b.dialPlain(t, "\x16\x03")
	testbed.Usage(t, b.serverSide)
	refused := background(func() error { return readOne(b.dialPlain(t, "\x16\x03")) })
	ended := background(func() error { return readOne(slow) })
	select {
	case err := <-refused:
		if isTimeout(err) || isTimeout(testbed.Receive(t, ended)) {
			t.Error("a handshake had no limit")
		}
	case err := <-ended:
		t.Errorf("a second handshake was let in, and the first ended with %v", err)
	}
}

// serveForeign counts the clients of a TCP server.
func serveForeign(t *testing.T, serve func(net.Conn)) (addr string, visits *atomic.Int32) {
	t.Helper()
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	visits = new(atomic.Int32)
	go func() {
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			visits.Add(1)
			go func() {
				defer c.Close()
				serve(c)
			}()
		}
	}()
	return ln.Addr().String(), visits
}

func TestDialerFallsBackAndRemembers(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	for name, c := range map[string]struct {
		serve func(net.Conn)
		// forgets means that the server is asked again within seconds.
		forgets bool
	}{
		"it answers a line": {serve: func(c net.Conn) {
			_, _ = http.ReadRequest(bufio.NewReader(c))
			_, _ = io.WriteString(c, "HTTP/1.1 400 Bad Request\r\n\r\n")
		}},
		"it hangs up":  {serve: func(c net.Conn) { _ = readOne(c) }},
		"it is silent": {serve: func(c net.Conn) { _, _ = io.Copy(io.Discard, c) }, forgets: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var logs testbed.Logs
			addr, visits := serveForeign(t, c.serve)
			r := testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}, Logger: logs.Logger()})
			d := stream.Dialer{Reactor: r, FallBack: true, FallBackAfter: testenv.Patience}
			if c.forgets {
				d.FallBackAfter = 300 * time.Millisecond
			}
			dial := func(want int32) {
				t.Helper()
				got, err := d.Dial("tcp", addr)
				testbed.Must(t, err)
				testbed.Must(t, got.(*net.TCPConn).Close())
				testbed.Until(t, "the server has had every visit", func() bool { return visits.Load() == want })
			}
			dial(2)
			dial(3)
			if c.forgets {
				time.Sleep(3 * time.Second)
				dial(5)
			}
			if logs.Count("fell back to plain TCP") != 1 {
				t.Error("the fallback was not logged once")
			}
		})
	}
}

func TestDialerThatMayFallBackStillPrefersStreams(t *testing.T) {
	b := newSharedBed(t, stream.Config{Conn: conn.Config{MaxConns: 1}})
	d := stream.Dialer{Reactor: b.clientSide, FallBack: true, FallBackAfter: testenv.Patience}
	c, err := d.Dial("tcp", b.ln.Addr().String())
	testbed.Must(t, err)
	defer c.(*stream.Conn).Close()
	_, err = d.Dial("tcp", b.ln.Addr().String())
	_, rejected := errors.AsType[*conn.RejectedError](err)
	if !rejected {
		t.Errorf("a refusal by one of our listeners gave %v", err)
	}
}

func TestUnsafeCombinationsAreRefused(t *testing.T) {
	b := newSharedBed(t, stream.Config{})
	dial := func(cfg conn.Config) error {
		_, err := stream.Dialer{Reactor: b.clientSide, FallBack: true, Config: stream.Config{Conn: cfg}}.Dial("tcp", b.ln.Addr().String())
		return err
	}
	listen := func(cfg stream.Config) error {
		_, err := stream.Listen(b.serverSide, "127.0.0.1:0", cfg)
		return err
	}
	_, unjudged := conn.Listen(b.serverSide, "127.0.0.1:0", conn.Config{OnRequest: func(*conn.Request) {}, Plain: &conn.PlainConfig{Serve: func(net.Conn) {}}})
	for want, err := range map[string]error{
		"would lose Conn.TLS":        dial(conn.Config{TLS: new(tls.Config)}),
		"Conn.Resume":                dial(conn.Config{Resume: time.Minute}),
		"must be an IP address":      dial(conn.Config{Source: "lo"}),
		"SilentAfter needs PlainTCP": listen(stream.Config{SilentAfter: time.Second}),
		"SilentAfter is 5ns":         listen(stream.Config{PlainTCP: true, SilentAfter: 5}),
		"set Plain.Admit":            unjudged,
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
