//go:build linux

package rdmagrpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func TestHealthAndReflection(t *testing.T) {
	r, checks := newReactor(t, reactor.Config{}), health.NewServer()
	channel := connect(t, r, serve(t, r, anyPort, rdmagrpc.ServerConfig{}, func(s grpc.ServiceRegistrar) {
		healthpb.RegisterHealthServer(s, checks)
		reflection.Register(s.(*rdmagrpc.Server))
	}).Addr().String(), rdmagrpc.ClientConfig{})

	watch, err := healthpb.NewHealthClient(channel).Watch(patient(t), &healthpb.HealthCheckRequest{})
	must(t, err)
	for _, want := range []healthpb.HealthCheckResponse_ServingStatus{healthpb.HealthCheckResponse_SERVING, healthpb.HealthCheckResponse_NOT_SERVING} {
		got, err := watch.Recv()
		if got.GetStatus() != want {
			t.Fatalf("got %v, %v; want %v", got, err, want)
		}
		checks.Shutdown()
	}

	info, err := reflectionpb.NewServerReflectionClient(channel).ServerReflectionInfo(patient(t))
	must(t, err)
	for want, request := range map[string]*reflectionpb.ServerReflectionRequest{
		"grpc.health.v1.Health": {MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}},
		"HealthCheckRequest":    {MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: "grpc.health.v1.Health"}},
	} {
		must(t, info.Send(request))
		got, err := info.Recv()
		if err != nil || !strings.Contains(got.String(), want) {
			t.Errorf("want %s in %v, %v", want, got, err)
		}
	}
}

func TestInterceptorsRunInOrder(t *testing.T) {
	var (
		server rdmagrpc.ServerConfig
		client rdmagrpc.ClientConfig
		seen   = make(chan string, 16)
	)
	for _, n := range []string{"1", "2"} {
		client.UnaryInterceptors = append(client.UnaryInterceptors, func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, options ...grpc.CallOption) error {
			seen <- "client" + n + method + cc.Target()[:17]
			return next(ctx, method, request, reply, cc, options...)
		})
		client.StreamInterceptors = append(client.StreamInterceptors, func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			seen <- "client" + n + method + cc.Target()[:17]
			return next(ctx, desc, cc, method, options...)
		})
		server.UnaryInterceptors = append(server.UnaryInterceptors, func(ctx context.Context, request any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			seen <- "server" + n + info.FullMethod
			return next(ctx, request)
		})
		server.StreamInterceptors = append(server.StreamInterceptors, func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
			seen <- "server" + n + info.FullMethod
			return next(service, stream)
		})
	}
	c := pair(t, server, client, service{duplex: func(pb.TestService_FullDuplexCallServer) error { return nil }})
	must(t, unaryError(patient(t), c))
	_, err := c.FullDuplexCall(patient(t))
	must(t, err)
	for _, method := range []string{pb.TestService_UnaryCall_FullMethodName, pb.TestService_FullDuplexCall_FullMethodName} {
		for _, want := range []string{"client1" + method + "rdma:///127.0.0.1", "client2" + method + "rdma:///127.0.0.1", "server1" + method, "server2" + method} {
			got := receive(t, seen)
			if got != want {
				t.Errorf("got %s; want %s", got, want)
			}
		}
	}
}

// token is per-call credentials that tell what they were asked for.
type token struct {
	key    string
	secure bool
	err    error
}

func (c token) RequireTransportSecurity() bool { return c.secure }

func (c token) GetRequestMetadata(ctx context.Context, uri ...string) (map[string]string, error) {
	info, _ := credentials.RequestInfoFromContext(ctx)
	return map[string]string{c.key: fmt.Sprint(info.AuthInfo.AuthType(), " ", info.Method, " ", uri[0])}, c.err
}

