package rpc

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/internal/callmetrics"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/mux"
	"github.com/rdmareactor/rdmareactor/conn/rpc/internal/wire"
	"github.com/rdmareactor/rdmareactor/internal/engine"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// Server answers calls. Its methods may be called from any goroutine, but
// Shutdown waits, and so not in a callback or a handler.
type Server struct {
	cfg      ServerConfig
	methods  map[string]*method
	listener *conn.Listener
	workers  workers
	metrics  *callmetrics.Recorder
	// conns maps a *conn.Conn to its *serverConn, which leaves Conn.Value to the
	// application.
	conns  sync.Map
	open   sync.WaitGroup
	budget *mux.Budget
	// running counts the handlers off the loop, and the callbacks that are yet to be called.
	running sync.WaitGroup
	// aborted ends with Close.
	aborted context.Context
	abort   context.CancelFunc
	done    chan struct{}
	host    host
	member  member

	// mu orders the start of a connection with that of the shutdown.
	mu       sync.Mutex
	draining bool
	// lost is the first failure of a connection during the shutdown.
	lost error
}

type method struct {
	name string
	Handler
	// unknown means that the handler is the fallback.
	unknown bool
}

// lookUp returns nil if nothing serves the name.
func (s *Server) lookUp(name []byte) *method {
	m := s.methods[string(name)]
	if m == nil && s.cfg.Fallback.serve != nil {
		return &method{name: string(name), Handler: s.cfg.Fallback, unknown: true}
	}
	return m
}

// Listen starts serving at addr, which is as for conn.Listen. It waits for the
// loop, so it must not be called in a callback.
func Listen(r *reactor.Reactor, addr string, cfg ServerConfig) (*Server, error) {
	err := cfg.resolve()
	if err != nil {
		return nil, fmt.Errorf("listen %s: %w", addr, err)
	}
	s := &Server{host: hostOf(r), cfg: cfg, methods: make(map[string]*method), done: make(chan struct{})}
	for name, handler := range cfg.Methods {
		s.methods[name] = &method{name: name, Handler: handler}
	}
	s.budget = mux.NewBudget(cfg.MaxHeld, true)
	s.workers.limit, s.workers.maxQueue, s.workers.running = cfg.Workers, cfg.MaxQueue, &s.running
	if !cfg.NoMetrics {
		s.metrics = callmetrics.NewServer(s.host.Config().Meters, system)
	}

	inner := cfg.Conn
	inner.PrivateData = []byte(wire.Greeting)
	inner.OnRequest, inner.OnOpen, inner.OnClose = s.requested, s.opened, s.closed
	inner.OnMessage = func(c *conn.Conn, m conn.Message) { s.serverConnOf(c).receive(m.Bytes()) }
	inner.OnWritable = func(c *conn.Conn) { s.serverConnOf(c).Wake() }
	inner.OnPeerClose = func(c *conn.Conn) { s.serverConnOf(c).close(conn.ErrClosed) }
	s.aborted, s.abort = context.WithCancel(context.Background())
	s.listener, err = conn.Listen(r, addr, inner)
	if err != nil {
		s.abort()
		return nil, err
	}
	s.host.Loop().Post(func() { s.member.join(s.host, engine.Servers, s.drain) })
	unwatch := context.AfterFunc(s.host.Lifetime(), func() { _ = s.Close() })
	context.AfterFunc(s.aborted, func() { unwatch() })
	return s, nil
}

// Addr returns the address listened on, with the port that was picked.
func (s *Server) Addr() netip.AddrPort { return s.listener.Addr() }

// Shutdown stops listening, tells the clients to send no more calls, and waits
// until those already on their way are answered and every handler has returned.
// If ctx ends first, it calls Close and returns ctx's error. It also fails if a
// connection does meanwhile, since answers may then have been lost.
func (s *Server) Shutdown(ctx context.Context) error {
	s.drain()
	select {
	case <-s.done:
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.lost
	case <-ctx.Done():
		_ = s.Close()
		return ctx.Err()
	}
}

// Close stops listening and aborts every connection, which cancels its calls. Except on
// the listener's own loop, the port is free when it returns. It waits for nothing else.
// Closing the listener's reactor does the same.
func (s *Server) Close() error {
	s.abort()
	s.drain()
	if !s.host.Loop().OnLoop() {
		<-s.listener.Done()
	}
	return nil
}

// Done is closed when the port is free, every connection has ended and every
// handler has returned.
func (s *Server) Done() <-chan struct{} { return s.done }

func (s *Server) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.draining {
		return
	}
	s.draining = true
	_ = s.listener.Close()
	go s.finish()
}

// finish visits the connections, however many, away from the loop and its locks.
func (s *Server) finish() {
	for _, each := range s.conns.Range {
		each.(*serverConn).goAway()
	}
	stop := context.AfterFunc(s.aborted, func() {
		for _, each := range s.conns.Range {
			each.(*serverConn).conn.Abort()
		}
	})
	s.open.Wait()
	stop()
	// What is left was in its handshake, and has not been told Ready.
	_ = s.listener.Shutdown(s.aborted)
	<-s.listener.Done()
	s.running.Wait()
	s.abort()
	close(s.done)
	s.host.Loop().Post(s.member.leave)
}

func (s *Server) requested(r *conn.Request) {
	// An answer fails only if the request has timed out.
	err := wire.CheckGreeting(r.PrivateData(), "client")
	switch {
	case err != nil:
		_ = r.Reject(err.Error())
	case s.cfg.Conn.OnRequest != nil:
		s.cfg.Conn.OnRequest(r)
	default:
		_ = r.Accept(nil)
	}
}

func (s *Server) opened(c *conn.Conn) {
	sc := newServerConn(s, c)
	s.mu.Lock()
	s.conns.Store(c, sc)
	sc.counted = !s.draining
	if sc.counted {
		s.open.Add(1)
		sc.sendReady()
	}
	s.mu.Unlock()
	if sc.counted {
		// With Spread, this reactor can be drained without the listener's.
		sc.member.join(sc.host, engine.Servers, sc.goAway)
	} else {
		sc.close(conn.ErrClosed)
	}
	if s.cfg.ConnContext != nil {
		sc.base = context.WithoutCancel(s.cfg.ConnContext(c))
	}
	if s.cfg.Conn.OnOpen != nil {
		s.cfg.Conn.OnOpen(c)
	}
}

func (s *Server) closed(c *conn.Conn, err error) {
	sc := s.serverConnOf(c)
	s.conns.Delete(c)
	if sc.violation != nil {
		err = &conn.ClosedError{Cause: sc.violation}
	}
	failed := err != nil && !sc.leftUnused(err)
	s.mu.Lock()
	if s.draining && sc.counted && s.lost == nil && failed {
		s.lost = fmt.Errorf("the connection of %s did not close cleanly: %w", sc.remote, err)
	}
	s.mu.Unlock()
	sc.close(cmp.Or(err, conn.ErrClosed))
	if sc.counted {
		// What the close has posted comes first. This is deferred because OnClose may call
		// runtime.Goexit.
		defer sc.host.Loop().Post(sc.member.leave)
		defer s.open.Done()
	}
	if s.cfg.Conn.OnClose != nil {
		s.cfg.Conn.OnClose(c, err)
	}
}

func (s *Server) serverConnOf(c *conn.Conn) *serverConn {
	value, _ := s.conns.Load(c)
	return value.(*serverConn)
}
