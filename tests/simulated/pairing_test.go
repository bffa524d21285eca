//go:build linux

package simulated

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/verbstest"
)

// pairingHost has an ordinary address, and RDMA ports that have none.
type pairingHost struct {
	*reactor.Reactor
	rdma, tcp *verbstest.Node
	gids      []netip.Addr
}

func (s *dialSite) pairingHost(transport verbs.Transport, number int, ports ...verbstest.Port) *pairingHost {
	h := &pairingHost{rdma: s.AddNode(transport), tcp: s.AddNode(verbs.IWARP, ip(number))}
	for _, port := range ports {
		h.gids = append(h.gids, h.rdma.AddPort(port))
	}
	h.Reactor = s.startWith(reactor.Config{Provider: h.provider(), Logger: slog.New(slog.DiscardHandler)})
	return h
}

func (h *pairingHost) provider() reactor.Any {
	return reactor.Any{RDMA: h.rdma.Provider(), Fallback: h.tcp.Provider()}
}

// twoHosts has a dialler, and a host at address 2, on one fabric.
func (s *dialSite) twoHosts() (client, server *pairingHost) {
	port := verbstest.Port{Network: "a"}
	return s.pairingHost(verbs.InfiniBand, 1, port), s.pairingHost(verbs.InfiniBand, 2, port)
}

func (o *outcome) wantPaired(t *testing.T, within time.Duration) verbs.Pairing {
	t.Helper()
	info := o.Info()
	if o.err != nil || info.Pairing == nil || info.Fallback != nil || o.took > within {
		t.Fatalf("after %v the dial gave %v with pairing %v and fallback %v; want it paired within %v", o.took, o.err, info.Pairing, info.Fallback, within)
	}
	return *info.Pairing
}

func (o *outcome) wantTCP(t *testing.T, within time.Duration, why string) {
	t.Helper()
	info := o.Info()
	if o.err != nil || info.Pairing != nil || info.Transport != verbs.IWARP || o.took > within || !strings.Contains(fmt.Sprint(info.Fallback), why) {
		t.Fatalf("after %v the dial gave %v on %s, with fallback %v; want TCP within %v because %q", o.took, o.err, info.Transport, info.Fallback, within, why)
	}
}

// inbox keeps what a connection receives, and how it ends.
type inbox struct {
	messages [][]byte
	closed   bool
	err      error
}

func (in *inbox) config(cfg conn.Config) conn.Config {
	cfg.OnMessage = func(_ *conn.Conn, m conn.Message) { in.messages = append(in.messages, bytes.Clone(m.Bytes())) }
	cfg.OnClose = func(_ *conn.Conn, err error) { in.closed, in.err = true, err }
	return cfg
}

// wantEchoes sends a small message, one that is split and one that is lent.
func (s *dialSite) wantEchoes(c *conn.Conn, in *inbox) {
	s.t.Helper()
	for _, size := range []int{64, 20 << 10, 1 << 20} {
		in.messages = nil
		want := bed.Payload(size, size)
		bed.Must(s.t, c.Send(want))
		if !s.RunUntil(time.Minute, func() bool { return len(in.messages) > 0 }) || !bytes.Equal(in.messages[0], want) {
			s.t.Fatalf("%d bytes did not come back: the connection is %s (%v)", size, c.State(), in.err)
		}
	}
}

var echoing = conn.Config{OnMessage: bed.Echo}

