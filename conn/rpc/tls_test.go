//go:build linux

package rpc_test

import (
	"testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func TestTLSNamesTheCaller(t *testing.T) {
	client, server := testbed.MutualTLS(t, testenv.Addr().String())
	b := newBed(t, rpc.ServerConfig{Conn: conn.Config{TLS: server}, Fallback: rpc.OnLoop(func(r rpc.Request) {
		_ = r.Reply([]byte(r.Conn().Info().TLS.PeerCertificates[0].Subject.CommonName))
	})}, rpc.ClientConfig{Conn: conn.Config{TLS: client}})
	expectReply(t, start(testbed.Context(t), b.client, rpc.Call{Method: "who"}), []byte("client"))
}
