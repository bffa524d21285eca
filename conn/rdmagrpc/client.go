package rdmagrpc

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver/manual"

	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Client calls one server or several, as an rpc.Balancer does. Give it to a generated
// NewXClient. Its methods may be called from any goroutine, but those that take a context
// wait, and so not in a callback.
type Client struct {
	cfg      ClientConfig
	balancer *rpc.Balancer
	cc       *grpc.ClientConn
	// authority names the service to handlers and per-call credentials.
	authority string
	target    target
	codec     codec
	telemetry telemetry
	invoker   grpc.UnaryInvoker
	streamer  grpc.Streamer
	// lifetime ends with the balancer.
	lifetime context.Context
	done     chan struct{}
}

var _ grpc.ClientConnInterface = (*Client)(nil)

// Dial is NewClient, and then waits until a server is ready. After that ctx no longer
// matters.
func Dial(ctx context.Context, r *reactor.Reactor, addrs string, cfg ClientConfig) (*Client, error) {
	c, err := NewClient(r, addrs, cfg)
	if err != nil {
		return nil, err
	}
	err = c.balancer.WaitReady(ctx)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("dial %s: %w", addrs, err), c.Close())
	}
	return c, nil
}

// NewClient starts to connect to addrs, which is HOST:PORT or a list of them with commas,
// alone or after dns:/// or passthrough:///. A name stands for all its addresses. It does
// not wait, and may be called anywhere.
func NewClient(r *reactor.Reactor, addrs string, cfg ClientConfig) (*Client, error) {
	c, err := newClient(r, addrs, cfg)
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", addrs, err)
	}
	c.balancer, err = rpc.NewBalancer(r, c.target.addrs, c.balancerConfig())
	if err != nil {
		return nil, errors.Join(err, c.cc.Close())
	}
	var end context.CancelFunc
	c.lifetime, end = context.WithCancel(context.Background())
	go func() {
		<-c.balancer.Done()
		end()
		_ = c.cc.Close()
		close(c.done)
	}()
	return c, nil
}

func newClient(r *reactor.Reactor, addrs string, cfg ClientConfig) (*Client, error) {
	t, err := parseTarget(addrs)
	err = errors.Join(err, cfg.check())
	if err != nil {
		return nil, err
	}
	if t.nameServer != "" {
		cfg.Conn.Resolver = t.resolver()
	}
	cfg.CallOptions = slices.Clone(cfg.CallOptions)
	authority := cfg.resolveAuthority(t.authority)
	c := &Client{cfg: cfg, target: t, authority: authority, codec: defaultCodec(), done: make(chan struct{})}
	trial := c.newCall(context.Background(), "")
	err = trial.apply(cfg.CallOptions)
	switch {
	case err != nil:
		return nil, invalid("CallOptions: %v", err)
	case trial.bulk != nil:
		return nil, invalid("a Bulk is for one call, and not for CallOptions")
	case len(cfg.StatsHandlers) == 0:
		e := (*engine.Engine)(r)
		c.telemetry = newTelemetry(e, callmetrics.NewClient(e.Config().Meters, system, t.addrs))
	}
	c.invoker, c.streamer = chainUnaryClient(cfg.UnaryInterceptors, c.invoke), chainStreamClient(cfg.StreamInterceptors, c.newStream)
	c.cc, err = c.newClientConn(t.addrs)
	return c, err
}

func (c *Client) balancerConfig() rpc.BalancerConfig {
	cfg := rpc.BalancerConfig{Refresh: c.cfg.Refresh, Client: rpc.ClientConfig{
		MaxCalls: c.cfg.MaxCalls, Metadata: rpc.Metadata{keyAuthority: {c.authority}}, NoMetrics: true, NoTracing: true, Conn: c.cfg.Conn,
		// Only OnOpen lets the application reach a connection while it is open.
		Direct: c.cfg.Conn.OnOpen == nil,
	}}
	conns := &connStats{handlers: c.cfg.StatsHandlers, client: true}
	conns.watch(&cfg.Client.Conn)
	if c.cfg.HealthCheck {
		cfg.Health = c.followHealth
	}
	return cfg
}

// newClientConn returns a channel that has no addresses, and whose interceptors hand
// every call to c.
func (c *Client) newClientConn(addrs string) (*grpc.ClientConn, error) {
	const scheme = "rdma"
	return grpc.NewClient((&url.URL{Scheme: scheme, Path: "/" + addrs}).String(),
		grpc.WithResolvers(manual.NewBuilderWithScheme(scheme)), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
			return c.Invoke(ctx, method, request, reply, options...)
		}),
		grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			return c.NewStream(ctx, desc, method, options...)
		}))
}

// ClientConn returns what interceptors are given, which also serves code that needs that
// very type. Its calls go through c. Its state means nothing, and closing it does not
// close c.
func (c *Client) ClientConn() *grpc.ClientConn { return c.cc }

// Invoke makes a unary call. Generated code calls it.
func (c *Client) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	return c.invoker(ctx, method, request, reply, c.cc, c.withDefaults(options)...)
}

// NewStream starts a streaming call. Generated code calls it.
func (c *Client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.streamer(ctx, desc, c.cc, method, c.withDefaults(options)...)
}

func (c *Client) withDefaults(options []grpc.CallOption) []grpc.CallOption {
	if len(c.cfg.CallOptions) == 0 {
		return options
	}
	return slices.Concat(c.cfg.CallOptions, options)
}

// Update replaces the list of servers. One that is no longer on it finishes its calls.
func (c *Client) Update(addrs string) error {
	t, err := parseTarget(addrs)
	if err != nil {
		return err
	}
	if t.nameServer != "" && t.nameServer != c.target.nameServer {
		return invalid("Update cannot change the name server")
	}
	return c.balancer.Update(t.addrs)
}

// Ready returns the addresses of the servers that would be sent calls now.
func (c *Client) Ready() []string { return c.balancer.Ready() }

// Close cancels the unfinished calls and closes the connections. It does not wait.
func (c *Client) Close() error { return c.balancer.Close() }

// Done is closed when the client has ended and its connections are gone.
func (c *Client) Done() <-chan struct{} { return c.done }
