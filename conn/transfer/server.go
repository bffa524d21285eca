package transfer

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"time"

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
	done      chan struct{}
	// unreleased counts the publications that are not done.
	unreleased sync.WaitGroup
	// running counts the connections that have not been retired, and the calls of OnGone.
	running sync.WaitGroup
	// loading has a token for each thread that waits for a file's pages.
	loading chan struct{}

	// mu guards the rest, and the state of every shard, session, publication and grant.
	mu sync.Mutex
	// home is the shard of the reactor that listens.
	home   *shard
	shards map[*reactor.Reactor]*shard
	// closed is set by Close, or at the end of a graceful shutdown.
	closed bool
	// failure is the first thing that went wrong in a graceful shutdown.
	failure error

	published map[string]*Publication
	// replaced holds, by their tickets, the old versions that are still in use.
	replaced map[uint64]*Publication
	// serial numbers versions, sessions and clients. It starts from the time, so that a
	// restarted server repeats no version.
	serial uint64
	grants int
	// sessions have a link, and idle ones have none. Of those, the absent ones are not
	// yet gone.
	sessions map[token]*session
	absent   map[*session]*time.Timer
	idle     *simplelru.LRU[token, *session]
}

// Listen starts a server at each of addrs, which are HOST:PORT. One address without
// a host serves every device.
func Listen(r *reactor.Reactor, addrs []string, cfg ServerConfig) (*Server, error) {
	connCfg, err := connConfig(cfg.Conn, addrs)
	switch {
	case inCallback():
		err = errInCallback
	case cfg.GoneTimeout < 0 || cfg.ReplaceTimeout < 0:
		err = invalid("GoneTimeout or ReplaceTimeout is negative")
	}
	if err != nil {
		return nil, fmt.Errorf("listen for transfers: %w", err)
	}
	s := newServer(r, cfg)
	var id token
	_, _ = rand.Read(id[:])
	connCfg.PrivateData, connCfg.OnRequest = append([]byte(tag), id[:]...), s.admit
	connCfg.MaxBacklog = serverBacklog
	connCfg.OnOpen = s.accept
	connCfg.OnMessage = func(c *conn.Conn, m conn.Message) { acceptedOf(c).receive(m) }
	connCfg.OnWritable = func(c *conn.Conn) { acceptedOf(c).flush() }
	// What we would still tell a client that has closed is no loss to a drain.
	connCfg.OnPeerClose = func(c *conn.Conn) { _ = c.Close() }
	connCfg.OnClose = func(c *conn.Conn, err error) { acceptedOf(c).closed(err) }
	s.addShards(r, connCfg.Spread)
	for _, addr := range addrs {
		err = s.listen(r, addr, connCfg)
		if err != nil {
			_ = s.Close()
			return nil, err
		}
	}
	return s, nil
}

func newServer(r *reactor.Reactor, cfg ServerConfig) *Server {
	cfg.GoneTimeout = cmp.Or(cfg.GoneTimeout, defaultGone)
	cfg.ReplaceTimeout = cmp.Or(cfg.ReplaceTimeout, defaultReplace)
	// It fails only for a size below 1.
	idle, _ := simplelru.NewLRU[token, *session](maxIdleSessions, nil)
	return &Server{
		cfg: cfg, telemetry: telemetryOf(r), done: make(chan struct{}), loading: make(chan struct{}, maxLoading),
		shards: map[*reactor.Reactor]*shard{}, serial: uint64(time.Now().UnixNano()),
		published: map[string]*Publication{}, replaced: map[uint64]*Publication{},
		sessions: map[token]*session{}, absent: map[*session]*time.Timer{}, idle: idle,
	}
}

func (s *Server) listen(r *reactor.Reactor, addr string, cfg conn.Config) error {
	ln, err := conn.Listen(r, addr, cfg)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.home.draining || s.closed {
		_ = ln.Close()
		return fmt.Errorf("listen for transfers: %w", reactor.ErrClosed)
	}
	s.listeners = append(s.listeners, ln)
	return nil
}

func (s *Server) admit(r *conn.Request) {
	switch {
	case !strings.HasPrefix(string(r.PrivateData()), tag):
		_ = r.Reject("this is a transfer server, of version 2")
	case s.cfg.Conn.OnRequest != nil:
		s.cfg.Conn.OnRequest(r)
	default:
		_ = r.Accept(nil)
	}
}

func (s *Server) nextSerial() uint64 {
	s.serial++
	return s.serial
}

// Addrs returns the addresses listened on, with the ports that were picked.
func (s *Server) Addrs() []netip.AddrPort {
	addrs := make([]netip.AddrPort, len(s.listeners))
	for i, ln := range s.listeners {
		addrs[i] = ln.Addr()
	}
	return addrs
}

// Shutdown stops listening, lets every client finish the batches that it has started,
// and then closes the server and waits for Done. Draining the server's reactor does the
// same. Nil means that every client finished and closed its links. If ctx ends first,
// Shutdown calls Close and returns ctx's error.
func (s *Server) Shutdown(ctx context.Context) error {
	if inCallback() {
		return errInCallback
	}
	s.mu.Lock()
	s.drain(s.home)
	s.mu.Unlock()
	select {
	case <-s.done:
	case <-ctx.Done():
		_ = s.Close()
		return ctx.Err()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

// Close stops listening, withdraws every region and then closes the connections, so
// that unfinished batches fail. It does not wait. Closing the reactor closes the server too.
func (s *Server) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed && s.connections() > 0 {
		s.noteFailure(fmt.Errorf("the transfer server was closed before its clients had finished: %w", conn.ErrClosed))
	}
	s.close()
	return nil
}

// Done is closed when the server has closed, its ports are free, and no peer can
// touch any of its regions.
func (s *Server) Done() <-chan struct{} { return s.done }
