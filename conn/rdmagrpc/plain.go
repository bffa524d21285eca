package rdmagrpc

import (
	"cmp"
	"container/list"
	"crypto/tls"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/engine"
)

// defaultHandshakeTimeout is that of package conn.
const defaultHandshakeTimeout = 10 * time.Second

// registration is the arguments of one RegisterService.
type registration struct {
	desc    *grpc.ServiceDesc
	service any
}

// plainServer serves the clients that know only TCP, through grpc-go. It is a member of its
// reactor, whose drain or close stops it. The methods of a nil one do nothing.
type plainServer struct {
	stock    *grpc.Server
	listener plainListener
	// done is closed when it has stopped and every handler has returned.
	done   chan struct{}
	finish func()
	// evicted is closed when its calls have been cancelled.
	evicted     chan struct{}
	noteEvicted func()
}

func (c *ServerConfig) checkPlain() error {
	switch {
	case c.Conn.Plain != nil:
		return invalid("Conn.Plain belongs to the server; set PlainTCP")
	case !c.PlainTCP && len(c.PlainOptions) > 0:
		return invalid("PlainOptions needs PlainTCP")
	case slices.Contains(c.PlainOptions, nil):
		return invalid("one of PlainOptions is nil")
	case c.PlainTCP && c.Conn.OnRequest != nil:
		return invalid("a client of PlainTCP would get round Conn.OnRequest; judge clients in an interceptor")
	case c.PlainTCP && c.MaxHeld != 0:
		return invalid("a client of PlainTCP would get round MaxHeld; limit MaxCalls and Conn.MaxConns instead")
	}
	return nil
}

// newPlainServer returns nil without PlainTCP. Otherwise it has the listener that under
// describes hand it its clients.
func newPlainServer(cfg *ServerConfig, services []registration, under *conn.Config) *plainServer {
	if !cfg.PlainTCP {
		return nil
	}
	s := &plainServer{stock: grpc.NewServer(stockOptions(cfg)...), done: make(chan struct{}), evicted: make(chan struct{})}
	s.noteEvicted = sync.OnceFunc(func() { close(s.evicted) })
	s.finish = sync.OnceFunc(func() { close(s.done) })
	s.listener.arrivals, s.listener.closed = make(chan net.Conn), make(chan struct{})
	for _, r := range services {
		s.stock.RegisterService(r.desc, r.service)
	}
	// The only OnRequest is that of package rpc, which checks its own greeting.
	under.Plain = &conn.PlainConfig{Serve: s.listener.offer, Admit: func(netip.AddrPort) bool { return true }}
	under.TLS = withHTTP2(under.TLS)
	return s
}

func stockOptions(cfg *ServerConfig) []grpc.ServerOption {
	options := []grpc.ServerOption{
		grpc.Creds(alreadySecured{insecure.NewCredentials()}),
		grpc.ChainUnaryInterceptor(cfg.UnaryInterceptors...),
		grpc.ChainStreamInterceptor(cfg.StreamInterceptors...),
		grpc.MaxRecvMsgSize(cfg.MaxRecvMsgSize),
		grpc.MaxSendMsgSize(cfg.MaxSendMsgSize),
		grpc.MaxConcurrentStreams(uint32(min(cfg.MaxCalls, math.MaxInt32))),
		grpc.ConnectionTimeout(cmp.Or(cfg.Conn.HandshakeTimeout, defaultHandshakeTimeout)),
		grpc.WaitForHandlers(true),
	}
	for _, handler := range cfg.StatsHandlers {
		options = append(options, grpc.StatsHandler(handler))
	}
	if cfg.UnknownServiceHandler != nil {
		options = append(options, grpc.UnknownServiceHandler(cfg.UnknownServiceHandler))
	}
	if cfg.Codec != nil {
		options = append(options, grpc.ForceServerCodecV2(cfg.Codec))
	}
	return append(options, cfg.PlainOptions...)
}

// withHTTP2 adds the protocol on which gRPC's clients insist.
func withHTTP2(cfg *tls.Config) *tls.Config {
	if cfg == nil {
		return nil
	}
	cfg = cfg.Clone()
	if !slices.Contains(cfg.NextProtos, "h2") {
		cfg.NextProtos = append(slices.Clip(cfg.NextProtos), "h2")
	}
	inner := cfg.GetConfigForClient
	if inner != nil {
		cfg.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			own, err := inner(hello)
			return withHTTP2(own), err
		}
	}
	return cfg
}

// start is called once the port has been taken.
func (s *plainServer) start(e *engine.Engine, addr netip.AddrPort) {
	if s == nil {
		return
	}
	s.listener.addr = net.TCPAddrFromAddrPort(addr)
	go s.stock.Serve(&s.listener) //nolint:errcheck // It fails only when the server has been stopped.
	var element *list.Element
	posted := e.Loop().Post(func() {
		element = e.JoinAt(engine.Servers, s)
		if element == nil {
			s.Evict()
		}
	})
	if !posted {
		s.Evict()
	}
	go func() {
		// Closing the reactor waits for no handler.
		select {
		case <-s.done:
		case <-s.evicted:
		}
		e.Loop().Post(func() {
			e.Leave(element)
		})
	}()
}

// Drain implements engine.Drainer. It lets the calls under way finish, and does not wait.
func (s *plainServer) Drain() {
	if s == nil {
		return
	}
	go func() {
		s.stock.GracefulStop()
		s.finish()
	}()
}

// Evict implements engine.Member. It cancels the calls, and does not wait.
func (s *plainServer) Evict() {
	if s == nil {
		return
	}
	s.noteEvicted()
	go func() {
		s.stock.Stop()
		s.finish()
	}()
}

// wait returns when the server has stopped and every handler has returned.
func (s *plainServer) wait() {
	if s != nil {
		<-s.done
	}
}

// plainListener is the net.Listener from which grpc-go takes its clients.
type plainListener struct {
	addr     net.Addr
	arrivals chan net.Conn
	closed   chan struct{}
	closing  sync.Once
}

func (l *plainListener) offer(c net.Conn) {
	select {
	case l.arrivals <- c:
	case <-l.closed:
		_ = c.Close()
	}
}

func (l *plainListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.arrivals:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *plainListener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return nil
}

func (l *plainListener) Addr() net.Addr { return l.addr }

// alreadySecured tells grpc-go of the TLS handshake that the listener has done, if any.
type alreadySecured struct {
	credentials.TransportCredentials
}

func (alreadySecured) ServerHandshake(c net.Conn) (net.Conn, credentials.AuthInfo, error) {
	secured, ok := c.(*tls.Conn)
	if !ok {
		return c, authInfo(nil), nil
	}
	state := secured.ConnectionState()
	return c, authInfo(&state), nil
}

func (a alreadySecured) Clone() credentials.TransportCredentials { return a }
