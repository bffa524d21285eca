//go:build linux

package valkey_test

import (
	"bufio"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"
	valkeygo "github.com/valkey-io/valkey-go"

	"github.com/rdmareactor/rdmareactor/conn/valkey"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// serveTCP answers PING, and fails the test if a client sends anything but commands.
func serveTCP(t *testing.T, addr string, secure *tls.Config) string {
	t.Helper()
	ln, err := net.Listen("tcp", addr)
	testbed.Must(t, err)
	if secure != nil {
		ln = tls.NewListener(ln, secure)
	}
	var running sync.WaitGroup
	running.Go(func() {
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			running.Go(func() { answerCommands(t, c) })
		}
	})
	t.Cleanup(func() {
		_ = ln.Close()
		running.Wait()
	})
	return ln.Addr().String()
}

func answerCommands(t *testing.T, c net.Conn) {
	defer c.Close()
	lines := bufio.NewScanner(c)
	for lines.Scan() {
		var count int
		_, err := fmt.Sscanf(lines.Text(), "*%d", &count)
		if err != nil {
			t.Errorf("the server got %q", lines.Text())
			return
		}
		var words []string
		for len(words) < 2*count && lines.Scan() {
			words = append(words, strings.ToUpper(lines.Text()))
		}
		reply := "-ERR unknown command '" + words[1] + "'\r\n"
		if words[1] == "PING" {
			reply = "+PONG\r\n"
		}
		_, _ = io.WriteString(c, reply)
	}
}

func ping(t *testing.T, c net.Conn) {
	t.Helper()
	defer c.Close()
	_, err := io.WriteString(c, "*1\r\n$4\r\nPING\r\n")
	testbed.Must(t, err)
	reply, err := bufio.NewReader(c).ReadString('\n')
	if reply != "+PONG\r\n" {
		t.Errorf("got %q and %v", reply, err)
	}
}

func embeddedOnly(t *testing.T) *reactor.Reactor {
	return testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
}

func TestBothClientsUseTCPWithoutADevice(t *testing.T) {
	var logs testbed.Logs
	addr, ctx := serveTCP(t, "127.0.0.1:0", nil), testbed.Context(t)
	d := &valkey.Dialer{Reactor: embeddedOnly(t), Logger: logs.Logger()}

	first := redis.NewClient(&redis.Options{Addr: addr, Dialer: d.DialContext})
	testbed.Must(t, errors.Join(first.Ping(ctx).Err(), first.Close()))

	second, err := valkeygo.NewClient(valkeygo.ClientOption{
		InitAddress: []string{addr}, DialCtxFn: d.DialWithOptions, DisableCache: true, ForceSingleClient: true,
	})
	testbed.Must(t, err)
	defer second.Close()
	testbed.Must(t, second.Do(ctx, second.B().Ping().Build()).Error())

	if logs.Count("plain TCP", addr, "immediate data") != 1 {
		t.Error("the fallback was not logged once, with its reason")
	}
}

func TestTLSIsNeverDropped(t *testing.T) {
	var logs testbed.Logs
	client, server := testbed.MutualTLS(t, "127.0.0.1")
	addr := serveTCP(t, "127.0.0.1:0", server)
	d := &valkey.Dialer{Reactor: embeddedOnly(t), Logger: logs.Logger()}
	// The second dial remembers the first.
	for range 2 {
		c, err := d.DialWithOptions(testbed.Context(t), addr, nil, client)
		testbed.Must(t, err)
		ping(t, c)
	}
	if logs.Count("has no TLS") != 1 {
		t.Error("the reason was not logged once")
	}
}

func TestBadInput(t *testing.T) {
	r, addr := embeddedOnly(t), serveTCP(t, "127.0.0.1:0", nil)
	for _, c := range []struct {
		dialer              *valkey.Dialer
		network, addr, want string
	}{
		{&valkey.Dialer{}, "tcp", addr, "reactor is nil"},
		{&valkey.Dialer{Reactor: r, ReadBuffer: 1}, "tcp", addr, "ReadBuffer is 1"},
		{&valkey.Dialer{Reactor: r}, "unix", addr, "unknown network unix"},
		{&valkey.Dialer{Reactor: r}, "tcp", "nowhere", "missing port"},
		{&valkey.Dialer{Reactor: r}, "rdma", addr, "immediate data"},
		{&valkey.Dialer{Reactor: r, RequireRDMA: true}, "tcp", addr, "immediate data"},
	} {
		got, err := c.dialer.DialContext(testbed.Context(t), c.network, c.addr)
		_, isOpError := errors.AsType[*net.OpError](err)
		if got != nil || !isOpError || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v and %v, want %q", got, err, c.want)
		}
	}
}
