//go:build linux

package stream_test

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func TestDialerFitsWhereANetDialerDoes(t *testing.T) {
	if testenv.Aside(t) {
		return
	}
	r := testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	ln, err := stream.Listen(r, ":0", stream.Config{})
	testbed.Must(t, err)
	at := func(host string) string { return fmt.Sprint(host, ":", ln.Addr().(*net.TCPAddr).Port) }
	d := stream.Dialer{Reactor: r}
	for _, c := range []struct{ network, host, reaches string }{
		{"rdma", "127.0.0.1", "127.0.0.1"}, {"tcp", "[::1]", "[::1]"},
		{"tcp4", "LocalHost", "127.0.0.1"}, {"tcp4", "", "127.0.0.1"}, {"tcp6", "", "[::1]"},
	} {
		got, err := d.DialContext(testbed.Context(t), c.network, at(c.host))
		if err != nil || got.RemoteAddr().String() != at(c.reaches) {
			t.Fatalf("%+v: got %v, %v", c, got, err)
		}
	}

	fails := func(d stream.Dialer, network, addr, says string) {
		t.Helper()
		got, err := d.Dial(network, addr)
		_, ok := errors.AsType[*net.OpError](err)
		if got != nil || !ok || !strings.Contains(err.Error(), says) {
			t.Errorf("%s %s: got %#v, %v; want nil and %q", network, addr, got, err, says)
		}
	}
	fails(d, "udp", at("127.0.0.1"), "unknown network udp")
	fails(d, "tcp6", at("127.0.0.1"), "no suitable address")
	fails(d, "tcp4", "no port", "HOST:PORT")
	fails(stream.Dialer{}, "tcp", at("127.0.0.1"), "reactor is nil")
	testbed.Must(t, ln.Shutdown(testbed.Context(t)))
	fails(d, "tcp", at("127.0.0.1"), "refused")
	fails(d, "tcp4", at("localhost"), "refused")
}