func TestPairingConnectsPortsThatHaveNoAddress(t *testing.T) {
	clientTLS, serverTLS := bed.MutualTLS(t, ip(2).String())
	for _, transport := range []verbs.Transport{verbs.InfiniBand, verbs.RoCE} {
		for name, c := range map[string]struct{ client, server conn.Config }{
			"plain":    {},
			"resuming": {conn.Config{Resume: time.Minute}, conn.Config{Resume: time.Minute}},
			"TLS":      {conn.Config{TLS: clientTLS}, conn.Config{TLS: serverTLS}},
		} {
			t.Run(string(transport)+"/"+name, func(t *testing.T) {
				s, in := newDialSite(t), new(inbox)
				client := s.pairingHost(transport, 1, verbstest.Port{Network: "a", MTU: 4096})
				server := s.pairingHost(transport, 2, verbstest.Port{Network: "a", MTU: 2048})
				c.server.OnMessage, c.client.PrivateData = bed.Echo, []byte("hello")
				srv := s.serve(server.Reactor, at(2), c.server, accept)

				o := s.dial(client.Reactor, at(2), in.config(c.client))
				pairing := o.wantPaired(t, attemptDelay)
				srv.want(t, 1, 1)
				near, far := o.Info(), srv.opened[0].Info()
				if pairing.Local.GID != client.gids[0] || pairing.Remote.GID != server.gids[0] || far.Pairing == nil || far.Pairing.Remote.GID != client.gids[0] {
					t.Errorf("the dialler has %v, and the listener %v", pairing, far.Pairing)
				}
				if near.Transport != transport || near.MTU != 2048 || far.MTU != 2048 || near.Local != far.Remote || near.Remote.Addr() != ip(2) || string(far.PeerData) != "hello" {
					t.Errorf("the dialler has %+v, and the listener %+v", near, far)
				}
				s.wantEchoes(o.Conn, in)
				bed.Must(t, o.Close())
				if !s.RunUntil(time.Second, func() bool { return in.closed }) || in.err != nil {
					t.Errorf("the close gave %v, and the connection is %s", in.err, o.State())
				}
			})
		}
	}
}

func TestRDMACMComesBeforePairing(t *testing.T) {
	s := newDialSite(t)
	start := func(h dialHost) *reactor.Reactor {
		return s.start(reactor.Any{RDMA: h.roce.Provider(), Fallback: h.tcp.Provider()})
	}
	client := start(s.host(1))
	s.serve(start(s.host(2)), at(2), conn.Config{}, accept)
	info := s.dial(client, at(2), conn.Config{}).Info()
	if info.Transport != verbs.RoCE || info.Pairing != nil {
		t.Errorf("the connection is on %s with pairing %v", info.Transport, info.Pairing)
	}
}

func TestPairingFindsThePathThatWorks(t *testing.T) {
	slow, fast := verbstest.Port{Network: "a", Speed: 25}, verbstest.Port{Network: "b", Speed: 400}
	elsewhere := verbstest.Port{Network: "c", Speed: 400}
	for name, c := range map[string]struct {
		client, server []verbstest.Port
		local, remote  int
		within         time.Duration
	}{
		"the fastest":           {[]verbstest.Port{slow, fast}, []verbstest.Port{slow, fast}, 1, 1, slack},
		"crossed cables":        {[]verbstest.Port{fast, elsewhere}, []verbstest.Port{{Network: "d", Speed: 400}, fast}, 0, 1, attemptDelay},
		"the fastest are apart": {[]verbstest.Port{fast, slow}, []verbstest.Port{elsewhere, slow}, 1, 1, attemptDelay},
	} {
		t.Run(name, func(t *testing.T) {
			s, in := newDialSite(t), new(inbox)
			client, server := s.pairingHost(verbs.InfiniBand, 1, c.client...), s.pairingHost(verbs.InfiniBand, 2, c.server...)
			s.serve(server.Reactor, at(2), echoing, accept)
			o := s.dial(client.Reactor, at(2), in.config(conn.Config{}))
			pairing := o.wantPaired(t, c.within)
			if pairing.Local.GID != client.gids[c.local] || pairing.Remote.Port != c.remote+1 || pairing.Pairs != 4 {
				t.Errorf("the dial took %+v", pairing)
			}
			s.wantEchoes(o.Conn, in)
			live := s.Live()
			if live.QPs != 2 {
				t.Errorf("probes are left: %+v", live)
			}
		})
	}
}

