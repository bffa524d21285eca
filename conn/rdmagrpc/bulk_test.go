//go:build linux

package rdmagrpc_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
)

func TestBulkDataBesideACall(t *testing.T) {
	const size = 1 << 20
	clientTLS, serverTLS := testbed.MutualTLS(t, "127.0.0.1")
	for name, ends := range map[string][2]conn.Config{"by RDMA": {}, "by messages": {{TLS: clientTLS}, {TLS: serverTLS}}} {
		t.Run(name, func(t *testing.T) {
			stage, pushing, stopped := testbed.Register(t, make([]byte, size), conn.LocalWrite), make(chan struct{}), make(chan error, 1)
			c := pair(t, rdmagrpc.ServerConfig{Conn: ends[1]}, rdmagrpc.ClientConfig{Conn: ends[0]},
				service{unary: func(ctx context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
					caller, ok := rdmagrpc.BulkFromContext(ctx)
					if !ok {
						return nil, status.Error(codes.FailedPrecondition, "no bulk")
					}
					part := stage.Slice(0, caller.SourceSize())
					err := errors.Join(caller.Pull(0, part), caller.Push(0, part))
					if request.GetFillUsername() {
						close(pushing)
						for err == nil {
							err = caller.Push(0, part)
						}
						stopped <- err
					}
					return &pb.SimpleResponse{}, err
				}})
			expectStatus(t, unaryError(patient(t), c), codes.FailedPrecondition, "no bulk")

			source, sink := testbed.Register(t, testbed.Payload(1, size), 0), testbed.Register(t, make([]byte, size+1), conn.LocalWrite)
			bulk := &rdmagrpc.Bulk{Source: source.All(), Buffer: sink.All()}
			must(t, unaryError(patient(t), c, bulk))
			if !bytes.Equal(sink.Bytes()[:bulk.Written()], source.Bytes()) {
				t.Fatalf("%d bytes came back, or the wrong ones", bulk.Written())
			}

			ctx, cancel := context.WithCancel(patient(t))
			go func() {
				<-pushing
				cancel()
			}()
			_, err := c.UnaryCall(ctx, &pb.SimpleRequest{FillUsername: true}, bulk)
			expectStatus(t, err, codes.Canceled, "")
			receive(t, bulk.Free())
			clear(sink.Bytes())
			expectStatus(t, receive(t, stopped), codes.Canceled, "")
			_, err = c.FullDuplexCall(patient(t), bulk)
			expectStatus(t, err, codes.Internal, "unary")
			expectStatus(t, unaryError(patient(t), c, *bulk), codes.Internal, "pointer")
			if bulk.Written() != 0 || slices.Max(sink.Bytes()) != 0 {
				t.Error("bytes moved after the memory was free")
			}
		})
	}
}

// A handler's panic would end the process if the client is a stock one.
func TestHandlerMayUseBulkDataThatNobodyOffered(t *testing.T) {
	stage := testbed.Register(t, make([]byte, 8), conn.LocalWrite)
	handler := func(ctx context.Context, _ any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
		caller, ok := rdmagrpc.BulkFromContext(ctx)
		if ok || caller.BufferSize() != 0 || caller.SourceSize() != 0 || status.Code(caller.Pull(0, stage.All())) != codes.FailedPrecondition {
			return nil, status.Error(codes.Internal, "there seems to be an offer")
		}
		return nil, caller.Push(0, stage.All())
	}
	server, r := listenForBoth(t, rdmagrpc.ServerConfig{UnaryInterceptors: []grpc.UnaryServerInterceptor{handler}})
	ours := connect(t, r, server.Addr().String(), rdmagrpc.ClientConfig{})
	for _, client := range []grpc.ClientConnInterface{ours, dialPlainly(t, server, insecure.NewCredentials())} {
		expectStatus(t, askHealth(t, client, ""), codes.FailedPrecondition, "no Bulk")
	}
}
