package rdmagrpc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Server serves gRPC services. Register them, and then call Listen. Its methods may be
// called from any goroutine, but those that wait not in a callback or a handler.
type Server struct {
	cfg  ServerConfig
	done chan struct{}

	// These do not change once the server listens.
	services   map[string]grpc.ServiceInfo
	methods    map[string]*method
	unary      grpc.UnaryServerInterceptor
	codec      codec
	telemetry  telemetry
	conns      connStats
	registered []registration

	mu sync.Mutex
	// err collects the mistakes that Listen reports.
	err   error
	inner *rpc.Server
	// plain is nil without PlainTCP.
	plain   *plainServer
	stopped bool
}

var _ grpc.ServiceRegistrar = (*Server)(nil)

// method is unary, or else has a stream handler.
type method struct {
	grpc.StreamServerInfo
	// label is its name in metrics.
	label   string
	service any
	unary   grpc.MethodHandler
	stream  grpc.StreamHandler
	// refusal, if not nil, is the status of a method that nothing serves.
	refusal error
}

// NewServer returns a server that has no services and does not listen.
func NewServer(cfg ServerConfig) *Server {
	s := &Server{cfg: cfg, done: make(chan struct{}), services: make(map[string]grpc.ServiceInfo), methods: make(map[string]*method)}
	s.err = s.cfg.resolve()
	return s
}

// RegisterService is what a generated RegisterXServer calls. Listen reports a service
// that is registered twice or has the wrong type. After Listen it panics.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, service any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inner != nil {
		panic("rdmagrpc: service " + desc.ServiceName + " is registered after Listen")
	}
	_, twice := s.services[desc.ServiceName]
	if twice {
		s.err = errors.Join(s.err, invalid("service %s is registered twice", desc.ServiceName))
	}
	want := reflect.TypeOf(desc.HandlerType)
	if service != nil && want != nil && !reflect.TypeOf(service).Implements(want.Elem()) {
		s.err = errors.Join(s.err, invalid("a %T does not implement %v", service, want.Elem()))
	}
	info := grpc.ServiceInfo{Metadata: desc.Metadata}
	add := func(about grpc.MethodInfo) *method {
		m := &method{label: desc.ServiceName + "/" + about.Name, service: service}
		m.FullMethod, m.IsClientStream, m.IsServerStream = "/"+m.label, about.IsClientStream, about.IsServerStream
		s.methods[m.label], info.Methods = m, append(info.Methods, about)
		return m
	}
	for _, d := range desc.Methods {
		add(grpc.MethodInfo{Name: d.MethodName}).unary = d.Handler
	}
	for _, d := range desc.Streams {
		m := add(grpc.MethodInfo{Name: d.StreamName, IsClientStream: d.ClientStreams, IsServerStream: d.ServerStreams})
		m.stream = chainStreamServer(s.cfg.StreamInterceptors, m.StreamServerInfo, d.Handler)
	}
	s.services[desc.ServiceName] = info
	s.registered = append(s.registered, registration{desc, service})
}

// GetServiceInfo describes the registered services, as the reflection service needs.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := maps.Clone(s.services)
	for name, info := range all {
		info.Methods = slices.Clone(info.Methods)
		all[name] = info
	}
	return all
}

// Listen starts serving at addr, which is as for conn.Listen, and returns. It may succeed
// once. It waits for the loop, so it must not be called in a callback.
func (s *Server) Listen(r *reactor.Reactor, addr string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil:
		return fmt.Errorf("listen %s: %w", addr, s.err)
	case s.stopped:
		return fmt.Errorf("listen %s: %w", addr, grpc.ErrServerStopped)
	case s.inner != nil:
		return fmt.Errorf("listen %s: %w", addr, invalid("the server listens at %v already", s.inner.Addr()))
	}
	s.unary = chainUnaryServer(s.cfg.UnaryInterceptors)
	s.codec = adapt(s.cfg.Codec)
	if s.codec == nil {
		s.codec = defaultCodec()
	}
	if len(s.cfg.StatsHandlers) == 0 {
		e := (*engine.Engine)(r)
		s.telemetry = newTelemetry(e, callmetrics.NewServer(e.Config().Meters, system))
	}
	cfg := rpc.ServerConfig{
		Methods: make(map[string]rpc.Handler), Fallback: rpc.OnGoroutine(s.serveUnknown), ConnContext: s.connContext,
		MaxRequestSize: s.cfg.MaxRecvMsgSize, MaxCalls: s.cfg.MaxCalls, MaxHeld: s.cfg.MaxHeld, NoMetrics: true, Conn: s.cfg.Conn,
		// Only OnOpen lets the application reach a connection while it is open.
		Direct: s.cfg.Conn.OnOpen == nil,
	}
	s.conns.handlers = s.cfg.StatsHandlers
	s.conns.watch(&cfg.Conn)
	for name, m := range s.methods {
		cfg.Methods[name] = rpc.OnGoroutine(func(request rpc.Request) { s.serve(request, m) })
	}
	plain := newPlainServer(&s.cfg, s.registered, &cfg.Conn)
	inner, err := rpc.Listen(r, addr, cfg)
	if err != nil {
		plain.Evict()
		return err
	}
	s.inner, s.plain = inner, plain
	plain.start((*engine.Engine)(r), inner.Addr())
	go func() {
		<-inner.Done()
		plain.wait()
		close(s.done)
	}()
	return nil
}

