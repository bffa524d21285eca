//go:build linux

package stream_test

import (
	"net"
	"testing"

	"golang.org/x/net/nettest"

	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// bed is a listener and a reactor to dial it from.
type bed struct {
	clientSide, serverSide *reactor.Reactor
	cfg                    stream.Config
	ln                     *stream.Listener
}

func newBed(t testing.TB, cfg stream.Config) *bed {
	t.Helper()
	testenv.CheckLeaks(t)
	return newParallelBed(t, cfg)
}

// newParallelBed leaves out the check for leaks, which other tests would disturb.
func newParallelBed(t testing.TB, cfg stream.Config) *bed {
	t.Helper()
	b := &bed{clientSide: testbed.Reactor(t, reactor.Config{}), serverSide: testbed.Reactor(t, reactor.Config{}), cfg: cfg}
	var err error
	b.ln, err = stream.Listen(b.serverSide, testenv.HostPort(0), cfg)
	testbed.Must(t, err)
	return b
}

func (b *bed) dial(t testing.TB) (*stream.Conn, error) {
	return stream.Dial(testbed.Context(t), b.clientSide, b.ln.Addr().String(), b.cfg)
}

func (b *bed) connect(t testing.TB) (client, server *stream.Conn) {
	t.Helper()
	client, err := b.dial(t)
	testbed.Must(t, err)
	accepted, err := b.ln.Accept()
	testbed.Must(t, err)
	return client, accepted.(*stream.Conn)
}

func TestConformance(t *testing.T) {
	for _, first := range []string{"client", "server"} {
		t.Run(first, func(t *testing.T) {
			b := newBed(t, stream.Config{})
			nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
				c1, err = b.dial(t)
				if err != nil {
					return nil, nil, nil, err
				}
				c2, err = b.ln.Accept()
				if first == "server" {
					c1, c2 = c2, c1
				}
				return c1, c2, func() { _, _ = c1.Close(), c2.Close() }, err
			})
			testbed.Idle(t, b.clientSide, b.serverSide)
		})
	}
}