func TestCredentialsAndPeers(t *testing.T) {
	contexts := make(chan context.Context, 1)
	c := pair(t, rdmagrpc.ServerConfig{}, rdmagrpc.ClientConfig{Credentials: []credentials.PerRPCCredentials{token{key: "Channel"}}},
		service{unary: func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
			contexts <- ctx
			return &pb.SimpleResponse{}, nil
		}})
	var server peer.Peer
	must(t, unaryError(patient(t), c, grpc.PerRPCCredentials(token{key: "call"}), grpc.CallAuthority("other"), grpc.Peer(&server)))
	ctx := receive(t, contexts)
	const want = "insecure /grpc.testing.TestService/UnaryCall https://other/grpc.testing.TestService"
	md, _ := metadata.FromIncomingContext(ctx)
	if !slices.Equal(slices.Concat(md["channel"], md["call"], md[":authority"]), []string{want, want, "other"}) {
		t.Errorf("the handler got %q", md)
	}
	client, _ := peer.FromContext(ctx)
	if client.Addr.(*net.TCPAddr).String() != server.LocalAddr.String() || client.LocalAddr.String() != server.Addr.String() {
		t.Errorf("the handler sees %v, and the client %v", client, &server)
	}
	receive(t, ctx.Done())

	for want, c2 := range map[codes.Code]token{
		codes.Unauthenticated: {secure: true}, codes.Internal: {err: status.Error(codes.NotFound, "")}, codes.Unavailable: {err: status.Error(codes.Unavailable, "")},
	} {
		expectStatus(t, unaryError(patient(t), c, grpc.PerRPCCredentials(c2)), want, "")
	}
}

func TestWhatCannotBeHonouredIsAnError(t *testing.T) {
	c := pair(t, rdmagrpc.ServerConfig{MaxRecvMsgSize: 1000}, rdmagrpc.ClientConfig{}, service{})
	type interceptorsOption struct{ grpc.EmptyCallOption }
	must(t, unaryError(patient(t), c, interceptorsOption{}, grpc.MaxRetryRPCBufferSize(1), grpc.ForceCodec(jsonCodec{})))
	expectStatus(t, unaryError(patient(t), c, experimental.AcceptCompressors(gzip.Name)), codes.Internal, "does not support")
	expectStatus(t, unaryError(patient(t), c, grpc.UseCompressor("none")), codes.Internal, `"none"`)
	expectStatus(t, unaryError(patient(t), c, grpc.CallContentSubtype("none")), codes.Internal, `"none"`)
	expectStatus(t, unaryError(metadata.AppendToOutgoingContext(patient(t), "k", strings.Repeat("v", 1<<16)), c), codes.ResourceExhausted, "metadata")
	_, err := c.UnaryCall(patient(t), &pb.SimpleRequest{Payload: &pb.Payload{Body: make([]byte, 100_000)}}, grpc.UseCompressor(gzip.Name))
	expectStatus(t, err, codes.ResourceExhausted, "1001 bytes or more")

	r := newReactor(t, reactor.Config{})
	for want, cfg := range map[string]rdmagrpc.ClientConfig{
		"does not support": {CallOptions: []grpc.CallOption{experimental.AcceptCompressors(gzip.Name)}},
		"is nil":           {UnaryInterceptors: []grpc.UnaryClientInterceptor{nil}},
		"Raw":              {Conn: conn.Config{Raw: &conn.RawConfig{}}},
	} {
		_, err := rdmagrpc.NewClient(r, "127.0.0.1:1", cfg)
		if !errors.Is(err, conn.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v; want %q", err, want)
		}
	}
	s := rdmagrpc.NewServer(rdmagrpc.ServerConfig{})
	service{}.register(s)
	s.RegisterService(&pb.TestService_ServiceDesc, "no service")
	listenErr := s.Listen(r, anyPort)
	if listenErr == nil || !strings.Contains(listenErr.Error(), "twice") || !strings.Contains(listenErr.Error(), "does not implement") {
		t.Errorf("Listen gave %v", listenErr)
	}
	s.GracefulStop()
	receive(t, s.Done())
}

