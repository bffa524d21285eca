package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// maxClients is how many a persistent server has at a time.
const maxClients = 1024

var (
	goAhead     [messageSize]byte
	errFinished = errors.New("the client left between pings")
)

func runServer(ctx context.Context, r *reactor.Reactor, s settings) error {
	clients := make(chan *peer, maxClients)
	cfg := rawConfig(func(p *peer) {
		select {
		case clients <- p:
		default:
			p.Abort()
		}
	})
	cfg.MaxConns = 1
	if s.persistent {
		cfg.MaxConns = maxClients
	}
	ln, err := conn.Listen(r, s.addr, cfg)
	if err != nil {
		return err
	}
	fmt.Println("listening on", ln.Addr())

	var serving sync.WaitGroup
	defer serving.Wait()
	defer ln.Close()
	for {
		select {
		case <-ctx.Done():
			return nil
		case client := <-clients:
			if !s.persistent {
				return serve(ctx, client, s)
			}
			serving.Go(func() {
				err := serve(ctx, client, s)
				if err != nil {
					cmdline.Warnf("client %v: %v", client.Info().Remote, err)
				}
			})
		}
	}
}

// serve answers pings until the client leaves or ctx ends.
func serve(ctx context.Context, client *peer, s settings) error {
	access := conn.LocalWrite
	if client.Info().Capabilities.ReadNeedsRemoteWrite {
		// An iWARP adapter takes the answer to a Read as if the peer wrote it.
		access = conn.RemoteWrite
	}
	buffer, err := conn.Register(make([]byte, s.size), access)
	if err != nil {
		return client.end(err)
	}
	defer buffer.Close()
	for n := uint64(0); ; n++ {
		err := answer(ctx, client, buffer, n, s)
		if errors.Is(err, errFinished) || ctx.Err() != nil {
			return client.end(nil)
		} else if err != nil {
			return client.end(fmt.Errorf("ping %d: %w", n, err))
		}
	}
}

func answer(ctx context.Context, client *peer, buffer *conn.Region, n uint64, s settings) error {
	ctx, cancel := context.WithTimeoutCause(ctx, pingLimit, errSilent)
	defer cancel()

	m, err := client.receive(ctx)
	if errors.Is(err, conn.ErrPeerDisconnected) {
		return errFinished
	} else if err != nil {
		return err
	}
	source := advertised(m)
	if source.Length == 0 || source.Length > uint64(s.size) {
		return fmt.Errorf("the client offers %d bytes, and this server takes 1 to %d (see -S)", source.Length, s.size)
	}
	text := buffer.Slice(0, int(source.Length))
	err = client.Read(ctx, source, 0, text)
	if err != nil {
		return fmt.Errorf("reading: %w", err)
	}
	if s.verbose {
		fmt.Println("server ping data:", printable(text.Bytes()))
	}
	if s.validate {
		want := make([]byte, text.Len())
		compose(want, n)
		err := validate(text.Bytes(), want)
		if err != nil {
			return err
		}
	}
	err = client.Send(goAhead[:])
	if err != nil {
		return err
	}

	m, err = client.receive(ctx)
	if err != nil {
		return err
	}
	end := bytes.IndexByte(text.Bytes(), 0)
	if end >= 0 {
		text = buffer.Slice(0, end+1)
	}
	// The message below follows the Write, so nothing has to wait for it.
	err = client.Post(conn.Op{Kind: conn.OpWrite, Local: []conn.Slice{text}, Remote: advertised(m)})
	if err != nil {
		return fmt.Errorf("writing: %w", err)
	}
	return client.Send(goAhead[:])
}
