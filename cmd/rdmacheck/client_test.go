//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// flipper changes the byte at one offset of a stream.
type flipper struct {
	io.Reader
	left int
}

func (f *flipper) Read(b []byte) (int, error) {
	n, err := f.Reader.Read(b)
	if f.left >= 0 && f.left < n {
		b[f.left] ^= 1
	}
	f.left -= n
	return n, err
}

// corrupting relays connections, and changes the bytes at an offset on the way to
// the server and at another on the way back. A negative offset is never reached.
func corrupting(t *testing.T, to hostPort, up, down int) hostPort {
	t.Helper()
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	relay := func(to, from net.Conn, offset int) {
		_, _ = io.Copy(to, &flipper{from, offset})
		_ = to.Close()
	}
	go func() {
		for near, err := ln.Accept(); err == nil; near, err = ln.Accept() {
			far, err := net.Dial("tcp", to.String())
			if err == nil {
				go relay(far, near, up)
				go relay(near, far, down)
			}
		}
	}()
	return hostPort{"127.0.0.1", uint16(ln.Addr().(*net.TCPAddr).Port)}
}

func TestOneChangedBitFailsItsCheck(t *testing.T) {
	s := testServer(t)
	// Each offset lies well inside a large payload.
	for _, c := range []struct {
		want     string
		run      func(*client, context.Context) (string, error)
		up, down int
	}{
		{"a Write of 65537 bytes", (*client).checkWrite, 20_000, -1},
		{"the server's Write", (*client).checkWrite, -1, 20_000},
		{"a Read of 65537 bytes", (*client).checkRead, -1, 20_000},
		{"the server's Read", (*client).checkRead, 20_000, -1},
		{"this host's window", (*client).checkWindows, 20_000, -1},
		{"a message of", (*client).checkMessages, -1, 1_000_000},
	} {
		_, err := c.run(connected(t, corrupting(t, s.listening(), c.up, c.down)), t.Context())
		wantError(t, err, c.want)
		if !errors.Is(err, errCorrupt) {
			t.Errorf("%s: %v", c.want, err)
		}
	}
}

func TestAWindowKeepsToItsDevicesLimit(t *testing.T) {
	s := testServer(t)
	s.devices[0].Limits.WindowSize = 5000
	s.current.mu.Lock()
	s.current.devices, s.current.taken = s.devices, time.Now().Add(time.Hour)
	s.current.mu.Unlock()
	// Only windows of the usual size move enough bytes to reach the changed ones.
	c := testClient(t, corrupting(t, s.listening(), 20_000, 20_000))
	c.devices[0].Limits.WindowSize = 3000
	for _, run := range []func(context.Context) (string, error){c.checkRoute, c.checkConnect, c.checkWindows} {
		_, err := run(t.Context())
		must(t, err)
	}
}

// impostor greets as a server does, and gives every message the same answer, if any.
func impostor(t *testing.T, answer []byte) hostPort {
	t.Helper()
	ln, err := conn.Listen(testHost(t, testSettings).r, "127.0.0.1:0", conn.Config{
		PrivateData: []byte(greeting),
		OnMessage: func(c *conn.Conn, _ conn.Message) {
			if answer != nil {
				_ = c.Send(answer)
			}
		},
	})
	must(t, err)
	return hostPort{"127.0.0.1", ln.Addr().Port()}
}

func TestAServersTextStaysText(t *testing.T) {
	evil := "\x1b[2J\r\nPASS: \u202e\u009b" + strings.Repeat("x", 10_000)
	for _, a := range []reply{
		{Error: evil, Advice: evil},
		{Endpoint: endpoint{Device: evil, Transport: "iWARP"}, Host: []row{{section(evil), evil, status(evil), evil, evil}}},
	} {
		answer, err := json.Marshal(a)
		must(t, err)
		c := testClient(t, impostor(t, answer))
		c.control, err = c.dial(t.Context(), serviceControl, nil)
		must(t, err)
		c.local.Transport = "iWARP"
		c.record(t.Context(), "server", "", c.checkServer)
		if a.Error == "" {
			c.record(t.Context(), "connect", "", c.checkConnect)
		}
		var out strings.Builder
		must(t, errors.Join(c.report.writeText(&out), c.report.writeJSON(&out)))
		text := out.String()
		if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) ||
			strings.Contains(text, "\nPASS: \\") || len(text) > 5000 || !strings.Contains(text, `\x1b[2J\r\nPASS: \u202e`) {
			t.Errorf("the report is:\n%q", text)
		}
	}
}

func TestAServerThatAnswersNonsenseOrNothing(t *testing.T) {
	tooMany, err := json.Marshal(reply{Host: make([]row, maxHostRows+1)})
	must(t, err)
	for want, answer := range map[string][]byte{"malformed": []byte("nonsense"), "101 rows": tooMany, "no answer within 50ms": nil} {
		c := testClient(t, impostor(t, answer))
		c.control, err = c.dial(t.Context(), serviceControl, nil)
		must(t, err)
		if answer == nil {
			c.control.timeout = 50 * time.Millisecond
		}
		_, err := c.checkServer(t.Context())
		wantError(t, err, want)
	}
}

func TestWithoutTCPOnlyTheComparisonIsLost(t *testing.T) {
	s := testServer(t)
	must(t, s.tcp.Close())
	c := testClient(t, s.listening())
	c.run(t.Context())
	must(t, c.report.err())
	warned := c.report.names(statusWarn)
	if !slices.Equal(warned, []string{"TCP"}) {
		t.Errorf("the warnings are %q", warned)
	}
	m := c.report.measurements
	if len(m) != 6 || slices.ContainsFunc(m, func(m measurement) bool { return m.RDMA <= 0 || m.TCP != 0 }) {
		t.Errorf("the measurements are %v", m)
	}
}

// Between two local ends, shared memory would pass the checks in the device's place.
func TestMessagesNeverTakeSharedMemory(t *testing.T) {
	s := testSettings
	s.reactor.SharedMemory = reactor.SharedMemoryOn
	srv, ok := startServer(t.Context(), testHost(t, s), newReport(io.Discard), io.Discard)
	if !ok {
		t.Fatal("the server did not start")
	}
	defer func() { must(t, srv.close()) }()
	s.addr = srv.listening()
	l, err := (&client{host: testHost(t, s)}).dial(t.Context(), servicePing, nil)
	must(t, err)
	for range 5000 {
		must(t, l.echo(t.Context(), []byte("busy")))
		if l.Info().SharedMemory {
			t.Fatal("the connection left its device")
		}
	}
}