func TestHandlerThatMisbehavesFailsOnlyItsCall(t *testing.T) {
	oversized := func(ctx context.Context) { _ = grpc.SetTrailer(ctx, metadata.Pairs("k", strings.Repeat("v", 1<<16))) }
	cases := []struct {
		handle func(context.Context) error
		code   codes.Code
		words  string
	}{
		{func(context.Context) error { panic("secret") }, codes.Internal, "panicked"},
		{func(context.Context) error {
			runtime.Goexit()
			return nil
		}, codes.Internal, "panicked"},
		{func(ctx context.Context) error {
			oversized(ctx)
			return nil
		}, codes.ResourceExhausted, "metadata"},
		{func(ctx context.Context) error {
			oversized(ctx)
			return status.Error(codes.NotFound, "")
		}, codes.NotFound, "were lost"},
		{func(context.Context) error { return nil }, codes.OK, ""},
	}
	c := pair(t, rdmagrpc.ServerConfig{}, rdmagrpc.ClientConfig{}, service{unary: func(ctx context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		return &pb.SimpleResponse{}, cases[request.GetResponseSize()].handle(ctx)
	}})
	for i, want := range cases {
		_, err := c.UnaryCall(patient(t), &pb.SimpleRequest{ResponseSize: int32(i)})
		expectStatus(t, err, want.code, want.words)
	}
}

func TestBlockedHandlersStarveNoCall(t *testing.T) {
	const blocked = 1500
	var started sync.WaitGroup
	started.Add(2 * blocked)
	c := pair(t, rdmagrpc.ServerConfig{}, rdmagrpc.ClientConfig{}, service{
		duplex: func(stream pb.TestService_FullDuplexCallServer) error {
			started.Done()
			_, err := stream.Recv()
			return err
		},
		unary: func(ctx context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
			if request.GetFillUsername() {
				started.Done()
				<-ctx.Done()
			}
			return &pb.SimpleResponse{}, nil
		},
	})
	ctx, cancel := context.WithCancel(patient(t))
	finished := make(chan error, 2*blocked)
	report := grpc.OnFinish(func(err error) { finished <- err })
	for range blocked {
		_, err := c.FullDuplexCall(ctx, report)
		must(t, err)
		go func() { _, _ = c.UnaryCall(ctx, &pb.SimpleRequest{FillUsername: true}, report) }()
	}
	started.Wait()
	must(t, unaryError(ctx, c))
	cancel()
	for range 2 * blocked {
		expectStatus(t, receive(t, finished), codes.Canceled, "")
	}
}

func TestDeadlineEndsBothSides(t *testing.T) {
	ended := make(chan error, 2)
	c := pair(t, rdmagrpc.ServerConfig{}, rdmagrpc.ClientConfig{}, service{duplex: func(stream pb.TestService_FullDuplexCallServer) error {
		_, err := stream.Recv()
		ended <- err
		<-stream.Context().Done()
		ended <- status.FromContextError(stream.Context().Err()).Err()
		return err
	}})
	must(t, unaryError(patient(t), c))
	for limit := 20 * time.Millisecond; ; limit *= 2 {
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		stream, err := c.FullDuplexCall(ctx)
		if err == nil {
			_, err = stream.Recv()
			for _, err := range []error{err, receive(t, ended), receive(t, ended)} {
				expectStatus(t, err, codes.DeadlineExceeded, "")
			}
			return
		}
	}
}

