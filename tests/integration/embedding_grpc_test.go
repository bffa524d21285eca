//go:build linux

package integration

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/interop"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
)

func serveGRPC(t testing.TB, ln net.Listener, dial dialFunc, serverCreds, clientCreds credentials.TransportCredentials) *grpc.ClientConn {
	t.Helper()
	server := grpc.NewServer(grpc.Creds(serverCreds))
	pb.RegisterTestServiceServer(server, interop.NewTestServer())
	go func() { _ = server.Serve(ln) }()
	t.Cleanup(server.Stop)
	cc, err := grpc.NewClient("passthrough:///"+ln.Addr().String(), grpc.WithContextDialer(dial), grpc.WithTransportCredentials(clientCreds))
	testbed.Must(t, err)
	t.Cleanup(func() { _ = cc.Close() })
	return cc
}

// An interop case that fails ends the process, with its reason on standard error.
func TestGRPCInterop(t *testing.T) {
	serverTLS, clientTLS := mutualTLS(t)
	for name, creds := range map[string][2]credentials.TransportCredentials{
		"plain": {insecure.NewCredentials(), insecure.NewCredentials()},
		"tls":   {credentials.NewTLS(serverTLS), credentials.NewTLS(clientTLS)},
	} {
		t.Run(name, func(t *testing.T) {
			ln, dial := network(t)
			client := pb.NewTestServiceClient(serveGRPC(t, ln, dial, creds[0], creds[1]))
			for _, c := range []struct {
				name string
				run  func(context.Context, pb.TestServiceClient, ...grpc.CallOption)
			}{
				{"empty_unary", interop.DoEmptyUnaryCall},
				{"large_unary", interop.DoLargeUnaryCall},
				{"cancel_after_begin", interop.DoCancelAfterBegin},
				{"cancel_after_first_response", interop.DoCancelAfterFirstResponse},
				{"timeout_on_sleeping_server", interop.DoTimeoutOnSleepingServer},
				{"client_streaming", interop.DoClientStreaming},
				{"server_streaming", interop.DoServerStreaming},
				{"ping_pong", interop.DoPingPong},
				{"empty_stream", interop.DoEmptyStream},
				{"custom_metadata", interop.DoCustomMetadata},
				{"status_code_and_message", interop.DoStatusCodeAndMessage},
				{"special_status_message", interop.DoSpecialStatusMessage},
			} {
				t.Run(c.name, func(t *testing.T) { c.run(testbed.Context(t), client) })
			}
		})
	}
}

// callAtOnce shares a number of 64-byte calls among 64 goroutines.
func callAtOnce(ctx context.Context, t testing.TB, client pb.TestServiceClient, calls int) {
	const size = 64
	var (
		wg    sync.WaitGroup
		begun atomic.Int64
	)
	for range 64 {
		wg.Go(func() {
			request := &pb.SimpleRequest{ResponseSize: size, Payload: &pb.Payload{Body: make([]byte, size)}}
			for begun.Add(1) <= int64(calls) {
				response, err := client.UnaryCall(ctx, request)
				if len(response.GetPayload().GetBody()) != size {
					t.Errorf("got %v, %v", response, err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func TestGRPCCallsAtOnce(t *testing.T) {
	ln, dial := network(t)
	cc := serveGRPC(t, ln, dial, insecure.NewCredentials(), insecure.NewCredentials())
	callAtOnce(testbed.Context(t), t, pb.NewTestServiceClient(cc), testbed.Scale(2000, 200))
}

func BenchmarkGRPC(b *testing.B) {
	run := func(b *testing.B, ln net.Listener, dial dialFunc) {
		cc := serveGRPC(b, ln, dial, insecure.NewCredentials(), insecure.NewCredentials())
		b.ReportAllocs()
		b.ResetTimer()
		callAtOnce(b.Context(), b, pb.NewTestServiceClient(cc), b.N)
		b.StopTimer()
	}
	b.Run("stream", func(b *testing.B) {
		ln, dial := network(b)
		run(b, ln, dial)
	})
	b.Run("tcp", func(b *testing.B) {
		ln, err := net.Listen("tcp", testenv.HostPort(0))
		testbed.Must(b, err)
		run(b, ln, func(ctx context.Context, addr string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", addr)
		})
	})
}
