//go:build linux

package rdmagrpc_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func listenForBoth(t *testing.T, cfg rdmagrpc.ServerConfig) (*rdmagrpc.Server, *reactor.Reactor) {
	t.Helper()
	cfg.PlainTCP = true
	server, r := rdmagrpc.NewServer(cfg), testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	testbed.Must(t, server.Listen(r, "127.0.0.1:0"))
	return server, r
}

func dialPlainly(t *testing.T, server *rdmagrpc.Server, creds credentials.TransportCredentials) *grpc.ClientConn {
	t.Helper()
	client, err := grpc.NewClient(server.Addr().String(), grpc.WithTransportCredentials(creds))
	testbed.Must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func askHealth(t *testing.T, client grpc.ClientConnInterface, service string) error {
	_, err := grpc_health_v1.NewHealthClient(client).Check(testbed.Context(t), &grpc_health_v1.HealthCheckRequest{Service: service})
	return err
}

// callCounter is a stats handler.
type callCounter struct{ atomic.Int32 }

func (c *callCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	c.Add(1)
	return ctx
}

func (*callCounter) HandleRPC(context.Context, stats.RPCStats) {}

func (*callCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

func (*callCounter) HandleConn(context.Context, stats.ConnStats) {}

func TestStockClientsGetTheSameSettings(t *testing.T) {
	clientTLS, serverTLS := testbed.MutualTLS(t, "127.0.0.1")
	var counted callCounter
	server, _ := listenForBoth(t, rdmagrpc.ServerConfig{
		Conn: conn.Config{TLS: serverTLS}, MaxRecvMsgSize: 100, StatsHandlers: []stats.Handler{&counted},
		UnaryInterceptors: []grpc.UnaryServerInterceptor{func(ctx context.Context, _ any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
			caller, _ := peer.FromContext(ctx)
			info, _ := caller.AuthInfo.(credentials.TLSInfo)
			return nil, status.Errorf(codes.PermissionDenied, "%d verified chain", len(info.State.VerifiedChains))
		}},
		StreamInterceptors: []grpc.StreamServerInterceptor{func(any, grpc.ServerStream, *grpc.StreamServerInfo, grpc.StreamHandler) error {
			return status.Error(codes.Aborted, "intercepted")
		}},
		UnknownServiceHandler: func(any, grpc.ServerStream) error { return nil },
	})
	client, anonymous := dialPlainly(t, server, credentials.NewTLS(clientTLS)), clientTLS.Clone()
	anonymous.Certificates = nil
	empty := new(grpc_health_v1.HealthCheckRequest)
	for name, c := range map[string]struct {
		err  error
		want string
	}{
		"a call":          {askHealth(t, client, ""), "PermissionDenied desc = 1 verified chain"},
		"a large message": {askHealth(t, client, strings.Repeat("x", 200)), "ResourceExhausted"},
		"another service": {client.Invoke(testbed.Context(t), "/other/Method", empty, empty), "intercepted"},
		"no TLS":          {askHealth(t, dialPlainly(t, server, insecure.NewCredentials()), ""), "Unavailable"},
		"no certificate":  {askHealth(t, dialPlainly(t, server, credentials.NewTLS(anonymous)), ""), "Unavailable"},
	} {
		if c.err == nil || !strings.Contains(c.err.Error(), c.want) {
			t.Errorf("%s: got %v, want %s", name, c.err, c.want)
		}
	}
	if counted.Load() != 3 {
		t.Errorf("the stats handler saw %d calls", counted.Load())
	}
}

func TestBothKindsOfClientStopTogether(t *testing.T) {
	for name, c := range map[string]struct {
		stop     func(context.Context, *rdmagrpc.Server, *reactor.Reactor) error
		graceful bool
	}{
		"Shutdown": {func(ctx context.Context, s *rdmagrpc.Server, _ *reactor.Reactor) error { return s.Shutdown(ctx) }, true},
		"Drain":    {func(ctx context.Context, _ *rdmagrpc.Server, r *reactor.Reactor) error { return r.Drain(ctx) }, true},
		"Close":    {stop: func(ctx context.Context, _ *rdmagrpc.Server, r *reactor.Reactor) error { return r.Shutdown(ctx) }},
		"Stop": {stop: func(_ context.Context, s *rdmagrpc.Server, _ *reactor.Reactor) error {
			s.Stop()
			return nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			// Each handler hands over the channel that lets it return.
			running := make(chan chan struct{})
			server, r := listenForBoth(t, rdmagrpc.ServerConfig{UnaryInterceptors: []grpc.UnaryServerInterceptor{
				func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
					proceed := make(chan struct{})
					running <- proceed
					select {
					case <-proceed:
						return handler(ctx, request)
					case <-ctx.Done():
						return nil, ctx.Err()
					}
				},
			}})
			ours, err := rdmagrpc.Dial(testbed.Context(t), testbed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}}), server.Addr().String(), rdmagrpc.ClientConfig{})
			testbed.Must(t, err)
			results, stopped := make(chan error, 2), make(chan error, 1)
			var handlers []chan struct{}
			for _, client := range []grpc.ClientConnInterface{ours, dialPlainly(t, server, insecure.NewCredentials())} {
				go func() { results <- askHealth(t, client, "") }()
				handlers = append(handlers, testbed.Receive(t, running))
			}
			go func() { stopped <- c.stop(testbed.Context(t), server, r) }()
			testbed.Until(t, "the port is closed", func() bool {
				probe, err := net.Dial("tcp", server.Addr().String())
				return err != nil || probe.Close() != nil
			})
			for _, proceed := range handlers {
				if c.graceful && len(stopped) == 0 {
					close(proceed)
				}
				err := testbed.Receive(t, results)
				if (err == nil) != c.graceful {
					t.Errorf("a call ended with %v", err)
				}
			}
			testbed.Must(t, testbed.Receive(t, stopped))
			testbed.Receive(t, server.Done())
		})
	}
}

func TestSettingsThatStockClientsWouldGetRoundAreRefused(t *testing.T) {
	r := testbed.Reactor(t, reactor.Config{})
	for want, cfg := range map[string]rdmagrpc.ServerConfig{
		"Conn.OnRequest": {PlainTCP: true, Conn: conn.Config{OnRequest: func(*conn.Request) {}}},
		"MaxHeld":        {PlainTCP: true, MaxHeld: 1 << 30},
		"needs PlainTCP": {PlainOptions: []grpc.ServerOption{grpc.NumStreamWorkers(1)}},
		"Conn.Plain":     {Conn: conn.Config{Plain: new(conn.PlainConfig)}},
	} {
		err := rdmagrpc.NewServer(cfg).Listen(r, "127.0.0.1:0")
		if !errors.Is(err, conn.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a refusal with %q", err, want)
		}
	}
}