func TestStopping(t *testing.T) {
	r := newReactor(t, reactor.Config{})
	server := serve(t, r, anyPort, rdmagrpc.ServerConfig{}, service{duplex: func(stream pb.TestService_FullDuplexCallServer) error {
		for {
			_, err := stream.Recv()
			if err != nil {
				return err
			}
			_ = stream.Send(&pb.StreamingOutputCallResponse{})
		}
	}}.register)
	channel, closing := connect(t, r, server.Addr().String(), rdmagrpc.ClientConfig{}), connect(t, r, server.Addr().String(), rdmagrpc.ClientConfig{})
	finished := make(chan error, 1)
	_, err := pb.NewTestServiceClient(closing).FullDuplexCall(patient(t), grpc.OnFinish(func(err error) { finished <- err }))
	must(t, errors.Join(err, closing.Close()))
	expectStatus(t, receive(t, finished), codes.Canceled, "")
	expectStatus(t, unaryError(patient(t), pb.NewTestServiceClient(closing)), codes.Canceled, "")

	client := pb.NewTestServiceClient(channel.ClientConn())
	stream, err := client.FullDuplexCall(patient(t))
	must(t, err)
	ctx, giveUp := context.WithCancel(patient(t))
	stopped := make(chan error, 1)
	go func() { stopped <- server.Shutdown(ctx) }()
	until(t, "the client has been told", func() bool { return len(channel.Ready()) == 0 })
	expectStatus(t, unaryError(patient(t), client), codes.Unavailable, "shutting down")
	must(t, stream.Send(&pb.StreamingOutputCallRequest{}))
	_, err = stream.Recv()
	must(t, err)

	giveUp()
	if !errors.Is(receive(t, stopped), context.Canceled) {
		t.Error("Shutdown did not wait for the stream")
	}
	_, err = stream.Recv()
	expectStatus(t, err, codes.Unavailable, "")
}

func TestMetricsNameOnlyKnownMethods(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	r := newReactor(t, reactor.Config{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})
	server := serve(t, r, anyPort, rdmagrpc.ServerConfig{}, service{duplex: func(pb.TestService_FullDuplexCallServer) error { return status.Error(codes.NotFound, "") }}.register)
	channel := connect(t, r, server.Addr().String(), rdmagrpc.ClientConfig{})
	client := pb.NewTestServiceClient(channel)
	must(t, unaryError(patient(t), client))
	stream, err := client.FullDuplexCall(patient(t))
	must(t, err)
	_, err = stream.Recv()
	expectStatus(t, err, codes.NotFound, "")
	for _, method := range []string{"/made.Up/One", "/grpc.testing.TestService/Two"} {
		expectStatus(t, channel.Invoke(patient(t), method, nil, nil, grpc.StaticMethod()), codes.Unimplemented, "unknown")
	}

	const unary, duplex = "rpc.method=grpc.testing.TestService/UnaryCall,rpc.response.status_code=OK", "rpc.method=grpc.testing.TestService/FullDuplexCall,rpc.response.status_code=NOT_FOUND"
	const unknown, system = "error.type=UNIMPLEMENTED,rpc.method=_OTHER,rpc.response.status_code=UNIMPLEMENTED", ",rpc.system.name=grpc"
	at := fmt.Sprint(system, ",server.address=127.0.0.1,server.port=", server.Addr().Port())
	want := map[string]uint64{
		"server " + unary + system: 1, "server " + duplex + system: 1, "server " + unknown + system: 2,
		"client " + unary + at: 1, "client error.type=NOT_FOUND," + duplex + at: 1, "client " + unknown + at: 2,
	}
	until(t, fmt.Sprint("the counts are ", want), func() bool {
		var all metricdata.ResourceMetrics
		must(t, reader.Collect(t.Context(), &all))
		got := map[string]uint64{}
		for _, m := range all.ScopeMetrics[0].Metrics {
			role, ok := strings.CutSuffix(strings.TrimPrefix(m.Name, "rpc."), ".call.duration")
			if ok {
				for _, p := range m.Data.(metricdata.Histogram[float64]).DataPoints {
					got[role+" "+p.Attributes.Encoded(attribute.DefaultEncoder())] = p.Count
				}
			}
		}
		return maps.Equal(got, want)
	})
}

