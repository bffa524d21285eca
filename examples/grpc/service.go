package main

import (
	"context"
	"errors"
	"io"

	pb "google.golang.org/grpc/interop/grpc_testing"
)

// echoService is ordinary gRPC code. It borrows grpc-go's test service, so that
// the example needs no protoc.
type echoService struct {
	pb.UnimplementedTestServiceServer
}

func (echoService) UnaryCall(_ context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: request.GetPayload()}, nil
}

func (echoService) FullDuplexCall(call pb.TestService_FullDuplexCallServer) error {
	for {
		request, err := call.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = call.Send(&pb.StreamingOutputCallResponse{Payload: request.GetPayload()})
		}
		if err != nil {
			return err
		}
	}
}
