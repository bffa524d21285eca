//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"

	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
)

// This file has the jobs that need what the release lacks, and -release builds without it.

func init() { kinds[besideCall] = ends{serveBesideCall, driveBesideCall} }

// memoryService moves bulk data between its caller's memory and its own, at the offset
// that a request has as its ResponseSize.
type memoryService struct {
	pb.UnimplementedBenchmarkServiceServer
	memory *conn.Region
}

func (s memoryService) UnaryCall(ctx context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	bulk, offered := rdmagrpc.BulkFromContext(ctx)
	offset := int(request.GetResponseSize())
	switch {
	case !offered:
		return nil, errors.New("the call offers no memory")
	case bulk.SourceSize() > 0:
		return &pb.SimpleResponse{}, bulk.Pull(0, s.memory.Slice(offset, bulk.SourceSize()))
	}
	return &pb.SimpleResponse{}, bulk.Push(0, s.memory.Slice(offset, bulk.BufferSize()))
}

func serveBesideCall(j job) (string, error) {
	memory, err := conn.Register(j.transferBuffer(), conn.LocalWrite)
	if err != nil {
		return "", err
	}
	return j.serveNative(memoryService{memory: memory})
}

func driveBesideCall(j job) (outcome, error) {
	memory, err := conn.Register(j.transferBuffer(), conn.LocalWrite)
	if err != nil {
		return outcome{}, err
	}
	channel, err := j.dialGRPC()
	if err != nil {
		return outcome{}, err
	}
	client := pb.NewBenchmarkServiceClient(channel)
	return j.timeBatches(func(ranges []transfer.Range) error {
		r := ranges[0]
		bulk := rdmagrpc.Bulk{Buffer: memory.Slice(r.Local, r.Length)}
		if j.Upload {
			bulk = rdmagrpc.Bulk{Source: bulk.Buffer}
		}
		_, err := client.UnaryCall(context.Background(), &pb.SimpleRequest{ResponseSize: int32(r.Remote)}, &bulk)
		if err == nil && bulk.Written() != bulk.Buffer.Len() {
			return fmt.Errorf("the handler wrote %d bytes", bulk.Written())
		}
		return err
	})
}
