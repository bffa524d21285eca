//go:build linux

// These tests need no device, so they do not import internal/testenv. tests/integration runs the
// interop cases on every provider.
package rdmagrpc_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

const (
	patience = time.Minute
	anyPort  = "127.0.0.1:0"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func receive[T any](t testing.TB, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(patience):
		t.Fatalf("nothing came within %v", patience)
		panic("unreachable")
	}
}

// until waits for a condition that no event announces.
func until(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func newReactor(t testing.TB, cfg reactor.Config) *reactor.Reactor {
	t.Helper()
	cfg.Provider = iwarp.Provider{}
	r, err := reactor.New(cfg)
	must(t, err)
	t.Cleanup(func() {
		_ = r.Close()
		receive(t, r.Done())
	})
	return r
}

// service is gRPC's test service, made of the test's functions.
type service struct {
	pb.UnimplementedTestServiceServer
	unary  func(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error)
	duplex func(pb.TestService_FullDuplexCallServer) error
}

func (s service) UnaryCall(ctx context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	if s.unary == nil {
		return &pb.SimpleResponse{Payload: request.GetPayload()}, nil
	}
	return s.unary(ctx, request)
}

func (s service) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	return s.duplex(stream)
}

func (s service) register(r grpc.ServiceRegistrar) { pb.RegisterTestServiceServer(r, s) }

func serve(t testing.TB, r *reactor.Reactor, addr string, cfg rdmagrpc.ServerConfig, register func(grpc.ServiceRegistrar)) *rdmagrpc.Server {
	t.Helper()
	s := rdmagrpc.NewServer(cfg)
	register(s)
	must(t, s.Listen(r, addr))
	t.Cleanup(func() {
		s.Stop()
		receive(t, s.Done())
	})
	return s
}

// connect does not wait, since a first call must.
func connect(t testing.TB, r *reactor.Reactor, addrs string, cfg rdmagrpc.ClientConfig) *rdmagrpc.Client {
	t.Helper()
	c, err := rdmagrpc.NewClient(r, addrs, cfg)
	must(t, err)
	t.Cleanup(func() {
		_ = c.Close()
		receive(t, c.Done())
	})
	return c
}

// pair connects a new server and a client.
func pair(t testing.TB, server rdmagrpc.ServerConfig, client rdmagrpc.ClientConfig, s service) pb.TestServiceClient {
	t.Helper()
	r := newReactor(t, reactor.Config{})
	return pb.NewTestServiceClient(connect(t, r, serve(t, r, anyPort, server, s.register).Addr().String(), client))
}

func unaryError(ctx context.Context, c pb.TestServiceClient, options ...grpc.CallOption) error {
	_, err := c.UnaryCall(ctx, &pb.SimpleRequest{}, options...)
	return err
}

func expectStatus(t testing.TB, err error, code codes.Code, words string) {
	t.Helper()
	st, ok := status.FromError(err)
	if !ok || st.Code() != code || !strings.Contains(st.Message(), words) {
		t.Fatalf("got %.300v; want %v with %q", err, code, words)
	}
}
