package main

import (
	"context"
	"errors"
	"io"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
)

// mirror returns each payload, and the caller's metadata as both header and trailer.
type mirror struct {
	pb.UnimplementedTestServiceServer
}

func (mirror) UnaryCall(ctx context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	marks := metadata.MD{"mark-bin": metadata.ValueFromIncomingContext(ctx, "mark-bin")}
	return &pb.SimpleResponse{Payload: request.GetPayload()}, errors.Join(grpc.SetHeader(ctx, marks), grpc.SetTrailer(ctx, marks))
}

func (mirror) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return status.Error(codes.OutOfRange, "no more")
		}
		must(err)
		must(stream.Send(&pb.StreamingOutputCallResponse{Payload: request.GetPayload()}))
	}
}

// generatedCalls covers metadata, a stream both ways and a status.
func generatedCalls(e *end) {
	if e.isServer() {
		server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{})
		pb.RegisterTestServiceServer(server, mirror{})
		must(server.Listen(e.reactor, listenAddr))
		announce(server.Addr())
		awaitClient()
		return
	}
	channel, err := rdmagrpc.Dial(e.ctx, e.reactor, e.serverAddr, rdmagrpc.ClientConfig{})
	must(err)
	client, mark := pb.NewTestServiceClient(channel), payload(1, 40)

	var header, trailer metadata.MD
	ctx := metadata.AppendToOutgoingContext(e.ctx, "mark-bin", string(mark))
	reply, err := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: mark}}, grpc.Header(&header), grpc.Trailer(&trailer))
	must(err)
	expectBytes(reply.GetPayload().GetBody(), mark)
	expectBytes([]byte(strings.Join(header.Get("mark-bin"), "")), mark)
	expectBytes([]byte(strings.Join(trailer.Get("mark-bin"), "")), mark)

	stream, err := client.FullDuplexCall(e.ctx)
	must(err)
	for i, size := range []int{0, 100, 5000, 1 << 20, 3 << 20, 1} {
		must(stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: payload(i, size)}}))
		response, err := stream.Recv()
		must(err)
		expectBytes(response.GetPayload().GetBody(), payload(i, size))
	}
	must(stream.CloseSend())
	_, err = stream.Recv()
	expectError(err, status.Error(codes.OutOfRange, "no more"))
}
