// Command valkey runs go-redis over Valkey's RDMA transport. It sets, gets and pipelines
// values of many sizes, and checks them.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/rdmareactor/rdmareactor/conn/valkey"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const usage = `Usage:
  valkey client -addr HOST:PORT [FLAGS]  set, get and pipeline values, and check them

Flags of %q:
`

const maxClients = 1000

type settings struct {
	addr          string
	clients, size int
	timeout       time.Duration
}

func main() {
	cmdline.Main("valkey", func(ctx context.Context, args []string) error {
		var s settings
		flags, options := cli.NewFlags("valkey client", usage)
		flags.StringVar(&s.addr, "addr", "127.0.0.1:6379", "the server's `HOST:PORT`")
		flags.IntVar(&s.clients, "clients", 1, "run `N` clients at once")
		flags.IntVar(&s.size, "size", 32<<20, "the largest value, in `BYTES`")
		flags.DurationVar(&s.timeout, "timeout", time.Minute, "the longest that a dial or a command may take")
		isClient := len(args) > 0 && strings.EqualFold(args[0], "client")
		if isClient {
			args = args[1:]
		}
		err := cmdline.Parse(flags, args)
		switch {
		case err != nil:
			return err
		case !isClient:
			return cmdline.Usagef("give the command client, and start a Valkey server for it")
		case s.clients < 1 || s.clients > maxClients:
			return cmdline.Usagef("-clients is %d; use 1 to %d", s.clients, maxClients)
		case s.size < 1 || s.size > maxValue:
			return cmdline.Usagef("-size is %d; use 1 to %d", s.size, maxValue)
		case s.timeout <= 0:
			return cmdline.Usagef("-timeout is %v; use more than 0", s.timeout)
		}
		return options.Run(ctx, func(r *reactor.Reactor) error {
			dialer := &valkey.Dialer{Reactor: r, Logger: options.Reactor.Logger}
			return run(ctx, dialer.DialContext, s)
		})
	})
}

type dialFunc func(ctx context.Context, network, addr string) (net.Conn, error)

func run(ctx context.Context, dial dialFunc, s settings) error {
	var announced sync.Map
	client := redis.NewClient(&redis.Options{
		Addr: s.addr,
		// An application that prints nothing would give dial itself.
		Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			c, err := dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			_, known := announced.LoadOrStore(transportOf(c), true)
			if !known {
				fmt.Printf("connected to %v by %s\n", c.RemoteAddr(), transportOf(c))
			}
			return c, nil
		},
		PoolSize: s.clients, DialTimeout: s.timeout, ReadTimeout: s.timeout, WriteTimeout: s.timeout,
		// A retry would hide a broken connection.
		MaxRetries: -1, DialerRetries: 1,
	})
	// Closing ends the commands that are under way.
	defer context.AfterFunc(ctx, func() { _ = client.Close() })()
	start, failures := time.Now(), make([]error, s.clients)
	var running sync.WaitGroup
	for i := range failures {
		running.Go(func() { failures[i] = check(ctx, client, s.size) })
	}
	running.Wait()
	err := errors.Join(cmp.Or(failures...), client.Close())
	if err == nil {
		fmt.Printf("every value of 1 to %d bytes came back right, in %v\n", s.size, time.Since(start).Round(time.Millisecond))
	}
	return err
}

func transportOf(c net.Conn) string {
	rdma, ok := c.(*valkey.Conn)
	if !ok {
		return "plain TCP"
	}
	return "RDMA on " + rdma.Info().Device
}
