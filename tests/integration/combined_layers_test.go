//go:build linux

package integration

import (
	"bytes"
	"context"

	bed "github.com/rdmareactor/rdmareactor/internal/testbed"
	"github.com/rdmareactor/rdmareactor/internal/testenv"
	"github.com/rdmareactor/rdmareactor/tests/internal/traffic"
)

// exchangeFunc takes bytes to a server and back, and verifies them.
type exchangeFunc func(context.Context, []byte) error

// takesPlain is false on siw, which has the TCP port itself.
func takesPlain(layer traffic.Layer) bool { return layer.DialPlain != nil && !testenv.OnSIW() }

// connect starts a layer's server and its client, and beside that a plain one if the layer
// takes those.
func (s *setup) connect(c combination) (exchangeFunc, error) {
	if c.layer == "messages" {
		return s.connectMessages(c), nil
	}
	layer := traffic.Named(c.layer)
	server, err := layer.Serve(s.server, testenv.HostPort(0), s.serverCfg, takesPlain(layer))
	if err != nil {
		return nil, err
	}
	var clients []traffic.Client
	dials := []traffic.DialFunc{layer.Dial}
	if takesPlain(layer) {
		dials = append(dials, layer.DialPlain)
	}
	for _, dial := range dials {
		client, err := dial(bed.Context(s.t), s.client, server.Addr, s.clientCfg)
		bed.Must(s.t, err)
		s.t.Cleanup(func() { bed.Must(s.t, client.Close()) })
		clients = append(clients, client)
	}
	return func(ctx context.Context, b []byte) error {
		for _, client := range clients {
			err := client.Exchange(ctx, b)
			if err != nil {
				return err
			}
		}
		return nil
	}, nil
}

func (s *setup) connectMessages(c combination) exchangeFunc {
	s.serverCfg.OnMessage = bed.Echo
	p := bed.ConnectOn(s.t, s.client, s.server, s.clientCfg, s.serverCfg)
	info := p.Client.Info()
	if info.Resumable != c.resume || (info.TLS != nil) != c.tls {
		s.t.Errorf("the connection is %+v", info)
	}
	s.t.Cleanup(func() { p.Finish(s.t) })
	return func(_ context.Context, b []byte) error {
		err := p.Client.Send(b)
		if err == nil && !bytes.Equal(bed.Receive(s.t, p.Client.Messages), b) {
			return traffic.ErrCorrupt
		}
		return err
	}
}
