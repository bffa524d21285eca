//go:build linux

package conn_test

import (
	"errors"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

// siw ends a connection on which an empty Read arrives while it is sending.
func TestEmbeddedProviderWaitsForItsWritesToAPeerThatIsSending(t *testing.T) {
	var peer reactor.Config
	if !testenv.OnSIW() {
		peer.Provider = iwarp.Provider{}
	}
	answer := make([]byte, 32<<10)
	p := testbed.ConnectOn(t, testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}}), testbed.Reactor(t, peer),
		conn.Config{OnMessage: func(*conn.Conn, conn.Message) {}},
		conn.Config{OnMessage: func(c *conn.Conn, _ conn.Message) { _ = c.Send(answer) }})
	ctx, source := testbed.Context(t), testbed.Register(t, make([]byte, 64), 0).All()
	target := describe(t, p.Server.Conn, make([]byte, 64), conn.RemoteWrite)
	for range 200 {
		testbed.Must(t, errors.Join(p.Client.Send([]byte("answer")), p.Client.Write(ctx, target, 0, source)))
	}
	p.Finish(t)
}
