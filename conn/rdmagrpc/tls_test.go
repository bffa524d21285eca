//go:build linux

package rdmagrpc_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func commonName(p *peer.Peer) string {
	info, ok := p.AuthInfo.(credentials.TLSInfo)
	if !ok || credentials.CheckSecurityLevel(info, credentials.PrivacyAndIntegrity) != nil {
		return "nobody"
	}
	return info.State.VerifiedChains[0][0].Subject.CommonName
}

func TestMutualTLS(t *testing.T) {
	r := newReactor(t, reactor.Config{})
	// The certificate is for the name, and the client dials each of its addresses.
	clientTLS, serverTLS := testbed.MutualTLS(t, "fleet.test")
	who := service{unary: func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		p, _ := peer.FromContext(ctx)
		return &pb.SimpleResponse{Username: commonName(p), OauthScope: fmt.Sprint(metadata.ValueFromIncomingContext(ctx, "token"))}, nil
	}}
	server := serve(t, r, anyPort, rdmagrpc.ServerConfig{Conn: conn.Config{TLS: serverTLS}}, who.register)
	var hosts atomic.Pointer[[]byte]
	hosts.Store(&[]byte{1})
	name := fmt.Sprint("fleet.test.:", server.Addr().Port())
	with := func(config *tls.Config) rdmagrpc.ClientConfig {
		return rdmagrpc.ClientConfig{Conn: conn.Config{TLS: config, Resolver: resolverOf(&hosts)}}
	}

	var p peer.Peer
	got, err := pb.NewTestServiceClient(connect(t, r, name, with(clientTLS))).UnaryCall(patient(t), &pb.SimpleRequest{},
		grpc.Peer(&p), grpc.PerRPCCredentials(token{key: "token", secure: true}))
	must(t, err)
	want := "[tls /grpc.testing.TestService/UnaryCall https://" + name + "/grpc.testing.TestService]"
	if got.GetUsername() != "client" || commonName(&p) != "server" || got.GetOauthScope() != want {
		t.Errorf("the handler saw %v, and the client %s", got, commonName(&p))
	}

	plain := serve(t, r, anyPort, rdmagrpc.ServerConfig{}, who.register)
	for why, c := range map[string]struct {
		addr   string
		config *tls.Config
	}{
		"no TLS at the client":  {name, nil},
		"no TLS at the server":  {plain.Addr().String(), clientTLS},
		"no client certificate": {name, &tls.Config{RootCAs: clientTLS.RootCAs}},
		"another host":          {server.Addr().String(), clientTLS},
	} {
		ctx := patient(t)
		_, err := rdmagrpc.Dial(ctx, r, c.addr, with(c.config))
		if !errors.Is(err, conn.ErrTLS) || ctx.Err() != nil {
			t.Errorf("%s: Dial gave %v", why, err)
		}
		expectStatus(t, unaryError(ctx, pb.NewTestServiceClient(connect(t, r, c.addr, with(c.config)))), codes.Unavailable, "TLS")
	}
}
