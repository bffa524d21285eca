//go:build linux

package integration

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/interop"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// cases are all of package interop's but those that need a cloud account, or the balancers
// of grpc-go's own channel. One that fails ends the process.
var cases = map[string]func(context.Context, pb.TestServiceClient, ...grpc.CallOption){
	"empty_unary":                 interop.DoEmptyUnaryCall,
	"large_unary":                 interop.DoLargeUnaryCall,
	"client_streaming":            interop.DoClientStreaming,
	"server_streaming":            interop.DoServerStreaming,
	"ping_pong":                   interop.DoPingPong,
	"empty_stream":                interop.DoEmptyStream,
	"timeout_on_sleeping_server":  interop.DoTimeoutOnSleepingServer,
	"cancel_after_begin":          interop.DoCancelAfterBegin,
	"cancel_after_first_response": interop.DoCancelAfterFirstResponse,
	"custom_metadata":             interop.DoCustomMetadata,
	"status_code_and_message":     interop.DoStatusCodeAndMessage,
	"special_status_message":      interop.DoSpecialStatusMessage,
}

func TestInterop(t *testing.T) {
	runInterop(t, rdmagrpc.ServerConfig{}, rdmagrpc.ClientConfig{})
}

func TestInteropWithMutualTLS(t *testing.T) {
	client, server := testbed.MutualTLS(t, testenv.Addr().String())
	runInterop(t, rdmagrpc.ServerConfig{Conn: conn.Config{TLS: server}}, rdmagrpc.ClientConfig{Conn: conn.Config{TLS: client}})
}

func runInterop(t *testing.T, serverConfig rdmagrpc.ServerConfig, clientConfig rdmagrpc.ClientConfig) {
	testenv.CheckLeaks(t)
	serverSide, clientSide := testbed.Reactor(t, reactor.Config{}), testbed.Reactor(t, reactor.Config{})
	server := rdmagrpc.NewServer(serverConfig)
	pb.RegisterTestServiceServer(server, interop.NewTestServer())
	testbed.Must(t, server.Listen(serverSide, testenv.HostPort(0)))
	channel, err := rdmagrpc.Dial(testbed.Context(t), clientSide, server.Addr().String(), clientConfig)
	testbed.Must(t, err)

	for name, run := range cases {
		t.Run(name, func(t *testing.T) {
			run(testbed.Context(t), pb.NewTestServiceClient(channel))
			run(testbed.Context(t), pb.NewTestServiceClient(channel), grpc.UseCompressor(gzip.Name))
		})
	}
	t.Run("unimplemented_method", func(t *testing.T) { interop.DoUnimplementedMethod(testbed.Context(t), channel.ClientConn()) })
	t.Run("unimplemented_service", func(t *testing.T) {
		interop.DoUnimplementedService(testbed.Context(t), pb.NewUnimplementedServiceClient(channel))
	})
	for name, connect := range map[string]func() (*grpc.ClientConn, func()){
		"rpc_soak": func() (*grpc.ClientConn, func()) { return channel.ClientConn(), func() {} },
		"channel_soak": func() (*grpc.ClientConn, func()) {
			another, err := rdmagrpc.NewClient(clientSide, server.Addr().String(), clientConfig)
			if err != nil {
				panic(err)
			}
			return another.ClientConn(), func() { _ = another.Close() }
		},
	} {
		t.Run(name, func(t *testing.T) {
			interop.DoSoakTest(testbed.Context(t), interop.SoakTestConfig{
				RequestSize: 1000, ResponseSize: 70_000, NumWorkers: 2, Iterations: 4, ChannelForTest: connect,
				PerIterationMaxAcceptableLatency: testenv.Patience, OverallTimeout: testenv.Patience, ServerAddr: server.Addr().String(),
			})
		})
	}

	testbed.Must(t, server.Shutdown(testbed.Context(t)))
	testbed.Must(t, channel.Close())
	testbed.Receive(t, channel.Done())
	testbed.Idle(t, serverSide, clientSide)
}
