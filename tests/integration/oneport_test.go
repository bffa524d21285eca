//go:build linux

package integration

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// sharedPort is a server for old and new clients. With TLS, secure is a client's config.
type sharedPort struct {
	addr   string
	secure *tls.Config
	// clients are those of Go. Each makes one request.
	clients []func() error
}

// eachSharedPort runs a test with and without TLS, on the default provider and on the one under test.
func eachSharedPort(t *testing.T, serve func(*testing.T, *reactor.Reactor, *tls.Config, *tls.Config) sharedPort, use func(*testing.T, sharedPort)) {
	// Pairing would take the run on siw to Soft-RoCE.
	configs := map[string]reactor.Config{"any": {Provider: reactor.Any{NoPairing: testenv.OnSIW()}}}
	// siw has the TCP port itself.
	if !testenv.OnSIW() {
		configs["named"] = reactor.Config{Provider: testenv.Provider()}
	}
	for name, cfg := range configs {
		for _, encrypted := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/tls=%v", name, encrypted), func(t *testing.T) {
				var client, server *tls.Config
				if encrypted {
					client, server = bed.MutualTLS(t, testenv.Addr().String())
				}
				use(t, serve(t, bed.Reactor(t, cfg), client, server))
			})
		}
	}
}

// useAtOnce has all the clients make a few requests side by side.
func useAtOnce(t *testing.T, clients ...func() error) {
	var running sync.WaitGroup
	for i, request := range clients {
		running.Go(func() {
			for range bed.Scale(10, 2) {
				err := request()
				if err != nil {
					t.Errorf("client %d: %v", i, err)
					return
				}
			}
		})
	}
	running.Wait()
}

func healthChecker(t *testing.T, channel grpc.ClientConnInterface) func() error {
	return func() error {
		reply, err := grpc_health_v1.NewHealthClient(channel).Check(bed.Context(t), new(grpc_health_v1.HealthCheckRequest), grpc.WaitForReady(true))
		if err == nil && reply.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING {
			return fmt.Errorf("the status is %v", reply.GetStatus())
		}
		return err
	}
}

func stockChannel(t *testing.T, addr string, secure *tls.Config, options ...grpc.DialOption) *grpc.ClientConn {
	creds := insecure.NewCredentials()
	if secure != nil {
		creds = credentials.NewTLS(secure)
	}
	channel, err := grpc.NewClient("passthrough:///"+addr, append(options, grpc.WithTransportCredentials(creds), grpc.WithNoProxy())...)
	bed.Must(t, err)
	t.Cleanup(func() { _ = channel.Close() })
	return channel
}

func pageGetter(t *testing.T, transport *http.Transport, url, want string) func() error {
	t.Cleanup(transport.CloseIdleConnections)
	return func() error {
		response, err := (&http.Client{Transport: transport}).Get(url)
		if err != nil {
			return err
		}
		body, err := io.ReadAll(response.Body)
		if string(body) != want {
			err = fmt.Errorf("the page is %q, not %q", body, want)
		}
		return errors.Join(err, response.Body.Close())
	}
}

func schemeOf(secure *tls.Config) string {
	if secure == nil {
		return "http://"
	}
	return "https://"
}

// serveHTTPAndGRPC answers gRPC's health check, and has a page that names the kind of its client.
func serveHTTPAndGRPC(t *testing.T, r *reactor.Reactor, client, server *tls.Config) sharedPort {
	if server != nil {
		server.NextProtos = []string{"h2", "http/1.1"}
	}
	ln, err := stream.Listen(r, testenv.HostPort(0), stream.Config{PlainTCP: true, Conn: conn.Config{TLS: server}})
	bed.Must(t, err)
	services := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(services, health.NewServer())
	type kindKey struct{}
	routes := http.NewServeMux()
	routes.Handle("POST /", services)
	routes.HandleFunc("GET /", func(w http.ResponseWriter, request *http.Request) { fmt.Fprint(w, request.Context().Value(kindKey{})) })
	web := &http.Server{Handler: routes, Protocols: new(http.Protocols), ConnContext: func(ctx context.Context, c net.Conn) context.Context {
		ours, isOurs := c.(*stream.Conn)
		if isOurs {
			return context.WithValue(ctx, kindKey{}, ours.Info().Provider)
		}
		return context.WithValue(ctx, kindKey{}, "plain")
	}}
	web.Protocols.SetHTTP1(true)
	web.Protocols.SetHTTP2(true)
	web.Protocols.SetUnencryptedHTTP2(true)
	go web.Serve(ln) //nolint:errcheck // It ends with the server.
	t.Cleanup(func() { _ = web.Close() })

	addr, clientSide := ln.Addr().String(), bed.Reactor(t, reactor.Config{Provider: testenv.Provider()})
	if testenv.OnSIW() {
		clientSide = r
	}
	dialer := stream.Dialer{Reactor: clientSide, Config: stream.Config{Conn: conn.Config{TLS: client}}}
	provider := testenv.Provider().Name()
	if testenv.OnSIW() {
		provider = "iwarp"
	}
	dial := func(ctx context.Context, addr string) (net.Conn, error) { return dialer.DialContext(ctx, "tcp", addr) }
	return sharedPort{addr, client, []func() error{
		pageGetter(t, &http.Transport{TLSClientConfig: client.Clone()}, schemeOf(client)+addr, "plain"),
		pageGetter(t, &http.Transport{DialContext: dialer.DialContext}, "http://"+addr, provider),
		healthChecker(t, stockChannel(t, addr, client)),
		healthChecker(t, stockChannel(t, addr, nil, grpc.WithContextDialer(dial))),
	}}
}

func TestOldAndNewClientsShareAStreamListenersPort(t *testing.T) {
	eachSharedPort(t, serveHTTPAndGRPC, func(t *testing.T, port sharedPort) { useAtOnce(t, port.clients...) })
}

func serveBothKindsOfGRPC(t *testing.T, r *reactor.Reactor, client, server *tls.Config) sharedPort {
	services := rdmagrpc.NewServer(rdmagrpc.ServerConfig{PlainTCP: true, Conn: conn.Config{TLS: server}})
	grpc_health_v1.RegisterHealthServer(services, health.NewServer())
	bed.Must(t, services.Listen(r, testenv.HostPort(0)))
	addr := services.Addr().String()
	ours, err := rdmagrpc.Dial(bed.Context(t), r, addr, rdmagrpc.ClientConfig{Conn: conn.Config{TLS: client}})
	bed.Must(t, err)
	return sharedPort{addr, client, []func() error{healthChecker(t, ours), healthChecker(t, stockChannel(t, addr, client))}}
}

func TestOldAndNewClientsShareAGRPCServersPort(t *testing.T) {
	eachSharedPort(t, serveBothKindsOfGRPC, func(t *testing.T, port sharedPort) { useAtOnce(t, port.clients...) })
}