func TestPairingLowersTheMTUForASwitchThatDropsLargePackets(t *testing.T) {
	s := newDialSite(t)
	jumbo := verbstest.Port{Network: "a", MTU: 4096}
	client, server := s.pairingHost(verbs.RoCE, 1, jumbo), s.pairingHost(verbs.RoCE, 2, jumbo)
	s.SetConditions(client.rdma, server.rdma, verbstest.Conditions{BlackHole: 1400})
	s.serve(server.Reactor, at(2), echoing, accept)
	in := new(inbox)
	o := s.dial(client.Reactor, at(2), in.config(conn.Config{}))
	o.wantPaired(t, attemptDelay)
	if o.Info().MTU != 1024 {
		t.Errorf("the MTU is %d", o.Info().MTU)
	}
	s.wantEchoes(o.Conn, in)
}

func TestPortPairTakesThatPairOrNone(t *testing.T) {
	s := newDialSite(t)
	rails := []verbstest.Port{{Network: "a"}, {Network: "b"}}
	client, server := s.pairingHost(verbs.InfiniBand, 1, rails...), s.pairingHost(verbs.InfiniBand, 2, rails...)
	s.serve(server.Reactor, at(2), echoing, accept)
	devices := map[string]bool{}
	for pair := 1; pair <= 5; pair++ {
		o := s.dial(client.Reactor, at(2), conn.Config{PortPair: pair, NoRetry: true})
		switch {
		case pair <= len(rails):
			devices[o.wantPaired(t, slack).Local.Device] = true
		case o.err == nil:
			t.Errorf("pair %d joins nothing, but the dial gave %+v", pair, o.Info())
		}
	}
	if len(devices) != len(rails) {
		t.Errorf("the first pairs are on %v", devices)
	}
}

// The two fabrics have the same LIDs, GIDs and QP numbers, and each has a busy connection.
// A dial from one to the other finds, at the listener's LID, a host of its own fabric.
func TestTwoFabricsWithTheSameAddressesExchangeNothing(t *testing.T) {
	s := newDialSite(t)
	const secret = "our own bytes"
	var hosts []*pairingHost
	var inboxes []*inbox
	for i, network := range []string{"a", "a", "b", "b"} {
		h, in := s.pairingHost(verbs.InfiniBand, i+1, verbstest.Port{Network: network}), new(inbox)
		s.serve(h.Reactor, at(i+1), in.config(conn.Config{}), accept)
		hosts, inboxes = append(hosts, h), append(inboxes, in)
	}
	if hosts[1].gids[0] != hosts[3].gids[0] {
		t.Fatal("the fabrics do not have the same addresses")
	}
	// All at once, so that the probes of each dial meet those of the others.
	type route struct{ from, to int }
	dials := map[route]*outcome{}
	for _, r := range []route{{0, 1}, {2, 3}, {0, 3}, {2, 1}} {
		dials[r] = s.begin(hosts[r.from].Reactor, at(r.to+1), conn.Config{PrivateData: []byte(secret)})
	}
	for r, o := range dials {
		s.await(o)
		if r.from/2 == r.to/2 {
			o.wantPaired(t, slack)
		} else {
			o.wantTCP(t, time.Second, "pairing: ")
		}
		bed.Must(t, o.Send(fmt.Append(nil, secret, " for ", r.to)))
	}
	s.Advance(time.Second)
	for i, in := range inboxes {
		want := bytes.Repeat(fmt.Append(nil, secret, " for ", i), 2*(i%2))
		if !bytes.Equal(bytes.Join(in.messages, nil), want) {
			t.Errorf("host %d received %q", i, in.messages)
		}
	}
	if len(s.Strays()) == 0 {
		t.Error("no probe reached a stranger's QP, so the fabrics were never confused")
	}
	for _, packet := range s.Strays() {
		// A probe has three nonces at most.
		if len(bytes.TrimRight(packet, "\x00")) > 48 || bytes.Contains(packet, []byte(secret)) {
			t.Errorf("a stranger got %q", packet)
		}
	}
}

