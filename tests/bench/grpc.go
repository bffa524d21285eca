//go:build linux

package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn/stream"
)

type grpcEcho struct {
	pb.UnimplementedBenchmarkServiceServer
}

func (grpcEcho) UnaryCall(_ context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: request.GetPayload()}, nil
}

func serveGRPCOn(ln net.Listener, err error) (string, error) {
	if err != nil {
		return "", err
	}
	server := grpc.NewServer()
	pb.RegisterBenchmarkServiceServer(server, grpcEcho{})
	go func() { _ = server.Serve(ln) }()
	return ln.Addr().String(), nil
}

func (j job) driveGRPCWith(options ...grpc.DialOption) (outcome, error) {
	channel, err := grpc.NewClient("passthrough:///"+j.Addr, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return outcome{}, err
	}
	client, request := pb.NewBenchmarkServiceClient(channel), &pb.SimpleRequest{Payload: &pb.Payload{Body: make([]byte, j.Size)}}
	return newMeter().repeat(j.Width, func() error {
		_, err := client.UnaryCall(context.Background(), request)
		return err
	}).measure(j.Length)
}

func serveGRPCOverTCP(j job) (string, error)  { return serveGRPCOn(net.Listen("tcp", j.listenAddr())) }
func driveGRPCOverTCP(j job) (outcome, error) { return j.driveGRPCWith(grpc.WithNoProxy()) }

func serveGRPC(j job) (string, error) {
	r, err := j.reactor()
	if err != nil {
		return "", err
	}
	return serveGRPCOn(stream.Listen(r, j.listenAddr(), stream.Config{}))
}

func driveGRPC(j job) (outcome, error) {
	r, err := j.reactor()
	if err != nil {
		return outcome{}, err
	}
	return j.driveGRPCWith(grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		return stream.Dial(ctx, r, addr, stream.Config{})
	}))
}
