package main

import (
	"context"
	"fmt"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/reactor"
)

func runClient(ctx context.Context, r *reactor.Reactor, s settings) error {
	// The protocol has no message that ends a loan, so these are regions, open to
	// the peer for the whole run, rather than windows.
	source, err := conn.Register(make([]byte, s.size), conn.RemoteRead)
	if err != nil {
		return err
	}
	defer source.Close()
	sink, err := conn.Register(make([]byte, s.size), conn.RemoteWrite)
	if err != nil {
		return err
	}
	defer sink.Close()

	var server *peer
	cfg := rawConfig(func(p *peer) { server = p })
	cfg.NoRetry = true
	c, err := conn.Dial(ctx, r, s.addr, cfg)
	if err != nil {
		return err
	}
	cli.WarnOfFallback(c.Info())
	for n := uint64(0); s.count == 0 || n < s.count; n++ {
		compose(source.Bytes(), n)
		clear(sink.Bytes())
		err := ping(ctx, server, source, sink)
		if s.count == 0 && ctx.Err() != nil {
			break
		}
		if err == nil && s.validate {
			err = validate(sink.Bytes(), source.Bytes())
		}
		if err != nil {
			return server.end(fmt.Errorf("ping %d: %w", n, err))
		}
		if s.verbose {
			fmt.Println("ping data:", printable(sink.Bytes()))
		}
	}
	return server.end(nil)
}

// ping has the server copy source to sink.
func ping(ctx context.Context, server *peer, source, sink *conn.Region) error {
	ctx, cancel := context.WithTimeoutCause(ctx, pingLimit, errSilent)
	defer cancel()
	for _, region := range []*conn.Region{source, sink} {
		d, err := server.Describe(ctx, region.All())
		if err != nil {
			return err
		}
		err = server.Send(advertisement(d))
		if err != nil {
			return err
		}
		_, err = server.receive(ctx)
		if err != nil {
			return err
		}
	}
	return nil
}
