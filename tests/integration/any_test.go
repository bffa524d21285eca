//go:build linux

package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/datagram"
	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/verbs"
	"github.com/rdmareactor/rdmareactor/verbs/iwarp"
)

func onAny(t *testing.T) *reactor.Reactor {
	return bed.Reactor(t, reactor.Config{Provider: reactor.Any{}})
}

// TestEveryUseWorksOnWhicheverProviderWon has both winners in the guest.
func TestEveryUseWorksOnWhicheverProviderWon(t *testing.T) {
	testenv.CheckLeaks(t)
	client, payload := onAny(t), bed.Payload(1, 100_000)
	// One region serves every connection.
	local, err := conn.Register(make([]byte, len(payload)), conn.LocalWrite|conn.RemoteWrite)
	bed.Must(t, err)
	defer local.Close()
	bed.Must(t, local.Pin(bed.Context(t), client))
	servers := []verbs.Provider{reactor.Any{}, iwarp.Provider{}}
	switch {
	case testenv.Paired():
		servers = servers[:1]
	case testenv.InGuest():
		servers = append(servers, testenv.Provider())
	}
	for _, provider := range servers {
		server := bed.Reactor(t, reactor.Config{Provider: provider})
		t.Run(provider.Name()+"/regions", func(t *testing.T) {
			p := bed.ConnectOn(t, client, server, conn.Config{}, conn.Config{})
			t.Logf("on %s; fallback: %v", p.Client.Info().Provider, p.Client.Info().Fallback)
			remote, err := conn.Register(bytes.Clone(payload), conn.RemoteRead)
			bed.Must(t, err)
			defer remote.Close()
			d, err := p.Server.Describe(bed.Context(t), remote.All())
			bed.Must(t, err)
			clear(local.Bytes())
			bed.Must(t, p.Client.Read(bed.Context(t), d, 0, local.All()))
			if !bytes.Equal(local.Bytes(), payload) {
				t.Error("the Read fetched the wrong bytes")
			}
			bed.Must(t, p.Client.Close())
			bed.Must(t, bed.Receive(t, p.Server.Closed))
		})
		t.Run(provider.Name()+"/streams", func(t *testing.T) {
			ln, err := stream.Listen(server, testenv.HostPort(0), stream.Config{})
			bed.Must(t, err)
			c, err := stream.Dial(bed.Context(t), client, ln.Addr().String(), stream.Config{})
			bed.Must(t, err)
			defer c.Close()
			// The server speaks first.
			accepted, err := ln.Accept()
			bed.Must(t, err)
			go func() {
				_, _ = accepted.Write(payload)
				_ = accepted.Close()
			}()
			got, readErr := io.ReadAll(c)
			if readErr != nil || !bytes.Equal(got, payload) {
				t.Errorf("got %d bytes, %v", len(got), readErr)
			}
		})
		t.Run(provider.Name()+"/calls", func(t *testing.T) {
			s, err := rpc.Listen(server, testenv.HostPort(0), rpc.ServerConfig{Methods: map[string]rpc.Handler{
				"echo": rpc.OnLoop(func(req rpc.Request) { _ = req.Reply(req.Body()) }),
			}})
			bed.Must(t, err)
			c, err := rpc.Dial(bed.Context(t), client, s.Addr().String(), rpc.ClientConfig{})
			bed.Must(t, err)
			got, err := c.Call(bed.Context(t), "echo", payload)
			if err != nil || !bytes.Equal(got, payload) {
				t.Errorf("got %d bytes, %v", len(got), err)
			}
		})
		// siw has no datagrams.
		if provider.Name() != "ibv" || !testenv.OnSIW() {
			t.Run(provider.Name()+"/datagrams to", func(t *testing.T) { echoDatagram(t, client, server) })
			t.Run(provider.Name()+"/datagrams from", func(t *testing.T) { echoDatagram(t, server, client) })
		}
	}
}

func echoDatagram(t *testing.T, from, to *reactor.Reactor) {
	server, err := datagram.Open(bed.Context(t), to, testenv.HostPort(0), datagram.Config{
		OnMessage: func(e *datagram.Endpoint, m datagram.Message) { _ = e.Send(m.From(), m.Bytes()) },
	})
	bed.Must(t, err)
	senders := make(chan datagram.Peer, 1)
	client, err := datagram.Open(bed.Context(t), from, testenv.HostPort(0), datagram.Config{
		OnMessage: func(_ *datagram.Endpoint, m datagram.Message) { senders <- m.From() },
	})
	bed.Must(t, err)
	peer, err := client.Resolve(bed.Context(t), server.Addr().String())
	bed.Must(t, err)
	bed.Must(t, client.Send(peer, make([]byte, client.MTU())))
	sender := bed.Receive(t, senders)
	if sender.QP() != peer.QP() || client.Stats().Received != 1 {
		t.Errorf("%v answered for %v, and the counts are %+v", sender, peer, client.Stats())
	}
	for _, e := range []*datagram.Endpoint{client, server} {
		bed.Must(t, e.Close())
		bed.Receive(t, e.Done())
	}
}

func TestUnansweredLookupsHoldUpNoOther(t *testing.T) {
	const names = 200
	r := bed.Reactor(t, reactor.Config{Provider: iwarp.Provider{}})
	ln, err := conn.Listen(r, "127.0.0.1:0", conn.Config{})
	bed.Must(t, err)
	var asked atomic.Int32
	deaf := &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		asked.Add(1)
		<-t.Context().Done()
		return nil, t.Context().Err()
	}}
	for n := range names {
		_, err := conn.Start(t.Context(), r, fmt.Sprintf("n%d.test.:1", n), conn.Config{Resolver: deaf, HandshakeTimeout: 2 * testenv.Patience})
		bed.Must(t, err)
	}
	bed.Until(t, "every query is out", func() bool { return asked.Load() >= 2*names })
	_, err = conn.Dial(bed.Context(t), r, fmt.Sprintf("n0.test.:1,localhost:%d", ln.Addr().Port()), conn.Config{Resolver: deaf, NoRetry: true})
	bed.Must(t, err)

	// A dial that shares a query keeps its own deadline.
	_, err = conn.Dial(bed.Context(t), r, "n0.test.:1", conn.Config{Resolver: deaf, NoRetry: true, HandshakeTimeout: time.Millisecond})
	if !errors.Is(err, conn.ErrHandshakeTimeout) {
		t.Errorf("got %v", err)
	}
}
