// Package echo takes bytes to a server and back, over a stream or by gRPC.
package echo

import (
	"context"
	"io"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
)

// Func returns what came back for its bytes.
type Func func([]byte) ([]byte, error)

// Stream writes the bytes, and reads as many.
func Stream(c io.ReadWriter, b []byte) ([]byte, error) {
	_, err := c.Write(b)
	if err != nil {
		return nil, err
	}
	got := make([]byte, len(b))
	_, err = io.ReadFull(c, got)
	return got, err
}

type service struct {
	pb.UnimplementedTestServiceServer
}

func (service) UnaryCall(_ context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: r.GetPayload()}, nil
}

// RegisterGRPC adds the service that GRPC calls.
func RegisterGRPC(server grpc.ServiceRegistrar) { pb.RegisterTestServiceServer(server, service{}) }

// GRPC makes one unary call.
func GRPC(ctx context.Context, client grpc.ClientConnInterface, b []byte) ([]byte, error) {
	reply, err := pb.NewTestServiceClient(client).UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: b}})
	return reply.GetPayload().GetBody(), err
}
