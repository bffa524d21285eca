//go:build linux

package main

import (
	"errors"
	"math"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/verbs"
)

func TestServerRefusesWhatMakesNoSense(t *testing.T) {
	l := connected(t, testServer(t).listening()).control
	for _, c := range []struct {
		request
		want string
	}{
		{request{Op: "format"}, "unknown operation"},
		{request{Op: opDigest}, "no scratch memory"},
		{request{Op: opRevoke}, "no window"},
		{request{Op: opEnded}, "no connection is watched"},
		{request{Op: opWatch, ID: 1}, "no such connection"},
		{request{Op: opScratch, Size: -1}, "1 to 1048576 bytes"},
		{request{Op: opScratch, Size: scratchSize + 1}, "1 to 1048576 bytes"},
		{request{Op: opScratch, Size: 100}, ""},
		{request{Op: opScratch, Size: 100}, "already"},
		{request{Op: opRead, Memory: conn.Descriptor{Length: 101}}, "do not fit"},
		{request{Op: opWrite, Memory: conn.Descriptor{Length: math.MaxUint64}}, "do not fit"},
		{request{Op: opLend}, ""},
		{request{Op: opLend}, "already"},
	} {
		_, err := l.call(t.Context(), c.request)
		if c.want == "" {
			must(t, err)
		} else {
			wantError(t, err, c.want)
		}
	}
	must(t, l.Send([]byte("{")))
	wantError(t, l.receive(t.Context(), 0, new(reply).decode), "the server says")
	must(t, l.Send(make([]byte, maxRequest+1)))
	err := l.receive(t.Context(), 0, new(reply).decode)
	if !errors.Is(err, conn.ErrPeerDisconnected) {
		t.Errorf("a request that is too large gave %v", err)
	}
}

func TestServerLendsOnlyItsScratchMemory(t *testing.T) {
	c := connected(t, testServer(t).listening())
	m, err := c.register(t.Context())
	must(t, err)
	beyond := m.scratch
	beyond.Length++
	err = c.control.do(t.Context(), conn.Op{Kind: conn.OpRead, Local: []conn.Slice{m.local.Slice(0, 1)}, Remote: beyond, Offset: scratchSize})
	if !errors.Is(err, verbs.ErrAccess) {
		t.Errorf("a Read past the end gave %v", err)
	}
}

func TestServerLimitsItsSessions(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	c := testClient(t, testServer(t).listening())
	var last *clientConn
	for range maxSessions {
		l, err := c.dial(t.Context(), serviceControl, nil)
		must(t, err)
		_, err = l.call(t.Context(), request{Op: opScratch, Size: scratchSize})
		must(t, err)
		last = l
	}
	_, err := c.dial(t.Context(), serviceEcho, nil)
	wantError(t, err, "busy with other clients")
	must(t, last.close(t.Context()))
	_, err = c.dial(t.Context(), serviceEcho, nil)
	must(t, err)
}

func TestServerTurnsAwayOtherPrograms(t *testing.T) {
	s := testServer(t)
	for data, want := range map[string]string{
		"":                        "this is an rdmacheck server",
		magic + "\x02c12345678":   "use one release at both ends",
		greeting + "\x1b12345678": `unknown service '\\x1b'`,
	} {
		_, err := conn.Dial(t.Context(), s.r, s.listening().String(), conn.Config{PrivateData: []byte(data)})
		wantError(t, err, want)
	}
}
