//go:build linux

package load

import (
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/process"
)

func TestClientsOfAnotherProtocolAreCountedAndLogged(t *testing.T) {
	const clients = 200
	sending := func(request string) func(*testing.T, *reactor.Reactor, string) {
		return func(t *testing.T, _ *reactor.Reactor, addr string) {
			c, err := net.Dial("tcp", addr)
			bed.Must(t, err)
			defer c.Close()
			_, err = io.WriteString(c, request)
			bed.Must(t, err)
			// The listener hangs up, with a reset if it left bytes unread.
			_, _ = io.Copy(io.Discard, c)
		}
	}
	for name, connect := range map[string]func(*testing.T, *reactor.Reactor, string){
		"HTTP":  sending("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"),
		"short": sending("PING\r\n"),
		"raw RDMA": func(t *testing.T, r *reactor.Reactor, addr string) {
			_, err := conn.Dial(bed.Context(t), r, addr, conn.Config{Raw: &conn.RawConfig{}, NoRetry: true})
			if err == nil {
				t.Fatal("a raw dial was accepted")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			var log process.Output
			client := newReactor(t)
			server := bed.Reactor(t, reactor.Config{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))})
			ln := bed.Listen(t, server, conn.Config{})
			lines := func() int {
				return len(regexp.MustCompile(`level=WARN.*127\.0\.0\.1:`).FindAllString(log.String(), -1))
			}
			connect(t, client, ln.Addr().String())
			bed.Until(t, "the first client is logged", func() bool { return lines() > 0 })
			for range clients - 1 {
				connect(t, client, ln.Addr().String())
			}
			bed.Until(t, "every client is counted", func() bool {
				return statusOf(t, server).Reactors[0].Listeners[0].InvalidClients == clients
			})
			if lines() > clients/10 {
				t.Errorf("%d clients made %d lines:\n%.500s", clients, lines(), &log)
			}
			bed.Dial(t, client, ln, conn.Config{})
		})
	}
}

// An HTTP server waits for the end of a line, which the request does not have.
func TestSilentServerOfAnotherProtocolIsSuspected(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	_, err := conn.Dial(bed.Context(t), newReactor(t), server.Listener.Addr().String(), conn.Config{NoRetry: true, HandshakeTimeout: time.Second})
	if err == nil || !strings.Contains(err.Error(), "kind of server") {
		t.Errorf("the error does not suggest a wrong kind of server: %v", err)
	}
}

func TestServerThatAnswersWithOtherBytesIsRefusedAtOnce(t *testing.T) {
	for name, greeting := range map[string]string{"short": "+OK\r\n", "long": "HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n"} {
		t.Run(name, func(t *testing.T) {
			ln, err := net.Listen("tcp", "127.0.0.1:0")
			bed.Must(t, err)
			defer ln.Close()
			go func() {
				c, err := ln.Accept()
				if err == nil {
					defer c.Close()
					_, _ = io.WriteString(c, greeting)
					_, _ = io.Copy(io.Discard, c)
				}
			}()
			ctx := bed.Context(t)
			_, err = conn.Dial(ctx, newReactor(t), ln.Addr().String(), conn.Config{NoRetry: true, HandshakeTimeout: time.Hour})
			if ctx.Err() != nil || err == nil || !strings.Contains(err.Error(), "does not speak") {
				t.Errorf("the dial ended with %v", err)
			}
		})
	}
}
