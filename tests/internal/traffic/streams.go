//go:build linux

package traffic

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func serveStreams(r *reactor.Reactor, addr string, cfg conn.Config, plainTCP bool) (Server, error) {
	ln, err := stream.Listen(r, addr, stream.Config{Conn: cfg, PlainTCP: plainTCP})
	if err != nil {
		return Server{}, err
	}
	go func() {
		for {
			c, err := ln.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				// Between two TCP sockets the copy would use pipes, which Go keeps.
				_, _ = io.Copy(struct{ io.Writer }{c}, struct{ io.Reader }{c})
			}()
		}
	}()
	return Server{ln.Addr().String(), ln.Shutdown}, nil
}

func dialStream(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config) (Client, error) {
	c, err := stream.Dial(ctx, r, addr, stream.Config{Conn: cfg})
	return streamClient{c}, err
}

func dialPlainStream(ctx context.Context, _ *reactor.Reactor, addr string, cfg conn.Config) (Client, error) {
	dial := new(net.Dialer).DialContext
	if cfg.TLS != nil {
		dial = (&tls.Dialer{Config: cfg.TLS}).DialContext
	}
	c, err := dial(ctx, "tcp", addr)
	return streamClient{c}, err
}

type streamClient struct{ net.Conn }

// Exchange cannot be cancelled.
func (c streamClient) Exchange(_ context.Context, b []byte) error {
	return together(func() error {
		_, err := c.Write(b)
		if err != nil {
			// The rest of the echo will not come.
			_ = c.SetReadDeadline(time.Now())
		}
		return err
	}, func() error {
		got := make([]byte, len(b))
		_, err := io.ReadFull(c, got)
		return compare("a stream", b, got, err)
	})
}