func TestAFailedPairingIsRememberedForAWhile(t *testing.T) {
	s := newDialSite(t)
	client, server := s.twoHosts()
	srv := s.serve(server.Reactor, at(2), conn.Config{}, accept)
	s.Cut(client.rdma, server.rdma)
	s.dial(client.Reactor, at(2), conn.Config{}).wantTCP(t, time.Second, "no answer within")
	s.Mend(client.rdma, server.rdma)
	s.dial(client.Reactor, at(2), conn.Config{}).wantTCP(t, slack, "remembered")
	s.Advance(time.Minute)
	s.dial(client.Reactor, at(2), conn.Config{}).wantPaired(t, slack)
	srv.want(t, 3, 3)
}

func TestHostsThatCannotPairUseTCPAtOnce(t *testing.T) {
	port := verbstest.Port{Network: "a"}
	for name, c := range map[string]struct {
		provider func(*dialSite) verbs.Provider
		why      string
	}{
		"no device": {func(s *dialSite) verbs.Provider { return s.pairingHost(verbs.InfiniBand, 2).provider() }, "no RDMA device, or"},
		"port down": {func(s *dialSite) verbs.Provider {
			h := s.pairingHost(verbs.InfiniBand, 2, port)
			h.rdma.Raise(h.gids[0], verbs.PortDown)
			return h.provider()
		}, "no active InfiniBand or RoCE port"},
		"RoCE": {func(s *dialSite) verbs.Provider { return s.pairingHost(verbs.RoCE, 2, port).provider() }, "no ports of the same kind"},
		"only TCP": {func(s *dialSite) verbs.Provider {
			return s.pairingHost(verbs.InfiniBand, 2, port).tcp.Provider()
		}, "pairing is off"},
		"NoPairing": {func(s *dialSite) verbs.Provider {
			p := s.pairingHost(verbs.InfiniBand, 2, port).provider()
			p.NoPairing = true
			return p
		}, "pairing is off"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newDialSite(t)
			client, server := s.pairingHost(verbs.InfiniBand, 1, port), s.start(c.provider(s))
			srv := s.serve(server, at(2), conn.Config{}, accept)
			s.dial(client.Reactor, at(2), conn.Config{}).wantTCP(t, slack, c.why)
			srv.want(t, 1, 1)
			wantCounts(t, server, 1, 1, 0)
		})
	}
}

func TestADiallerWithoutPortsTakesNoExtraRoundTrip(t *testing.T) {
	const delay = 10 * time.Millisecond
	took := func(provider func(*pairingHost) verbs.Provider, ports ...verbstest.Port) time.Duration {
		s := newDialSite(t)
		client, server := s.pairingHost(verbs.InfiniBand, 1, ports...), s.pairingHost(verbs.InfiniBand, 2)
		s.SetConditions(client.tcp, server.tcp, verbstest.Conditions{Delay: delay})
		s.serve(server.Reactor, at(2), conn.Config{}, accept)
		o := s.dial(s.start(provider(client)), at(2), conn.Config{})
		bed.Must(t, o.err)
		return o.took.Round(2 * delay)
	}
	port := verbstest.Port{Network: "a"}
	onlyTCP := took(func(h *pairingHost) verbs.Provider { return h.tcp.Provider() })
	automatic := func(h *pairingHost) verbs.Provider { return h.provider() }
	withoutPorts, withPort := took(automatic), took(automatic, port)
	turnedOff := took(func(h *pairingHost) verbs.Provider {
		p := h.provider()
		p.NoPairing = true
		return p
	}, port)
	if withoutPorts != onlyTCP || turnedOff != onlyTCP || withPort <= onlyTCP {
		t.Errorf("a dial takes %v by TCP alone, %v without ports, %v with pairing off and %v with an offer", onlyTCP, withoutPorts, turnedOff, withPort)
	}
}

