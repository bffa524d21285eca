//go:build linux

package datagram_test

import (
	"bytes"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/fsm"
	"github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// withDatagrams runs a test on a new reactor. On siw it checks the refusal instead.
func withDatagrams(t *testing.T, cfg reactor.Config, test func(r *reactor.Reactor)) {
	t.Helper()
	testenv.CheckLeaks(t)
	r := testbed.Reactor(t, cfg)
	if !strings.HasPrefix(testenv.Device(), "siw") {
		test(r)
		return
	}
	_, err := datagram.Open(testbed.Context(t), r, testenv.HostPort(0), datagram.Config{})
	wantError(t, err, errors.ErrUnsupported, testenv.Device())
}

func wantError(t *testing.T, err, kind error, words ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Fatalf("got %v, want %v", err, kind)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("%q does not say %q", err, word)
		}
	}
}

type arrival struct {
	from    datagram.Peer
	payload []byte
}

// station is an endpoint whose callbacks, unless a test sets them, feed channels.
type station struct {
	*datagram.Endpoint
	t        *testing.T
	arrivals chan arrival
	changes  chan datagram.Membership
	writable chan struct{}
	closed   chan error
}

func offer[T any](to chan T, value T) {
	select {
	case to <- value:
	default:
	}
}

func open(t *testing.T, r *reactor.Reactor, cfg datagram.Config) *station {
	t.Helper()
	return openAt(t, r, testenv.HostPort(0), cfg)
}

func openAt(t *testing.T, r *reactor.Reactor, addr string, cfg datagram.Config) *station {
	t.Helper()
	s := &station{
		t: t, arrivals: make(chan arrival, 4096), changes: make(chan datagram.Membership, 4096),
		writable: make(chan struct{}, 1), closed: make(chan error, 1),
	}
	if cfg.OnMessage == nil {
		cfg.OnMessage = func(_ *datagram.Endpoint, m datagram.Message) {
			offer(s.arrivals, arrival{m.From(), bytes.Clone(m.Bytes())})
		}
	}
	cfg.OnMembership = func(_ *datagram.Endpoint, m datagram.Membership) { offer(s.changes, m) }
	cfg.OnWritable = func(*datagram.Endpoint) { offer(s.writable, struct{}{}) }
	cfg.OnClose = func(_ *datagram.Endpoint, err error) { s.closed <- err }
	var err error
	s.Endpoint, err = datagram.Open(testbed.Context(t), r, addr, cfg)
	testbed.Must(t, err)
	return s
}

func echo(e *datagram.Endpoint, m datagram.Message) { _ = e.Send(m.From(), m.Bytes()) }

func (s *station) find(other *station) datagram.Peer {
	s.t.Helper()
	peer, err := s.Resolve(testbed.Context(s.t), other.Addr().String())
	testbed.Must(s.t, err)
	return peer
}

func (s *station) join(group netip.Addr) datagram.Peer {
	s.t.Helper()
	peer, err := s.Join(testbed.Context(s.t), group)
	testbed.Must(s.t, err)
	s.passes(group, fsm.Joining, fsm.Joined)
	return peer
}

// passes checks the next changes of membership, and returns the last.
func (s *station) passes(group netip.Addr, states ...fsm.State) (got datagram.Membership) {
	s.t.Helper()
	for _, state := range states {
		got = testbed.Receive(s.t, s.changes)
		if got.Group != group || got.State != state {
			s.t.Fatalf("got %+v, want %v in %s", got, group, state)
		}
	}
	return got
}

func (s *station) say(to datagram.Peer, text string) {
	s.t.Helper()
	testbed.Must(s.t, s.Send(to, []byte(text)))
}

// receives checks the next datagram, and returns its sender.
func (s *station) receives(text string) datagram.Peer {
	s.t.Helper()
	got := testbed.Receive(s.t, s.arrivals)
	if string(got.payload) != text {
		s.t.Fatalf("received %q from %v, want %q", got.payload, got.from, text)
	}
	return got.from
}

func (s *station) close() {
	s.t.Helper()
	testbed.Must(s.t, s.Close())
	testbed.Must(s.t, testbed.Receive(s.t, s.closed))
	testbed.Receive(s.t, s.Done())
}

// group is in the local scope. The port keeps tests that run at once apart.
func (s *station) group(n byte) netip.Addr {
	port := s.Addr().Port()
	return netip.AddrFrom4([4]byte{239, 192 + n, byte(port >> 8), byte(port)})
}

// onLoop runs fn as a callback would run, and waits for it.
func onLoop(t *testing.T, r *reactor.Reactor, fn func()) {
	t.Helper()
	done := make(chan struct{})
	testbed.Must(t, r.Post(func() {
		defer close(done)
		fn()
	}))
	testbed.Receive(t, done)
}