func TestUnknownServiceHandlerTakesUnaryCalls(t *testing.T) {
	r := newReactor(t, reactor.Config{})
	channel := connect(t, r, serve(t, r, anyPort, rdmagrpc.ServerConfig{UnknownServiceHandler: func(_ any, stream grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(stream)
		return errors.Join(stream.RecvMsg(&pb.SimpleRequest{}), stream.SendMsg(&pb.SimpleResponse{Username: method}))
	}}, func(grpc.ServiceRegistrar) {}).Addr().String(), rdmagrpc.ClientConfig{})
	got, err := pb.NewTestServiceClient(channel).UnaryCall(patient(t), &pb.SimpleRequest{})
	if got.GetUsername() != pb.TestService_UnaryCall_FullMethodName {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestUnknownServiceHandlerGetsNoMalformedName(t *testing.T) {
	r := newReactor(t, reactor.Config{})
	cfg := rdmagrpc.ServerConfig{UnknownServiceHandler: func(any, grpc.ServerStream) error { return errors.New("reached") }}
	channel := connect(t, r, serve(t, r, anyPort, cfg, func(grpc.ServiceRegistrar) {}).Addr().String(), rdmagrpc.ClientConfig{})
	expectStatus(t, channel.Invoke(patient(t), "/noslash", nil, nil), codes.Unimplemented, "malformed")
}

func TestAnInterceptorChangesOnlyItsOwnCallsInfo(t *testing.T) {
	rename := func(_ any, _ grpc.ServerStream, info *grpc.StreamServerInfo, _ grpc.StreamHandler) error {
		name := info.FullMethod
		info.FullMethod = "changed"
		return status.Error(codes.Aborted, name)
	}
	c := pair(t, rdmagrpc.ServerConfig{StreamInterceptors: []grpc.StreamServerInterceptor{rename}}, rdmagrpc.ClientConfig{}, service{})
	for range 2 {
		stream, err := c.FullDuplexCall(patient(t))
		must(t, err)
		_, err = stream.Recv()
		expectStatus(t, err, codes.Aborted, "FullDuplexCall")
	}
}

func TestCallsBeyondTheLimitWait(t *testing.T) {
	const calls, limit = 50, 2
	var running atomic.Int32
	c := pair(t, rdmagrpc.ServerConfig{MaxCalls: limit}, rdmagrpc.ClientConfig{}, service{unary: func(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		defer running.Add(-1)
		if running.Add(1) > limit {
			return nil, errors.New("too many calls run")
		}
		runtime.Gosched()
		return &pb.SimpleResponse{}, nil
	}})
	results := make(chan error, calls)
	for range calls {
		go func() { results <- unaryError(patient(t), c) }()
	}
	for range calls {
		must(t, receive(t, results))
	}
}

func TestMessagesAreAsLargeAsTheReceiverAllows(t *testing.T) {
	const size = 70 << 20
	c := pair(t, rdmagrpc.ServerConfig{MaxRecvMsgSize: math.MaxInt32}, rdmagrpc.ClientConfig{}, service{})
	request := &pb.SimpleRequest{Payload: &pb.Payload{Body: bytes.Repeat([]byte("1234567"), size/7)}}
	got, err := c.UnaryCall(patient(t), request, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil || !bytes.Equal(got.GetPayload().GetBody(), request.GetPayload().GetBody()) {
		t.Errorf("got %d bytes, %v", len(got.GetPayload().GetBody()), err)
	}
}

// This is the manual's way to move a library that makes its own connection.
func TestInterceptorsMoveALibrarysOwnConnection(t *testing.T) {
	r := newReactor(t, reactor.Config{})
	client := connect(t, r, serve(t, r, anyPort, rdmagrpc.ServerConfig{}, service{}.register).Addr().String(), rdmagrpc.ClientConfig{})
	intercepted := false
	own, err := grpc.NewClient("passthrough:///unused", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errors.New("the library has dialled") }),
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, options ...grpc.CallOption) error {
			intercepted = true
			return next(ctx, method, request, reply, cc, options...)
		}),
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
			return client.Invoke(ctx, method, request, reply, options...)
		}))
	must(t, err)
	defer own.Close()
	must(t, unaryError(patient(t), pb.NewTestServiceClient(own)))
	if !intercepted {
		t.Error("the library's interceptor did not run")
	}
}
