//go:build linux

package main

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// testSettings are for the embedded provider, with a timeout that a busy machine does not reach.
var testSettings = settings{
	form: formClient, reactor: reactor.Config{Provider: iwarp.Provider{}},
	addr: hostPort{host: "127.0.0.1"}, timeout: 20 * time.Second, quick: true,
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got %v, want an error with %q", err, phrase)
	}
}

func testHost(t *testing.T, s settings) *host {
	t.Helper()
	h, ok := openHost(t.Context(), s)
	if !ok {
		t.Fatal(h.rows)
	}
	t.Cleanup(func() { must(t, h.close()) })
	return h
}

func testServer(t *testing.T) *server {
	t.Helper()
	rep := newReport(io.Discard)
	s, ok := startServer(t.Context(), testHost(t, testSettings), rep, io.Discard)
	if !ok {
		t.Fatal(rep.rows)
	}
	t.Cleanup(func() { must(t, s.close()) })
	return s
}

func testClient(t *testing.T, addr hostPort) *client {
	t.Helper()
	s := testSettings
	s.addr = addr
	c := &client{host: testHost(t, s), report: newReport(io.Discard)}
	t.Cleanup(c.disconnect)
	return c
}

// connected is a client that is ready for any check.
func connected(t *testing.T, addr hostPort) *client {
	t.Helper()
	c := testClient(t, addr)
	_, err := c.checkRoute(t.Context())
	must(t, err)
	_, err = c.checkConnect(t.Context())
	must(t, err)
	return c
}
