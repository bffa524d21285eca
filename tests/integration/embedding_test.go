//go:build linux

package integration

import (
	"context"
	"net"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

type dialFunc func(ctx context.Context, addr string) (net.Conn, error)

func dialer(r *reactor.Reactor) dialFunc {
	return func(ctx context.Context, addr string) (net.Conn, error) {
		return stream.Dialer{Reactor: r}.DialContext(ctx, "tcp", addr)
	}
}

// network returns a listener and a way to dial it. Once the test has closed its
// server and client, neither reactor may hold anything.
func network(t testing.TB) (net.Listener, dialFunc) {
	t.Helper()
	testenv.CheckLeaks(t)
	clientSide, serverSide := testbed.Reactor(t, reactor.Config{}), testbed.Reactor(t, reactor.Config{})
	t.Cleanup(func() {
		if !t.Failed() {
			testbed.Idle(t, clientSide, serverSide)
		}
	})
	ln, err := stream.Listen(serverSide, testenv.HostPort(0), stream.Config{})
	testbed.Must(t, err)
	return ln, dialer(clientSide)
}
