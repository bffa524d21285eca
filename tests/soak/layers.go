//go:build linux

package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"sync"
	"time"

	"github.com/rdmareactor/rdmareactor/conn"
	"github.com/rdmareactor/rdmareactor/conn/rdmagrpc"
	"github.com/rdmareactor/rdmareactor/conn/stream"
	"github.com/rdmareactor/rdmareactor/conn/transfer"
	"github.com/rdmareactor/rdmareactor/reactor"
	"github.com/rdmareactor/rdmareactor/tests/internal/echo"
)

const (
	largestEcho = 150_000
	// A client of a layer makes this many exchanges, quickly enough to get rings.
	exchangesPerClient = 1000
	exchangePeriod     = 3 * time.Millisecond
)

type layer struct {
	name  string
	serve func(r *reactor.Reactor, addr string, cfg conn.Config) error
	// use connects, calls work and closes.
	use func(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config, work func(echo.Func)) error
}

// gRPC stands for conn/rpc too, on which it runs.
var layers = [...]layer{{"streams", serveStreams, useStream}, {"gRPC", serveGRPC, useGRPC}, {"transfers", serveTransfers, useTransfers}}

// exercise runs one client of a layer after another. Failures come with the kills and
// the cuts, but other bytes than were sent, or a hang, end the process.
func (n *node) exercise(index int, theirs ports, secure bool) {
	l, source := layers[index], mathrand.NewChaCha8([32]byte{byte(index)})
	random, buffer := mathrand.New(source), make([]byte, largestEcho)
	work := func(exchange echo.Func) {
		for i := 0; i < exchangesPerClient && !n.resting.Load(); i++ {
			sent := buffer[:1+random.IntN([]int{100, 100, 5000, largestEcho}[random.IntN(4)])]
			_, _ = source.Read(sent)
			hung := time.AfterFunc(patience, func() { fail(fmt.Errorf("%s hung", l.name)) })
			got, err := exchange(sent)
			hung.Stop()
			if err != nil {
				return
			}
			if !bytes.Equal(got, sent) {
				fail(fmt.Errorf("%s returned %d other bytes for %d", l.name, len(got), len(sent)))
			}
			n.exchanges[index].Add(1)
			time.Sleep(exchangePeriod)
		}
	}
	for range time.Tick(turnPeriod) {
		n.working.Add(1)
		if !n.resting.Load() {
			ctx, cancel := context.WithTimeout(context.Background(), longestDeath)
			_ = l.use(ctx, n.reactors[0], theirs.addr(index+1, secure), n.config(secure, random.IntN(2) == 0), work)
			cancel()
		}
		n.working.Add(-1)
	}
}

func serveStreams(r *reactor.Reactor, addr string, cfg conn.Config) error {
	ln, err := stream.Listen(r, addr, stream.Config{Conn: cfg})
	if err != nil {
		return err
	}
	go func() {
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			go func() {
				defer c.Close()
				_, _ = io.Copy(c, c)
			}()
		}
	}()
	return nil
}

func useStream(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config, work func(echo.Func)) error {
	c, err := stream.Dial(ctx, r, addr, stream.Config{Conn: cfg})
	if err != nil {
		return err
	}
	work(func(b []byte) ([]byte, error) { return echo.Stream(c, b) })
	return c.Close()
}

func serveGRPC(r *reactor.Reactor, addr string, cfg conn.Config) error {
	server := rdmagrpc.NewServer(rdmagrpc.ServerConfig{Conn: cfg})
	echo.RegisterGRPC(server)
	return server.Listen(r, addr)
}

func useGRPC(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config, work func(echo.Func)) error {
	client, err := rdmagrpc.Dial(ctx, r, addr, rdmagrpc.ClientConfig{Conn: cfg})
	if err != nil {
		return err
	}
	work(func(b []byte) ([]byte, error) { return echo.GRPC(context.WithoutCancel(ctx), client, b) })
	return client.Close()
}

// serveTransfers gives each new name fresh memory and withdraws the last one's, so that
// no late Write of a dead client can look like corruption.
func serveTransfers(r *reactor.Reactor, addr string, cfg conn.Config) (err error) {
	var (
		mu      sync.Mutex
		server  *transfer.Server
		current string
		latest  *transfer.Publication
	)
	prepare := func(_ context.Context, _ transfer.Peer, name string) (err error) {
		mu.Lock()
		defer mu.Unlock()
		if name == current {
			return nil
		}
		current = name
		if latest != nil {
			_ = latest.Close()
		}
		latest, err = server.Publish(name, make([]byte, largestEcho), transfer.RegionConfig{Access: conn.RemoteRead | conn.RemoteWrite})
		return err
	}
	cfg.Resume, cfg.Spread = 0, nil
	mu.Lock()
	defer mu.Unlock()
	server, err = transfer.Listen(r, []string{addr}, transfer.ServerConfig{Conn: cfg, Prepare: prepare})
	return err
}

func useTransfers(ctx context.Context, r *reactor.Reactor, addr string, cfg conn.Config, work func(echo.Func)) error {
	cfg.Resume = 0
	client, err := transfer.Dial(ctx, r, []string{addr}, transfer.ClientConfig{Conn: cfg})
	if err != nil {
		return err
	}
	defer client.Close()
	remote, err := client.Open(ctx, rand.Text())
	if err != nil {
		return err
	}
	local, err := conn.Register(make([]byte, 2*largestEcho), conn.LocalWrite)
	if err != nil {
		return err
	}
	work(func(b []byte) ([]byte, error) { return echo.Transfer(context.WithoutCancel(ctx), remote, local, b) })
	return local.Close()
}
