package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"
)

const (
	callLimit = 20 * time.Second
	// Each streaming call has this many messages of this size each way.
	streamMessages, streamSize = 16, 64 << 10
)

var errEcho = errors.New("the echo differs from what was sent")

type callFunc func(context.Context, pb.TestServiceClient, grpc.CallOption) error

// tally makes n calls, and counts them by the server that answered.
func tally(ctx context.Context, client pb.TestServiceClient, n int, call callFunc) (map[string]int, error) {
	counts := map[string]int{}
	for range n {
		var server peer.Peer
		limited, cancel := context.WithTimeout(ctx, callLimit)
		err := call(limited, client, grpc.Peer(&server))
		cancel()
		if err != nil {
			// A status carries the server's own words.
			return nil, fmt.Errorf("a call failed: %q", err.Error())
		}
		counts[server.Addr.String()]++
	}
	return counts, nil
}

func unary(ctx context.Context, client pb.TestServiceClient, option grpc.CallOption) error {
	body := []byte("hello")
	response, err := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: body}}, option)
	if err == nil && !bytes.Equal(response.GetPayload().GetBody(), body) {
		return errEcho
	}
	return err
}

func streaming(ctx context.Context, client pb.TestServiceClient, option grpc.CallOption) error {
	call, err := client.FullDuplexCall(ctx, option)
	if err != nil {
		return err
	}
	body := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, streamSize) }
	go func() {
		// Recv reports whatever makes these fail.
		for i := range streamMessages {
			_ = call.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: body(i)}})
		}
		_ = call.CloseSend()
	}()
	for i := 0; ; i++ {
		response, err := call.Recv()
		switch {
		case errors.Is(err, io.EOF) && i == streamMessages:
			return nil
		case err != nil:
			return err
		case !bytes.Equal(response.GetPayload().GetBody(), body(i)):
			return errEcho
		}
	}
}
