//go:build linux

package integration

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func configs(t *testing.T) (client, server conn.Config) {
	client.TLS, server.TLS = bed.MutualTLS(t, testenv.Addr().String())
	return client, server
}

func TestMutualTLSCarriesMessagesOfEverySize(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := configs(t)
	chosen := server.TLS
	// The chosen config has dynamic record sizes, as any new one has.
	server.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return chosen, nil }}
	server.OnMessage = bed.Echo
	p := bed.Connect(t, client, server)
	for c, peer := range map[*conn.Conn]string{p.Client.Conn: "server", p.Server.Conn: "client"} {
		state := c.Info().TLS
		if state == nil || state.Version != tls.VersionTLS13 || state.PeerCertificates[0].Subject.CommonName != peer {
			t.Fatalf("the peer of the %s has %+v", peer, state)
		}
	}
	for i, size := range []int{0, 1, 64, 4017, 4018, 4019, 4020, 20_000, 1 << 20} {
		bed.Must(t, p.Client.Send(bed.Payload(i, size)))
		p.Client.Expect(t, bed.Payload(i, size))
	}
	memory := bed.Register(t, make([]byte, 8), conn.LocalWrite|conn.RemoteRead).All()
	_, err := p.Client.Describe(bed.Context(t), memory)
	for _, err := range []error{err, p.Client.Write(bed.Context(t), conn.Descriptor{Length: 8}, 0, memory)} {
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "TLS") {
			t.Errorf("a one-sided operation got %v", err)
		}
	}
	lent := p.Client.Stats().MessagesLent + p.Server.Stats().MessagesLent
	if lent > 0 {
		t.Errorf("%d messages were lent", lent)
	}
	p.Finish(t)
}

func TestFailedHandshakeNamesItsCauseAndOpensNothing(t *testing.T) {
	for name, c := range map[string]struct {
		change func(client, server *conn.Config)
		want   string
	}{
		"plain dialler":  {func(c, _ *conn.Config) { c.TLS = nil }, "the listener requires TLS"},
		"plain listener": {func(_, s *conn.Config) { s.TLS = nil }, "the listener does not use TLS"},
		"unknown issuer": {func(c, _ *conn.Config) { c.TLS.RootCAs = x509.NewCertPool() }, "unknown authority"},
		"wrong name":     {func(c, _ *conn.Config) { c.TLS.ServerName = "other.test" }, "other.test"},
		"no certificate": {func(c, _ *conn.Config) { c.TLS.Certificates = nil }, "certificate required"},
		"panic":          {func(c, _ *conn.Config) { c.TLS.VerifyConnection = func(tls.ConnectionState) error { panic("oh") } }, "panicked"},
		"Goexit": {func(c, _ *conn.Config) {
			c.TLS.VerifyConnection = func(tls.ConnectionState) error {
				runtime.Goexit()
				return nil
			}
		}, "Goexit"},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			client, server := configs(t)
			c.change(&client, &server)
			r, accepted := bed.Reactor(t, reactor.Config{}), bed.Record(&server)
			_, err := conn.Dial(bed.Context(t), r, bed.Listen(t, r, server).Addr().String(), client)
			failure, _ := errors.AsType[*conn.DialError](err)
			if !errors.Is(err, conn.ErrTLS) || !strings.Contains(err.Error(), c.want) || failure.Stop != nil {
				t.Fatalf("got %v", err)
			}
			bed.Idle(t, r)
			if len(accepted.Opened) > 0 {
				t.Error("the listener's end opened")
			}
		})
	}
}

func TestCallbackThatBlocksHoldsUpOnlyItsHandshake(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := configs(t)
	blocked, released := make(chan struct{}), make(chan struct{})
	server.TLS.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if hello.ServerName == "slow.test" {
			close(blocked)
			<-hello.Context().Done()
			close(released)
		}
		return nil, nil
	}
	server.HandshakeTimeout = time.Hour
	r, slow := bed.Reactor(t, reactor.Config{}), conn.Config{TLS: &tls.Config{ServerName: "slow.test"}, HandshakeTimeout: time.Hour}
	ln := bed.Listen(t, r, server)
	waiting, err := conn.Start(context.Background(), r, ln.Addr().String(), slow)
	bed.Must(t, err)
	bed.Receive(t, blocked)
	bed.Must(t, bed.Dial(t, r, ln, client).Close())
	waiting.Abort()
	bed.Receive(t, released)
	bed.Idle(t, r)
}

func TestConfigsThatCannotWork(t *testing.T) {
	r := bed.Reactor(t, reactor.Config{})
	_, server := configs(t)
	old := server.TLS.Clone()
	old.MaxVersion = tls.VersionTLS12
	for want, cfg := range map[string]conn.Config{
		"no certificate": {TLS: &tls.Config{}},
		"TLS 1.3":        {TLS: old},
		"Raw":            {TLS: server.TLS, Raw: &conn.RawConfig{}},
		"BreakTimeout":   {BreakTimeout: time.Millisecond},
		"Resume":         {Resume: -1},
	} {
		_, err := conn.Listen(r, testenv.HostPort(0), cfg)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v; want an error about %s", err, want)
		}
	}
}

func TestListenerThatIgnoresTLSGetsNothing(t *testing.T) {
	client, _ := configs(t)
	old := conn.Config{Raw: &conn.RawConfig{}, PrivateData: []byte("Rx\x02\x02\x00\x00\x0f\xff\x00\x10\x00\x00\x00\x08\x00\x00")}
	r, accepted := bed.Reactor(t, reactor.Config{}), bed.Record(&old)
	_, err := conn.Dial(bed.Context(t), r, bed.Listen(t, r, old).Addr().String(), client)
	if !errors.Is(err, conn.ErrTLS) {
		t.Errorf("got %v", err)
	}
	bed.Idle(t, r)
	if len(accepted.Messages) > 0 {
		t.Error("the dialler sent a frame")
	}
}
