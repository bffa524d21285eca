//go:build linux

package simulated

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/fsm"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/pool"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

const (
	outage = 30 * time.Second
	// The server has both addresses.
	bothAddrs = "192.0.2.1:1,192.0.2.2:1"
)

func ip(n int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(n)}) }

// host is a machine. With reactor.Any it has a second node, for the fallback.
type host struct {
	rdma, fallback *verbstest.Node
	faulty         *verbstest.Faulty
}

// site is a client and a server on a simulated network.
type site struct {
	*verbstest.Fabric
	t              *testing.T
	client, server host
	tracers        trace.TracerProvider
	maxReassembly  int
	log            bytes.Buffer
	reactors       []*reactor.Reactor
	listener       *conn.Listener
	// dialler and acceptor are the ends of the connection.
	dialler, acceptor *end
}

func newSite(t *testing.T, seed uint64, transport verbs.Transport, withFallback bool) *site {
	s := &site{Fabric: verbstest.NewFabric(seed), t: t}
	newHost := func(addrs ...netip.Addr) (h host) {
		h.rdma = s.AddNode(transport, addrs...)
		if withFallback {
			h.fallback = s.AddNode(verbs.IWARP, addrs...)
		}
		h.faulty = verbstest.NewFaulty(h.rdma.Provider(), seed)
		return h
	}
	s.server, s.client = newHost(ip(1), ip(2)), newHost(ip(3))
	t.Cleanup(func() {
		for _, r := range s.reactors {
			_ = r.Close()
		}
		if !s.RunUntil(time.Minute, func() bool { return s.Live() == verbstest.Resources{} }) || s.Err() != nil {
			t.Errorf("the fabric is left with %+v and %v", s.Live(), s.Err())
		}
		if t.Failed() {
			t.Logf("the log:\n%s", &s.log)
		}
	})
	return s
}

// stranger adds a third machine.
func (s *site) stranger() host {
	return host{faulty: verbstest.NewFaulty(s.AddNode(verbs.RoCE, ip(9)).Provider(), 1)}
}

func (s *site) start(h host) *reactor.Reactor {
	var provider verbs.Provider = h.faulty
	if h.fallback != nil {
		provider = reactor.Any{RDMA: h.faulty, Fallback: h.fallback.Provider()}
	}
	r, err := reactor.New(reactor.Config{
		Provider: provider, Pool: pool.Config{BufferSize: 1024, SlabSize: 32 << 10}, TracerProvider: s.tracers, MaxReassembly: s.maxReassembly,
		Logger: slog.New(slog.NewTextHandler(&s.log, nil)),
	})
	bed.Must(s.t, err)
	s.reactors = append(s.reactors, r)
	return r
}

// end is one side's application. It checks that it gets just what its peer has sent.
type end struct {
	*conn.Conn
	site *site
	name string
	peer *end
	// sent holds the messages that Send took, of which the peer has had delivered.
	sent           [][]byte
	delivered      int
	opened, closed int
	err            error
	breaks         []conn.Break
	// onMessage is the rest of the application.
	onMessage func(conn.Message)
}

func (e *end) configure(cfg conn.Config) conn.Config {
	cfg.OnOpen = func(c *conn.Conn) { e.Conn, e.opened = c, e.opened+1 }
	cfg.OnResume = func(_ *conn.Conn, b conn.Break) { e.breaks = append(e.breaks, b) }
	cfg.OnClose = func(_ *conn.Conn, err error) { e.closed, e.err = e.closed+1, err }
	cfg.OnMessage = func(c *conn.Conn, m conn.Message) {
		p := e.peer
		if p.delivered == len(p.sent) || !bytes.Equal(m.Bytes(), p.sent[p.delivered]) {
			e.site.t.Errorf("the %s got %d bytes that are not message %d of %d", e.name, len(m.Bytes()), p.delivered, len(p.sent))
			c.Abort()
			return
		}
		e.peer.delivered++
		if e.onMessage != nil {
			e.onMessage(m)
		}
	}
	return cfg
}

func (e *end) send(size int) error {
	message := bed.Payload(len(e.sent)<<1|len(e.name)&1, size)
	err := e.Send(message)
	if err == nil {
		e.sent = append(e.sent, message)
	}
	return err
}

func (e *end) caughtUp() bool { return e.delivered == len(e.sent) }

// begin starts both ends, and does not wait for them.
func (s *site) begin(client, server conn.Config) {
	s.dialler, s.acceptor = &end{site: s, name: "dialler"}, &end{site: s, name: "acceptor"}
	s.dialler.peer, s.acceptor.peer = s.acceptor, s.dialler
	var err error
	s.listener, err = conn.Listen(s.start(s.server), ":1", s.acceptor.configure(server))
	bed.Must(s.t, err)
	s.dialler.Conn, err = conn.Start(context.Background(), s.start(s.client), bothAddrs, s.dialler.configure(client))
	bed.Must(s.t, err)
}

func (s *site) connect(client, server conn.Config) {
	s.t.Helper()
	s.begin(client, server)
	s.within(time.Second, "both ends open", func() bool { return s.dialler.opened+s.acceptor.opened == 2 })
}

// connected returns a site on RoCE whose connection is resumable.
func connected(t *testing.T) *site {
	s := newSite(t, 1, verbs.RoCE, false)
	s.connect(conn.Config{Resume: outage}, conn.Config{Resume: outage})
	return s
}

func (s *site) within(limit time.Duration, what string, holds func() bool) {
	s.t.Helper()
	if !s.RunUntil(limit, holds) {
		s.t.Fatalf("not within %v: %s; %v; %v", limit, what, s.dialler, s.acceptor)
	}
}

func (e *end) String() string {
	state := fsm.Idle
	if e.Conn != nil {
		state = e.State()
	}
	return fmt.Sprintf("the %s is in %s with %v, after %d of %d messages and the breaks %v", e.name, state, e.err, e.delivered, len(e.sent), e.breaks)
}

func (e *end) wantEnd(limit time.Duration, want error) {
	e.site.t.Helper()
	e.site.within(limit, "the end", func() bool { return e.closed > 0 })
	if !errors.Is(e.err, want) {
		e.site.t.Fatalf("%v; want %v", e, want)
	}
}

// finish closes the connection, which must end cleanly with everything delivered.
func (s *site) finish() {
	s.t.Helper()
	_ = s.dialler.Close()
	for _, e := range []*end{s.dialler, s.acceptor} {
		e.wantEnd(outage, nil)
		if e.opened != 1 || e.closed != 1 || !e.caughtUp() {
			s.t.Fatalf("%v, and opened %d times and closed %d", e, e.opened, e.closed)
		}
	}
}

func (s *site) cut()  { s.Cut(s.client.rdma, s.server.rdma) }
func (s *site) mend() { s.Mend(s.client.rdma, s.server.rdma) }
