package main

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/rdmareactor/rdmareactor/conn/rpc"
	"github.com/rdmareactor/rdmareactor/internal/cli"
	"github.com/rdmareactor/rdmareactor/internal/cmdline"
	"github.com/rdmareactor/rdmareactor/reactor"
)

// drainLimit is how long clients get to finish their calls after a signal.
const drainLimit = 10 * time.Second

func runServer(ctx context.Context, args []string) error {
	flags, options := cli.NewFlags("kv server", usage)
	addr := flags.String("addr", defaultAddr, "listen on `HOST:PORT`; no host means every device, and port 0 a free one")
	mib := flags.Int("max-mib", defaultLimits.bytes>>20, "keep up to `N` MiB of keys and values")
	lease := flags.Duration("lease", defaultLimits.lease, "give a client this `DURATION` to put or get a large value")
	err := cmdline.Parse(flags, args)
	switch {
	case err != nil:
		return err
	case *mib < 1 || *mib > math.MaxInt>>20:
		return cmdline.Usagef("-max-mib is %d; use 1 to %d", *mib, math.MaxInt>>20)
	case *lease <= 0:
		return cmdline.Usagef("-lease is %v; use a positive duration", *lease)
	}
	return options.Run(ctx, func(r *reactor.Reactor) error {
		s, err := listen(r, *addr, limits{bytes: *mib << 20, lease: *lease})
		if err != nil {
			return err
		}
		fmt.Println("listening on", s.Addr())
		<-ctx.Done()
		return drain(s)
	})
}

func drain(s *rpc.Server) error {
	ctx, cancel := context.WithTimeout(context.Background(), drainLimit)
	defer cancel()
	err := s.Shutdown(ctx)
	if err != nil {
		return fmt.Errorf("aborted the clients that had not closed after %v: %w", drainLimit, err)
	}
	return nil
}