func TestARefusalOfAPairedRequestIsFinal(t *testing.T) {
	s := newDialSite(t)
	client, server := s.twoHosts()
	srv := s.serve(server.Reactor, at(2), conn.Config{}, func(r *conn.Request) { _ = r.Reject("no") })
	o := s.dial(client.Reactor, at(2), conn.Config{})
	rejection, ok := errors.AsType[*conn.RejectedError](o.err)
	if !ok || rejection.Reason != "no" {
		t.Errorf("the dial gave %v", o.err)
	}
	srv.want(t, 1, 0)
}

func TestACrowdPairsWithinMaxHandshakesAndSpreads(t *testing.T) {
	const crowd, limit = 200, 16
	s := newDialSite(t)
	client, server := s.twoHosts()
	other := s.start(server.provider())
	srv := s.serve(server.Reactor, at(2), conn.Config{MaxHandshakes: limit, Spread: []*reactor.Reactor{server.Reactor, other}, OnMessage: bed.Echo}, accept)
	var dials []*outcome
	in := new(inbox)
	for range crowd {
		dials = append(dials, s.begin(client.Reactor, at(2), in.config(conn.Config{})))
	}
	s.RunUntil(5*time.Minute, func() bool {
		// Each handshake has a QP at each end, and a probe's may outlast it for a moment.
		handshaking := s.Live().QPs - 2*len(srv.opened)
		if handshaking > 8*limit {
			t.Fatalf("%d QPs are in handshakes", handshaking)
		}
		return len(srv.opened) == crowd
	})
	for _, o := range dials {
		s.await(o).wantPaired(t, 5*time.Minute)
	}
	srv.want(t, crowd, crowd)
	s.wantEchoes(dials[0].Conn, in)
	spread := len(statusOf(t, other).Connections)
	if spread < crowd/4 || spread > crowd*3/4 {
		t.Errorf("the second reactor has %d of %d connections", spread, crowd)
	}
}

func TestAPairedConnectionResumesOnAnotherPortAndThenOnTCP(t *testing.T) {
	s, in := newDialSite(t), new(inbox)
	fast, slow := verbstest.Port{Network: "a", Speed: 400}, verbstest.Port{Network: "b", Speed: 100}
	client := s.pairingHost(verbs.InfiniBand, 1, fast, slow)
	// The fabrics give out the same GIDs, and the test needs to tell the two ports apart.
	s.pairingHost(verbs.InfiniBand, 3, slow)
	server := s.pairingHost(verbs.InfiniBand, 2, fast, slow)
	srv := s.serve(server.Reactor, at(2), conn.Config{Resume: time.Minute, OnMessage: bed.Echo}, accept)
	o := s.dial(client.Reactor, at(2), in.config(conn.Config{Resume: time.Minute}))
	first := o.wantPaired(t, slack)

	server.rdma.RemoveDevice(server.gids[0])
	s.wantEchoes(o.Conn, in)
	second := o.Info().Pairing
	if second == nil || second.Local == first.Local {
		t.Fatalf("after %v the connection is on %v", first, second)
	}
	server.rdma.RemoveDevice(server.gids[1])
	s.wantEchoes(o.Conn, in)
	if o.Info().Pairing != nil || o.Info().Transport != verbs.IWARP {
		t.Errorf("without a port the connection has %+v", o.Info())
	}
	srv.want(t, 1, 1)
}

func TestAFailedPairingDoesNotHideWhyTCPFailsForGood(t *testing.T) {
	s := newDialSite(t)
	client, server := s.twoHosts()
	s.serve(server.Reactor, at(2), conn.Config{Raw: &conn.RawConfig{}}, accept)
	o := s.dial(client.Reactor, at(2), conn.Config{})
	if !errors.Is(o.err, conn.ErrProtocol) {
		t.Errorf("the dial of a raw listener gave %v", o.err)
	}
}
