//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/protobuf/proto"
	"storj.io/drpc"
	"storj.io/drpc/drpcconn"
	"storj.io/drpc/drpcserver"
)

// protoEncoding is the encoding that drpc's generator writes for protobuf.
type protoEncoding struct{}

func (protoEncoding) Marshal(m drpc.Message) ([]byte, error) { return proto.Marshal(m.(proto.Message)) }

func (protoEncoding) MarshalAppend(b []byte, m drpc.Message) ([]byte, error) {
	return proto.MarshalOptions{}.MarshalAppend(b, m.(proto.Message))
}

func (protoEncoding) Unmarshal(b []byte, m drpc.Message) error {
	return proto.Unmarshal(b, m.(proto.Message))
}

// drpcHandler runs gRPC's generated handler of the one unary method.
type drpcHandler struct{}

func (drpcHandler) HandleRPC(stream drpc.Stream, name string) error {
	if name != pb.BenchmarkService_UnaryCall_FullMethodName {
		return fmt.Errorf("no method %q", name)
	}
	receive := func(m any) error { return stream.MsgRecv(m, protoEncoding{}) }
	response, err := pb.BenchmarkService_ServiceDesc.Methods[0].Handler(benchService{}, stream.Context(), receive, nil)
	if err != nil {
		return err
	}
	return stream.MsgSend(response, protoEncoding{})
}

func serveDRPC(j job) (string, error) {
	ln, err := net.Listen("tcp", j.listenAddr())
	if err != nil {
		return "", err
	}
	go func() { _ = drpcserver.New(drpcHandler{}).Serve(context.Background(), ln) }()
	return ln.Addr().String(), nil
}

// drpcChannel lets gRPC's generated client make unary calls on drpc.
type drpcChannel struct{ conn *drpcconn.Conn }

func (c drpcChannel) Invoke(ctx context.Context, method string, request, response any, _ ...grpc.CallOption) error {
	return c.conn.Invoke(ctx, method, protoEncoding{}, request, response)
}

func (drpcChannel) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, errors.ErrUnsupported
}

func driveDRPC(j job) (outcome, error) { return j.driveUnaryOn(j.dialDRPC) }

func (j job) dialDRPC() (grpc.ClientConnInterface, error) {
	c, err := net.Dial("tcp", j.Addr)
	if err != nil {
		return nil, err
	}
	return drpcChannel{drpcconn.New(c)}, nil
}
