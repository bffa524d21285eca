package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel"

	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

const demoTimeout = 30 * time.Second

// runDemo runs a server and a client on one reactor.
func runDemo(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("kv", usage)
	addr := flags.String("addr", "127.0.0.1:0", "listen on `HOST:PORT`")
	err := cmdline.Parse(flags, args)
	if err != nil {
		return err
	}
	return options.Run(ctx, func(r *reactor.Reactor) error {
		ctx, cancel := context.WithTimeout(ctx, demoTimeout)
		defer cancel()
		ctx, span := otel.Tracer("kv").Start(ctx, "kv")
		defer span.End()
		s, err := listen(r, *addr, defaultLimits)
		if err != nil {
			return err
		}
		c, err := dial(ctx, r, s.Addr().String())
		if err != nil {
			return err
		}
		fmt.Printf("serving on %v with the provider %s\n", s.Addr(), r.Provider())
		return errors.Join(storeAndFetch(ctx, c, "small", 100), storeAndFetch(ctx, c, "large", 1<<20))
	})
}

func storeAndFetch(ctx context.Context, c client, key string, size int) error {
	value := make([]byte, size)
	_, _ = rand.Read(value)
	err := c.put(ctx, key, value)
	if err != nil {
		return err
	}
	got, beside, err := c.get(ctx, key)
	if err != nil {
		return err
	}
	if !bytes.Equal(got, value) {
		return fmt.Errorf("%q came back changed", key)
	}
	way := "in the reply"
	if beside {
		way = "beside the call"
	}
	_, err = fmt.Printf("%s: put %d bytes, and got the same back %s\n", key, size, way)
	return err
}