// connection is what the calls of one connection share.
type connection struct {
	peer *peer.Peer
	// md is the metadata of the calls that send none. The first call completes it, and sets
	// err if the client's part is malformed.
	md       metadata.MD
	complete sync.Once
	err      error
}

type connectionKey struct{}

func (s *Server) connContext(c *conn.Conn) context.Context {
	shared := &connection{peer: peerOf(c)}
	shared.md = metadata.MD{keyAuthority: {shared.peer.LocalAddr.String()}, keyContentType: {contentType}}
	ctx := s.conns.begin(peer.NewContext(context.Background(), shared.peer), c)
	return context.WithValue(metadata.NewIncomingContext(ctx, shared.md), connectionKey{}, shared)
}

func connectionOf(ctx context.Context, request *rpc.Request) *connection {
	shared := ctx.Value(connectionKey{}).(*connection)
	shared.complete.Do(func() {
		authority := first(request.ConnMetadata(), keyAuthority)
		shared.err = checkReceived(request.ConnMetadata())
		if authority != "" && shared.err == nil {
			shared.md[keyAuthority] = []string{authority}
		}
	})
	return shared
}

func (s *Server) serveUnknown(request rpc.Request) {
	m, name := &method{label: callmetrics.Other}, request.Method()
	m.FullMethod, m.IsClientStream, m.IsServerStream = "/"+name, true, true
	slash := strings.LastIndexByte(name, '/')
	service := name[:max(0, slash)]
	_, known := s.services[service]
	switch {
	case slash < 0:
		m.refusal = status.Errorf(codes.Unimplemented, "malformed method name: %q", m.FullMethod)
	case s.cfg.UnknownServiceHandler != nil:
		m.stream = chainStreamServer(s.cfg.StreamInterceptors, m.StreamServerInfo, s.cfg.UnknownServiceHandler)
	case known:
		m.refusal = status.Errorf(codes.Unimplemented, "unknown method %s for service %s", name[slash+1:], service)
	default:
		m.refusal = status.Errorf(codes.Unimplemented, "unknown service %s", service)
	}
	s.serve(request, m)
}

// Addr returns the address listened on, with the port that was picked.
func (s *Server) Addr() netip.AddrPort {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inner == nil {
		return netip.AddrPort{}
	}
	return s.inner.Addr()
}

// Shutdown stops listening, tells the clients to start no more calls, and waits until
// the others have finished. If ctx ends first, it calls Stop and returns ctx's error.
func (s *Server) Shutdown(ctx context.Context) error {
	inner := s.stop()
	if inner == nil {
		return nil
	}
	s.plain.Drain()
	err := inner.Shutdown(ctx)
	select {
	case <-s.done:
		return err
	case <-ctx.Done():
		s.plain.Evict()
		return ctx.Err()
	}
}

// GracefulStop is Shutdown without a limit.
func (s *Server) GracefulStop() { _ = s.Shutdown(context.Background()) }

// Stop stops listening and aborts every connection, which cancels its calls. It waits only
// until the port is free. Closing the reactor does the same.
func (s *Server) Stop() {
	inner := s.stop()
	if inner != nil {
		s.plain.Evict()
		_ = inner.Close()
	}
}

// Done is closed when the server has stopped and every handler has returned.
func (s *Server) Done() <-chan struct{} { return s.done }

func (s *Server) stop() *rpc.Server {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopped && s.inner == nil {
		close(s.done)
	}
	s.stopped = true
	return s.inner
}
