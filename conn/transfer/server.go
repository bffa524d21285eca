package transfer

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// maxIdleSessions is how many clients without a link a server remembers.
const maxIdleSessions = 4096

// Server publishes memory to clients, at one address or several.
type Server struct {
	cfg       ServerConfig
	telemetry telemetry
	listeners []*conn.Listener
	// closing ends with Close.
	closing context.Context
	close   context.CancelFunc
	done    chan struct{}

	mu        sync.Mutex
	published map[string]*Publication
	// serial numbers the publications, and unreleased counts those that are not done.
	serial     uint64
	unreleased sync.WaitGroup

	// The loop alone uses these.
	sessions      map[token]*session
	idle          *simplelru.LRU[token, *session]
	sessionSerial uint64
}

// Listen starts a server at each of addrs, which are HOST:PORT. One address without
// a host serves every device.
func Listen(r *reactor.Reactor, addrs []string, cfg ServerConfig) (*Server, error) {
	s := &Server{
		cfg: cfg, telemetry: telemetryOf(r), done: make(chan struct{}),
		published: map[string]*Publication{}, sessions: map[token]*session{},
	}
	connCfg, err := connConfig(cfg.Conn, addrs)
	if err == nil {
		s.idle, err = simplelru.NewLRU[token, *session](maxIdleSessions, nil)
	}
	if err != nil {
		return nil, fmt.Errorf("listen for transfers: %w", err)
	}
	var id token
	_, _ = rand.Read(id[:])
	connCfg.PrivateData, connCfg.OnRequest = append([]byte(tag), id[:]...), s.admit
	connCfg.OnOpen = func(c *conn.Conn) { c.SetValue(newAccepted(s, c)) }
	connCfg.OnMessage = func(c *conn.Conn, m conn.Message) { c.Value().(*accepted).receive(m.Bytes()) }
	connCfg.OnClose = func(c *conn.Conn, _ error) { c.Value().(*accepted).closed() }
	s.closing, s.close = context.WithCancel(context.Background())
	for _, addr := range addrs {
		ln, err := conn.Listen(r, addr, connCfg)
		if err != nil {
			s.close()
			s.run(r)
			return nil, err
		}
		s.listeners = append(s.listeners, ln)
	}
	go s.run(r)
	return s, nil
}

func (s *Server) admit(r *conn.Request) {
	switch {
	case !strings.HasPrefix(string(r.PrivateData()), tag):
		_ = r.Reject("this is a transfer server, of version 1")
	case s.cfg.Conn.OnRequest != nil:
		s.cfg.Conn.OnRequest(r)
	default:
		_ = r.Accept(nil)
	}
}

// run takes the server down when it, or its reactor, is closed.
func (s *Server) run(r *reactor.Reactor) {
	select {
	case <-s.closing.Done():
	case <-r.Done():
	}
	_ = s.Close()
	s.unreleased.Wait()
	ended := make(chan struct{}, len(s.listeners))
	for _, ln := range s.listeners {
		ln.ShutdownFunc(grace, func(error) { ended <- struct{}{} })
	}
	for _, ln := range s.listeners {
		<-ended
		<-ln.Done()
	}
	close(s.done)
}

// Addrs returns the addresses listened on, with the ports that were picked.
func (s *Server) Addrs() []netip.AddrPort {
	addrs := make([]netip.AddrPort, len(s.listeners))
	for i, ln := range s.listeners {
		addrs[i] = ln.Addr()
	}
	return addrs
}

// Close stops listening, withdraws every region and then closes the connections. It
// does not wait. Closing the reactor closes the server too.
func (s *Server) Close() error {
	s.mu.Lock()
	s.close()
	all := slices.Collect(maps.Values(s.published))
	s.mu.Unlock()
	for _, ln := range s.listeners {
		_ = ln.Close()
	}
	for _, p := range all {
		_ = p.Close()
	}
	return nil
}

// Done is closed when the server has closed, its ports are free, and no peer can
// touch any of its regions.
func (s *Server) Done() <-chan struct{} { return s.done }
