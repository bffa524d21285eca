// Package echo takes bytes to a server and back, over each layer that is built on conn.
package echo

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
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

// Transfer writes the bytes from the first half of local, and reads them into the second.
func Transfer(ctx context.Context, remote *transfer.Remote, local *conn.Region, b []byte) ([]byte, error) {
	half, size := len(local.Bytes())/2, copy(local.Bytes(), b)
	written := remote.Write(ctx, transfer.Batch{Local: local, Ranges: []transfer.Range{{Length: size}}}).Wait()
	read := remote.Read(ctx, transfer.Batch{Local: local, Ranges: []transfer.Range{{Local: half, Length: size}}}).Wait()
	return local.Bytes()[half:][:size], errors.Join(written, read)
}
