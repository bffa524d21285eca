//go:build linux

package simulated

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/debug"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

const (
	attemptDelay = 250 * time.Millisecond
	// slack covers the simulated round trips of a handshake.
	slack = 40 * time.Millisecond
)

// dialSite is a simulated network, whose hosts have RoCE and iWARP on the same addresses.
type dialSite struct {
	*verbstest.Fabric
	t        *testing.T
	reactors []*reactor.Reactor
}

func newDialSite(t *testing.T) *dialSite {
	s := &dialSite{Fabric: verbstest.NewFabric(1), t: t}
	t.Cleanup(func() {
		for _, r := range s.reactors {
			_ = r.Close()
		}
		if !s.RunUntil(time.Minute, func() bool { return s.Live() == verbstest.Resources{} }) || s.Err() != nil {
			t.Errorf("the fabric is left with %+v and %v", s.Live(), s.Err())
		}
	})
	return s
}

type dialHost struct{ roce, tcp *verbstest.Node }

func (s *dialSite) host(numbers ...int) dialHost {
	h := dialHost{s.AddNode(verbs.RoCE), s.AddNode(verbs.IWARP)}
	for _, n := range numbers {
		h.roce.AddDevice(ip(n))
		h.tcp.AddDevice(ip(n))
	}
	return h
}

// named is a node's provider under the name of the real one that it stands for.
type named struct {
	*verbstest.Faulty
	name string
}

func (n named) Name() string { return n.name }

func (h dialHost) rdma() verbs.Provider {
	return named{verbstest.NewFaulty(h.roce.Provider(), 1), "ibv"}
}
func (h dialHost) embedded() verbs.Provider {
	return named{verbstest.NewFaulty(h.tcp.Provider(), 1), "iwarp"}
}
func (h dialHost) both() verbs.Provider { return reactor.Any{RDMA: h.rdma(), Fallback: h.embedded()} }

func (s *dialSite) start(p verbs.Provider) *reactor.Reactor {
	return s.startWith(reactor.Config{Provider: p})
}

func (s *dialSite) startWith(cfg reactor.Config) *reactor.Reactor {
	s.t.Helper()
	r, err := reactor.New(cfg)
	bed.Must(s.t, err)
	s.reactors = append(s.reactors, r)
	return r
}

// server is a listener that counts its callbacks.
type server struct {
	*conn.Listener
	requests []*conn.Request
	opened   []*conn.Conn
}

// serve answers each request with decide, or leaves it waiting if that is nil.
func (s *dialSite) serve(r *reactor.Reactor, addr string, cfg conn.Config, decide func(*conn.Request)) *server {
	s.t.Helper()
	srv := new(server)
	cfg.OnOpen = func(c *conn.Conn) { srv.opened = append(srv.opened, c) }
	cfg.OnRequest = func(r *conn.Request) {
		srv.requests = append(srv.requests, r)
		if decide != nil {
			decide(r)
		}
	}
	var err error
	srv.Listener, err = conn.Listen(r, addr, cfg)
	bed.Must(s.t, err)
	return srv
}

func accept(r *conn.Request) { _ = r.Accept(nil) }

func (srv *server) want(t *testing.T, requests, opened int) {
	t.Helper()
	if len(srv.requests) != requests || len(srv.opened) != opened {
		t.Fatalf("OnRequest ran %d times and OnOpen %d; want %d and %d", len(srv.requests), len(srv.opened), requests, opened)
	}
}

// outcome is a dial that is under way or has ended.
type outcome struct {
	*conn.Conn
	err   error
	took  time.Duration
	ended bool
}

func (s *dialSite) begin(r *reactor.Reactor, addr string, cfg conn.Config) *outcome {
	s.t.Helper()
	o, began := new(outcome), s.Now()
	cfg.OnOpen = func(*conn.Conn) { o.took, o.ended = s.Now().Sub(began), true }
	cfg.OnDialError = func(_ *conn.Conn, err *conn.DialError) { o.err, o.took, o.ended = err, s.Now().Sub(began), true }
	var err error
	o.Conn, err = conn.Start(context.Background(), r, addr, cfg)
	bed.Must(s.t, err)
	return o
}

// await also lets the server see the end of the handshake.
func (s *dialSite) await(o *outcome) *outcome {
	s.t.Helper()
	if !s.RunUntil(5*time.Minute, func() bool { return o.ended }) {
		s.t.Fatalf("the dial is still in %s: %v", o.State(), o.LastDialError())
	}
	s.Advance(slack)
	return o
}

func (s *dialSite) dial(r *reactor.Reactor, addr string, cfg conn.Config) *outcome {
	s.t.Helper()
	return s.await(s.begin(r, addr, cfg))
}

func (o *outcome) wantOpen(t *testing.T, provider string, after time.Duration) {
	t.Helper()
	if o.err != nil || o.Info().Provider != provider || o.took < after || o.took > after+slack {
		t.Fatalf("after %v the dial gave %v on %q (%v); want %s after %v", o.took, o.err, o.Info().Provider, o.Info().Fallback, provider, after)
	}
}

func at(numbers ...int) (list string) {
	for _, n := range numbers {
		list += fmt.Sprintf(",%v:1", ip(n))
	}
	return list[1:]
}

func every(d time.Duration, retries uint64) func() backoff.BackOff {
	return func() backoff.BackOff { return backoff.WithMaxRetries(backoff.NewConstantBackOff(d), retries) }
}

// page is the part of the status page that these tests read.
type page struct {
	Reactors []struct {
		Listeners []struct {
			Connections, Accepted, Refused int
			Providers                      string
		}
	}
	Connections []struct{ Provider, Fallback string }
}

func statusOf(t *testing.T, r *reactor.Reactor) (p page) {
	t.Helper()
	bed.Must(t, json.Unmarshal([]byte(get(debug.Handler(r), "/?format=json")), &p))
	return p
}

func wantCounts(t *testing.T, r *reactor.Reactor, connections, accepted, refused int) {
	t.Helper()
	ln := statusOf(t, r).Reactors[0].Listeners[0]
	if ln.Connections != connections || ln.Accepted != accepted || ln.Refused != refused {
		t.Errorf("the listener counts %+v; want %d, %d and %d", ln, connections, accepted, refused)
	}
}

func get(h http.Handler, path string) string {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	return w.Body.String()
}
