//go:build linux

package rdmagrpc_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"

	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// A client of package rpc can send what gRPC's own client would refuse to.
func TestMalformedMetadataNeverReachesAHandler(t *testing.T) {
	r, seen := newReactor(t, reactor.Config{}), make(chan metadata.MD, 1)
	server := serve(t, r, anyPort, rdmagrpc.ServerConfig{}, service{unary: func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		seen <- md
		return &pb.SimpleResponse{}, nil
	}}.register)
	c, err := rpc.Dial(patient(t), r, server.Addr().String(), rpc.ClientConfig{})
	must(t, err)
	defer c.Close()
	call := func(md rpc.Metadata) error {
		_, err := c.Do(patient(t), rpc.Call{Method: pb.TestService_UnaryCall_FullMethodName[1:], Metadata: md})
		return err
	}
	for _, md := range []rpc.Metadata{
		{"x-user": {"alice"}, "X-User": {"mallory"}}, {"a": {"one\r\nb: two"}}, {"": {""}}, {"a\x00": {""}},
		{":authority": {"one", "two"}}, {"host": {"one", "two"}}, {"connection": {"close"}},
	} {
		err := call(md)
		if !errors.Is(err, &rpc.RemoteError{Code: uint32(codes.Internal)}) || len(seen) > 0 {
			t.Fatalf("%q gave %v", md, err)
		}
	}
	must(t, call(rpc.Metadata{":authority": {"name"}, "host": {"other"}, ":path": {"/x"}, "grpc-status": {"0"}, "te": {""}, "a": {"1"}}))
	got := fmt.Sprintf("%q", receive(t, seen))
	if got != `map[":authority":["name"] "a":["1"] "content-type":["application/grpc"]]` {
		t.Errorf("the handler got %s", got)
	}
}
